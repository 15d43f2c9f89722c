#pragma once

#include <functional>
#include <map>
#include <span>

#include "ir/graph.h"
#include "passes/passes.h"
#include "tilewright/check.h"

namespace tilewright::check {

/// A failed check that follows from the arguments alone, for which a launch is refused too.
class RefusedError : public CheckError {
 public:
  using CheckError::CheckError;
};

struct Job {
  const ir::Graph& graph;  ///< As its author wrote it.
  std::span<const Argument> arguments;
  const std::vector<bool>& written;  ///< For each parameter.
  const passes::Layout& layout;
  const CheckOptions& options;

  /// By node id, the sizes that the compiler chose, so that the iterations are as compiled.
  std::map<int, int64_t> tile_sizes;

  std::function<void(const std::string&)> print;
};

/// Runs a kernel one tile at a time, and throws a CheckError at its first mistake. This interpreter
/// defines what the language means.
CheckReport interpret(const Job& job);

}  // namespace tilewright::check
