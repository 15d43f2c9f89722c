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
  /// Defines the kernel for a choice if need be. What it gives stays valid until tuning ends.
  std::function<Candidate(size_t)> candidate;
  /// The choices as text, the same in every process.
  std::string identity;
  /// Runs some launches, and throws if they were interrupted.
  std::function<void(const std::function<void(Host&)>&)> with_host;
  TuneOptions options;
};

/// Finds or recalls the fastest setting. Its kernel then uses its tile sizes for arguments of about
/// these sizes.
Tuning tune(const TuneJob& job);

}  // namespace tilewright::runtime
