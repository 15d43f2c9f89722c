#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "backends/cpu/codegen.h"
#include "runtime/arguments.h"

namespace tilewright::runtime {

/// The program that launches a kernel. It is called only on the launching thread.
class Host {
 public:
  virtual ~Host() = default;

  static constexpr std::chrono::milliseconds kPatience{20};

  /// Asked about once in `kPatience`. True ends the launch early, and without an error of its own.
  virtual bool interrupted() noexcept { return false; }

  /// Takes whole lines. By default they go to standard output.
  virtual void print(const std::string& text) noexcept;

  /// Set once every check has passed, and outputs may change.
  bool started = false;
};

/// Runs compiled code. Returns the first failure that it reported, as text.
std::optional<std::string> launch(cpu::abi::Entry entry, const cpu::Code& code, Arguments arguments,
                                  Host& host);

}  // namespace tilewright::runtime
