#pragma once

#include <list>

#include "runtime/cuda/gpu.h"
#include "runtime/specialisation.h"

namespace tilewright::runtime {

/// A call that writes to copies of its outputs, so that it can be timed and leave no trace.
class Rehearsal {
 public:
  Rehearsal(const Specialisation& kernel, Arguments arguments, void* stream);
  ~Rehearsal();

  /// The best time of a few calls, after one that compiles.
  double time(Specialisation& kernel, Host& host);

 private:
  class Copy;

  void restore(Host& host);
  void wait(Host& host) const;

  std::vector<Argument> arguments_;
  void* stream_;
  int device_;
  bool reads_outputs_ = false;
  std::optional<cuda::OnGpu> on_gpu_;
  std::list<Copy> copies_;
};

}  // namespace tilewright::runtime
