#pragma once

#include <string>

#include "runtime/cuda/driver.h"

namespace tilewright::cuda {

/// What a card is. Asking creates no context.
struct Card {
  /// `index` counts as in "cuda:0". Throws an Error if there is no such card.
  explicit Card(int index);

  /// Such as "cuda:0 (NVIDIA H100, sm_90)".
  std::string description() const;

  int index;
  int handle = 0;
  std::string name;
  int architecture = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that a block can ask for.
};

/// A card with its primary context, which is the one that PyTorch and the CUDA runtime use.
struct Gpu : Card {
  /// It lasts as long as the process.
  static const Gpu& at(int index);

  explicit Gpu(int index);

  Context context = nullptr;
};

/// Makes a GPU's context this thread's current one, and then puts back what was.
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
/// end the capture. What it does so must not need to be replayed.
class OutsideCapture {
 public:
  OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  ~OutsideCapture() { driver().exchange_capture_mode.unchecked(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  int mode_ = kCaptureRelaxed;
};

}  // namespace tilewright::cuda
