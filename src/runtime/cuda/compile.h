#pragma once

#include <string>

#include "runtime/cuda/gpu.h"

namespace tilewright::cuda {

/// Throws an Error that says what to do if kernels cannot be compiled for `card`.
void check_supported(const GpuInfo& card);

/// Compiles CUDA C++ for the current context's GPU, or finds it in the cache, and loads it. The
/// module is never unloaded, as a CUDA graph may launch it at any later time.
Module load(const std::string& source, const GpuInfo& card);

/// One line on the cards, the driver and NVRTC, or on why kernels cannot run on a GPU.
std::string describe_gpus();

}  // namespace tilewright::cuda
