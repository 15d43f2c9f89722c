#pragma once

#include <string>
#include <vector>

#include "backends/cpu/target.h"
#include "passes/passes.h"

namespace tilewright::cpu {

/// A kernel that has been made safe, with the conditions that the runtime checks before a launch.
struct Exported {
  std::string name;  ///< Of the function, and of the two files.
  const ir::Graph& safe;
  std::vector<std::pair<const ir::Node*, int64_t>> static_sizes;
  std::vector<passes::Precondition> preconditions;
  std::vector<bool> written;
  passes::Layout layout;
  const Target& target;
};

/// The header that declares the function. Throws ArgumentError if the name cannot be a C
/// function's.
std::string c_header(const Exported& kernel);

/// C++20 that defines the function. It includes only that header and the standard library.
std::string standalone_source(const Exported& kernel);

}  // namespace tilewright::cpu
