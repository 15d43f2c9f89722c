#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "backends/cuda/codegen.h"
#include "runtime/cuda/gpu.h"
#include "runtime/launch.h"

namespace tilewright::cuda {

/// What the kernels on one GPU share: a memory pool, and the mailbox, whose ring buffers carry
/// their prints and faults to the host. Neither is ever freed.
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

  /// Returns the id that a kernel must put in its messages. The GPU's context must be current.
  int64_t register_sender(const std::string& name, const Code& code);

  /// The address on the GPU. It is zero until a sender has been registered.
  Address mailbox_address() const { return mailbox_address_; }

  /// Prints the messages that have arrived, and throws an ArgumentError for a fault. Never waits.
  void deliver_messages(runtime::Host& host);

  const Gpu& gpu;

 private:
  struct Sender {
    std::string name;
    Code code;
  };

  std::string take_prints();
  std::string take_fault();

  const int process_;  ///< The creator's id, since a forked child must not use this GPU.
  std::atomic<Pool> pool_ = nullptr;
  std::mutex mutex_;  ///< For registering senders and taking messages.
  std::deque<Sender> senders_;
  abi::Mailbox* mailbox_ = nullptr;
  std::atomic<Address> mailbox_address_ = 0;
};

/// Device memory that is allocated and freed in stream order, so the host need not wait for it.
/// The GPU's context must be current for both.
class Workspace {
 public:
  Workspace(int64_t bytes, DeviceState& state, Stream stream);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  Address address = 0;

 private:
  Stream stream_;
};

}  // namespace tilewright::cuda
