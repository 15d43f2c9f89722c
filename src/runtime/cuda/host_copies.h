#pragma once

#include <functional>
#include <vector>

#include "runtime/launch.h"

namespace tilewright::cuda {

/// Copies of GPU tensors in host memory, for the checker, which runs on the host.
class HostCopies {
 public:
  /// Registers the argument's GPU tensors. `argument` must not move until `on_host` has returned.
  void add(Argument& argument, bool written);

  /// Waits for the GPUs, points each registered view at a copy with the same overlaps and
  /// alignment, and calls `work`. Written tensors are then copied back, even if `work` throws.
  void on_host(runtime::Host& host, const std::function<void()>& work);

 private:
  struct GpuTensor {
    TensorView* view;
    bool written;
  };
  std::vector<GpuTensor> tensors_;
};

}  // namespace tilewright::cuda
