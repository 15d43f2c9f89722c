#pragma once

// The operations that make a tile from others. Sums are taken in float64 and rounded once, so a
// back end's order of summation is judged against the best answer rather than against another
// order.

#include <span>

#include "backends/check/value.h"
#include "ir/graph.h"

namespace tilewright::check {

using Inputs = std::span<const Value* const>;

/// Fills `result`, which already has the node's shape. Returns how many operations that took.
int64_t compute_tile(const ir::Node* node, Inputs inputs, Value& result);

/// The first element of `result` that is NaN or infinite although its inputs give no cause, as
/// "log(-1.0) is nan". Empty if there is none.
std::string find_new_nonfinite(const ir::Node* node, Inputs inputs, const Value& result);

}  // namespace tilewright::check
