#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/codegen.h"
#include "runtime/files.h"

namespace tilewright::runtime {

/// The system's C++ compiler: the one that CXX names, or else the first that is on the PATH.
class Compiler {
 public:
  /// Throws an Error that says what to install if there is none.
  Compiler();

  /// Compiles the file `source` and returns the bytes of the output. All temporary files go to the
  /// folder of `source`. No shell is involved, and an interrupt kills the compiler.
  std::string compile(const fs::path& source, const std::string& flags) const;

  std::string command() const;

  /// Text for a cache key, which changes when the compiler does. The compiler is not started.
  std::string identity() const;

 private:
  std::vector<std::string> command_;
};

/// Compiles generated code, or finds it in the cache, and loads it. Returns the address of its
/// cpu::abi::Entry. The code stays loaded while a copy of the pointer exists.
std::shared_ptr<void> load_entry(const std::string& source, const cpu::Target& target);

}  // namespace tilewright::runtime
