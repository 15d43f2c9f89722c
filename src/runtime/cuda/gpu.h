#pragma once

#include <string>

#include "runtime/cuda/driver.h"

namespace tilewright::cuda {

/// The properties of a GPU. Reading them creates no context.
struct GpuInfo {
  /// `index` counts as in "cuda:0". Throws an Error if there is no such card.
  explicit GpuInfo(int index);

  /// Such as "cuda:0 (NVIDIA H100, sm_90)".
  std::string description() const;

  int index;
  int handle = 0;
  std::string name;
  int architecture = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most shared memory that a block can ask for.
};

/// A card with its primary context, which is the one that PyTorch and the CUDA runtime use.
struct Gpu : GpuInfo {
  /// The result lasts as long as the process.
  static const Gpu& at(int index);

  explicit Gpu(int index);

  Context context = nullptr;
};

/// Makes a GPU's context current on this thread. The destructor restores the previous context.
class OnGpu {
 public:
  explicit OnGpu(const Gpu& gpu);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  bool pushed_ = false;
};

/// Lets this thread allocate and load while a CUDA graph is being captured, which would otherwise
/// end the capture. The graph does not record those calls.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { driver().exchange_capture_mode(&mode_); }
  ~RelaxedCaptureMode() { driver().exchange_capture_mode.unchecked(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;

 private:
  int mode_ = kCaptureRelaxed;
};

}  // namespace tilewright::cuda
