#pragma once

// Reverse-mode differentiation, from a kernel as it was written to another such kernel.

#include "passes/passes.h"

namespace tilewright::autodiff {

struct Request {
  std::vector<int> wanted;  ///< The positions of the inputs whose gradients are returned.
  /// The type of each result's gradient, which is of kind None if that is zero.
  std::vector<ir::Parameter> gradients;
  bool repeatable = false;  ///< Whether to give up threads rather than add atomically.

  bool operator==(const Request&) const = default;
};

/// A kernel that takes the inputs of `kernel` and then the gradients of its results, and returns a
/// tuple of the wanted gradients. `scales` are those that `kernel` runs with. What cannot be
/// reversed is a KernelError at its line.
std::shared_ptr<ir::Graph> reverse(const ir::Graph& kernel, const passes::TileScales& scales,
                                   const Request& request);

}  // namespace tilewright::autodiff
