#pragma once

// The part of lower_to_nests for scans and sorts, whose elements depend on others along an axis.

#include "passes/passes.h"

namespace tilewright::passes {

/// The lowered expression for the element of a tile at a point, or for a scalar.
using ElementOf = std::function<ir::Node*(ir::Node* tile, const ir::Nodes& at)>;

/// Appends what computes a CumSum, a Scan or an ArgSort to `block`. Returns a buffer for each of
/// its results, in which the axis `inner` has moved to the end.
ir::Nodes lower_ordering(ir::Node* node, int inner, const ElementOf& element, Processor processor,
                         ir::Block& block);

}  // namespace tilewright::passes
