#pragma once

#include <string>
#include <vector>

#include "runtime/files.h"

namespace tilewright::runtime {

/// The system's C++ compiler: the one that CXX names, or else the first that is on the PATH.
class Compiler {
 public:
  /// Throws an Error that says what to install if there is none.
  Compiler();

  struct Result {
    bool succeeded;
    std::string output;
  };

  /// Runs it, without a shell, with its temporary files in `folder`. An interrupt kills it.
  Result run(const std::vector<std::string>& arguments, const fs::path& folder) const;

  std::string command() const;

  /// Changes when the compiler does, and is had without starting it.
  std::string identity() const;

 private:
  std::vector<std::string> command_;
};

/// `text`, split at white space.
std::vector<std::string> words_of(std::string_view text);

}  // namespace tilewright::runtime
