#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "runtime/arguments.h"

namespace tilewright::runtime {

/// The hooks of the program that launches a kernel. They are called only on the launching thread.
class Host {
 public:
  virtual ~Host() = default;

  static constexpr std::chrono::milliseconds kPollInterval{20};

  /// Called about once every `kPollInterval`. True ends the launch early, without an error.
  virtual bool interrupted() noexcept { return false; }

  /// Receives what the kernel prints, in whole lines. By default they go to standard output.
  virtual void print(const std::string& text) noexcept;

  /// The launch sets this when every check has passed. From then on, outputs may have changed.
  bool started = false;
};

/// Launches a kernel that has been compiled for one layout and device, with arguments that have
/// passed the launch checks. `stream` matters only on a GPU.
using Executable = std::function<void(Arguments arguments, Host& host, void* stream)>;

/// `safe` has been through `make_safe`. A check that fails in a launch is an ArgumentError.
Executable compile_for_cpu(const ir::Graph& safe, const passes::Layout& layout);

/// The message of a failed Check, with its source line. `value(i)` is the i-th value that it shows.
std::string check_message(const ir::Node* check, const std::function<ir::Scalar(size_t)>& value);

}  // namespace tilewright::runtime
