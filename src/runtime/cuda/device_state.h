#pragma once

#include <atomic>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/message_reader.h"

namespace tilewright::cuda {

/// The message reader and the memory pool that the kernels on one GPU share. They are never freed.
class DeviceState {
 public:
  static DeviceState& on(int device);

  /// Synchronises each GPU on which this process has loaded a kernel.
  static void synchronize_all(runtime::Host& host);

  /// Whether this process has loaded a kernel that can print or report a fault.
  static bool any_kernel_can_report();

  explicit DeviceState(int device);

  /// Waits for all work on the GPU, and then delivers what kernels reported.
  void synchronize(runtime::Host& host);

  /// The pool from which workspaces are allocated. The GPU's context must be current.
  Pool pool();

  const Gpu& gpu;
  MessageReader messages;

 private:
  const int process_;  ///< The creator's id, since a forked child must not use this GPU.
  std::atomic<Pool> pool_ = nullptr;
};

}  // namespace tilewright::cuda
