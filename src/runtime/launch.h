#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "backends/cpu/codegen.h"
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

/// Runs compiled code. Returns the first failure that it reported, as text.
std::optional<std::string> launch(cpu::abi::Entry entry, const cpu::Code& code, Arguments arguments,
                                  Host& host);

}  // namespace tilewright::runtime
