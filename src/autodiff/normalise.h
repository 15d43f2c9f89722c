#pragma once

#include "ir/graph.h"

namespace tilewright::autodiff {

/// Leaves a kernel with fewer kinds of statement to reverse, and the same results:
/// - Values leave loops and branches only through memory.
/// - A parallel loop has no other inside it.
/// - Nothing follows a Break or a Continue in its iteration, so a loop that knows how often it runs
///   can ignore them.
void normalise(ir::Graph& graph);

}  // namespace tilewright::autodiff
