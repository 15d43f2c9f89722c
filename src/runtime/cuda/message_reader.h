#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "backends/cuda/codegen.h"
#include "runtime/cuda/driver.h"
#include "runtime/launch.h"

namespace tilewright::cuda {

/// Reads abi::Mailbox, the ring buffers through which one GPU's kernels print and report faults.
class MessageReader {
 public:
  explicit MessageReader(int device) : device_(device) {}

  /// Returns the id that the kernel must put in its messages. The GPU's context must be current.
  int64_t register_kernel(const std::string& name, const Code& code);

  /// The address on the GPU. It is zero until a kernel has been registered.
  Address mailbox_address() const { return address_; }

  /// Prints the messages that have arrived, and throws an ArgumentError for a fault. Never waits.
  void deliver(runtime::Host& host);

 private:
  struct Sender {
    std::string name;
    Code code;
  };

  std::string take_prints();
  std::string take_fault();

  const int device_;
  std::mutex mutex_;
  std::deque<Sender> senders_;
  abi::Mailbox* rings_ = nullptr;
  std::atomic<Address> address_ = 0;
};

}  // namespace tilewright::cuda
