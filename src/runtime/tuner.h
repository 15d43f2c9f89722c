#pragma once

#include "runtime/specialisation.h"
#include "tilewright/tune.h"

namespace tilewright::runtime {

/// One way to call a kernel.
struct Candidate {
  Specialisation* kernel;
  Arguments arguments;
  void* stream = nullptr;
};

struct TuneJob {
  size_t choices = 0;
  /// Defines the kernel for a choice if need be. The result must stay valid until tuning ends.
  std::function<Candidate(size_t)> candidate;
  /// The choices as text, the same in every process.
  std::string identity;
  /// Calls its argument with a Host, and throws if the launches in it were interrupted.
  std::function<void(const std::function<void(Host&)>&)> with_host;
  TuneOptions options;
};

/// Measures the fastest setting, or reads it from the cache. The kernel of the best choice then
/// uses the best tile sizes for arguments of about these sizes.
Tuning tune(const TuneJob& job);

}  // namespace tilewright::runtime
