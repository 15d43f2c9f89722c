#pragma once

// How a program stops long work, such as a search or a compilation, on Ctrl-C.

#include <chrono>
#include <cstdint>

namespace tilewright {

/// While an Interruptible exists, `poll_interrupt` on its thread calls `check` about 20 times a
/// second. `check` stops the work by throwing, so the work must be exception-safe.
class Interruptible {
 public:
  explicit Interruptible(void (*check)());
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  friend void poll_interrupt();

  void (*check_)();
  Interruptible* outer_;
  std::chrono::steady_clock::time_point due_ = {};
};

/// Throws if the work is to stop. Each call reads the clock.
void poll_interrupt();

/// A cheaper poll for a loop of tiny steps. `step` counts the iterations.
inline void poll_interrupt(uint64_t step) {
  constexpr uint64_t kStepsBetweenPolls = 1024;
  if (step % kStepsBetweenPolls == 0) poll_interrupt();
}

}  // namespace tilewright
