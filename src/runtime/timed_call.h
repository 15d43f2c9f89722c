#pragma once

#include <list>

#include "runtime/cuda/gpu.h"
#include "runtime/specialisation.h"

namespace tilewright::runtime {

/// A call that writes to copies of its outputs, so that timing it changes none of the caller's
/// tensors.
class TimedCall {
 public:
  TimedCall(const Specialisation& kernel, Arguments arguments, void* stream);
  ~TimedCall();

  /// The best time in seconds of a few launches. The first launch compiles, and is not timed.
  double time(Specialisation& kernel, Host& host);

 private:
  class OutputCopy;

  void restore(Host& host);
  void wait(Host& host) const;

  std::vector<Argument> arguments_;
  void* stream_;
  int device_;
  bool reads_outputs_ = false;
  std::optional<cuda::OnGpu> on_gpu_;
  std::list<OutputCopy> copies_;
};

}  // namespace tilewright::runtime
