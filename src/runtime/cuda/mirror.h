#pragma once

#include <functional>
#include <vector>

#include "runtime/launch.h"

namespace tilewright::cuda {

/// Lends the checker, which runs on the host, copies of the tensors that are on a GPU.
class Mirror {
 public:
  /// Takes note of the argument's tensors, which must stay where they are.
  void add(Argument& argument, bool written);

  /// Waits for their GPUs, points them at copies that overlap and are aligned as they were, and
  /// calls `work`. The written ones are copied back, even if it throws.
  void on_host(runtime::Host& host, const std::function<void()>& work);

 private:
  struct Entry {
    TensorView* view;
    bool written;
  };
  std::vector<Entry> entries_;
};

}  // namespace tilewright::cuda
