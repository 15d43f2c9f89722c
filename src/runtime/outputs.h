#pragma once

// Memory for the outputs of a kernel that is called from C++.

#include "runtime/specialisation.h"

namespace tilewright::runtime {

/// The arguments of a launch: a call's inputs, and then each output.
class CompletedCall {
 public:
  /// `given` may go on after the inputs, with memory for each result. The rest is allocated here.
  CompletedCall(const Specialisation& kernel, Arguments given, void* stream);

  /// The results that were allocated here. A list gives each of its tensors.
  std::vector<Array> results() const;

  std::vector<Argument> arguments;

 private:
  const ir::Graph& signature_;
  std::vector<std::vector<Array>> arrays_;  ///< By position.
};

}  // namespace tilewright::runtime
