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

/// Needs a lowered kernel.
Code generate(ir::Graph& graph, const Target& target);

}  // namespace tilewright::cpu
