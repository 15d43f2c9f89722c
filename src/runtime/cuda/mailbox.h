#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "backends/cuda/codegen.h"
#include "runtime/cuda/driver.h"
#include "runtime/launch.h"

namespace tilewright::cuda {

/// The host's end of abi::Mailbox, through which one GPU's kernels print and report faults.
class Mailbox {
 public:
  explicit Mailbox(int device) : device_(device) {}

  /// The number by which a kernel is to sign its messages. The GPU's context must be current.
  int64_t enrol(const std::string& name, const Code& code);

  /// As the GPU sees it. Zero until a kernel has enrolled.
  Address address() const { return address_; }

  /// Prints what has arrived, and throws an ArgumentError for a fault. It does not wait.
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
