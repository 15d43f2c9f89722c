#pragma once

#include <atomic>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/mailbox.h"

namespace tilewright::cuda {

/// What the kernels on one GPU share. It lasts as long as the process.
class Session {
 public:
  static Session& on(int device);

  /// Synchronises each session that this process has started.
  static void synchronize_all(runtime::Host& host);

  /// Whether this process has loaded a kernel that can print or report a fault.
  static bool any_unheard();

  explicit Session(int device);

  /// Waits for all work on the GPU, and then delivers what kernels reported.
  void synchronize(runtime::Host& host);

  /// For workspaces. The GPU's context must be current.
  Pool pool();

  const Gpu& gpu;
  Mailbox mailbox;

 private:
  const int process_;  ///< A forked child must leave its parent's GPU alone.
  std::atomic<Pool> pool_ = nullptr;
};

}  // namespace tilewright::cuda
