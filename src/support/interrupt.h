#pragma once

// How a program stops long work, such as a search or a compilation, on Ctrl-C.

#include <chrono>
#include <cstdint>

namespace tilewright {

/// While one exists, `poll_interrupt` on its thread calls `check` about 20 times a second. To stop
/// the work, `check` throws. So only work that leaves nothing half done may run under one.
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

/// Throws if the work is to stop. It costs a look at the clock.
void poll_interrupt();

/// The same for a loop of tiny steps, which it numbers. Most of them cost nothing.
inline void poll_interrupt(uint64_t step) {
  constexpr uint64_t kStepsBetweenPolls = 1024;
  if (step % kStepsBetweenPolls == 0) poll_interrupt();
}

}  // namespace tilewright
