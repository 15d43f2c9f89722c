#pragma once

// Sums across a GPU's blocks that no order of addition can change.

#include "passes/passes.h"
#include "tilewright/memory.h"

namespace tilewright::passes {

/// Whether the `stores` of `accumulate` in a parallel loop can be summed so.
bool can_sum_in_fixed_point(const ir::Node* loop, const ir::Nodes& stores, const Layout& layout);

/// Appends the loop to the open builder's block, with the loops that prepare and finish its sums.
void sum_in_fixed_point(ir::Node* loop, ir::Nodes stores, const ir::Nodes& targets);

}  // namespace tilewright::passes
