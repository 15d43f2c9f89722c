#pragma once

#include <string>

#include "runtime/launch.h"

namespace tilewright::cuda {

/// Compiles a kernel that has been through `make_safe`, and loads it on a GPU. A launch queues it
/// without waiting, or throws if the report of a fault in an earlier kernel has arrived.
runtime::Executable compile_for_gpu(const ir::Graph& safe, const passes::Layout& layout,
                                    int device);

/// One line on the cards, the driver and NVRTC, or on why kernels cannot run on a GPU.
std::string describe_gpus();

}  // namespace tilewright::cuda
