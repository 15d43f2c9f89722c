#include "support/interrupt.h"

#include <utility>

namespace tilewright {
namespace {

using Clock = std::chrono::steady_clock;

// Checks are spaced out because one may block, as Python's does on the interpreter lock.
constexpr std::chrono::milliseconds kTimeBetweenChecks{50};

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(void (*check)())
    : check_(check), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

void poll_interrupt() {
  Interruptible* work = innermost;
  if (!work || !work->check_) return;
  const Clock::time_point now = Clock::now();
  if (now < work->due_) return;
  // The first poll only starts the clock, so that short work is never checked.
  if (std::exchange(work->due_, now + kTimeBetweenChecks) == Clock::time_point()) return;
  const Interruptible suspended(nullptr);  // a signal handler may run uninterruptible work
  work->check_();
}

}  // namespace tilewright
