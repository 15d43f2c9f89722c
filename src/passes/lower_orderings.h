#pragma once

// The part of lower_to_nests for scans and sorts, whose elements depend on others along an axis.

#include "passes/nest_builder.h"
#include "passes/passes.h"

namespace tilewright::passes {

/// Appends what computes a CumSum, a Scan or an ArgSort to `block`. Returns a buffer for each of
/// its results, in which the axis `inner` has moved to the end.
ir::Nodes lower_ordering(ir::Node* node, int inner, const ElementOf& element, Processor processor,
                         ir::Block& block);

}  // namespace tilewright::passes
