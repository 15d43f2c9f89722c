#pragma once

#include <string>
#include <vector>

#include "backends/cpu/target.h"
#include "ir/graph.h"

namespace tilewright::cpu {

#include "backends/cpu/prelude/abi.h"

inline constexpr const char* kEntryName = "tilewright_kernel";

struct Code {
  /// One C++20 file that includes nothing. None of the kernel author's text is in it.
  std::string source;
  /// The Check or Print for each number that the code passes to the runtime.
  std::vector<const ir::Node*> sites;
  int scratch_slots = 0;
};

/// `graph` must be lowered.
Code generate(ir::Graph& graph, const Target& target);

// The parts of such a file, for one that holds several kernels.

/// One of the files in prelude/.
std::string_view prelude_file(std::string_view name);

/// All that a kernel's `functions` need before them. It leaves `tw` open, inside an unnamed
/// namespace.
std::string prelude(const ir::Graph& graph, const Target& target, std::string_view functions);

/// `name(Worker*, const abi::Argument*)`
Code generate_function(ir::Graph& graph, const Target& target, std::string_view name);

}  // namespace tilewright::cpu
