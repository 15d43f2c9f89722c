#pragma once

#include <functional>
#include <vector>

#include "runtime/launch.h"

namespace tilewright::cuda {

struct CopiedArgument {
  Argument* argument;
  bool written;
};

/// Lets `work`, which runs on the host, use GPU tensors. Waits for the GPUs, points each view at a
/// copy with the same overlaps and alignment, and calls `work`. Written tensors are then copied
/// back, even if `work` throws.
void with_host_copies(const std::vector<CopiedArgument>& arguments, runtime::Host& host,
                      const std::function<void()>& work);

}  // namespace tilewright::cuda
