#pragma once

#include "ir/graph.h"

namespace tilewright::autodiff {

/// Stops the gradient at each maximum or minimum on which no stored value depends, because it only
/// shifts the argument of `exp`, and cancels later. Its gradient is zero, and costly to compute.
void stop_gradients_that_cancel(ir::Graph& graph);

}  // namespace tilewright::autodiff
