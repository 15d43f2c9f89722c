#pragma once

// Letting Python's signal handlers run while C++ works.

#include <unistd.h>

#include <optional>

#include "bindings.h"
#include "support/interrupt.h"

namespace tilewright::python {

/// Calls a function that may wait for the GIL. During shutdown, Python ends a waiting daemon thread
/// by unwinding its stack, which would abort the process. Here the thread sleeps for ever instead,
/// as it does from Python 3.14 on.
template <class Function>
[[gnu::noinline]] void hang_on_python_exit(Function function) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) pause();
    }
  } guard;
  function();
  guard.unwound = false;
}

/// While this object lives, `poll_interrupt` runs Python's signal handlers and throws what they
/// raise. The thread need not hold the GIL.
class HandlingSignals : Interruptible {
 public:
  HandlingSignals() : Interruptible(run_handlers) {}

 private:
  static void run_handlers() {
    std::optional<nb::gil_scoped_acquire> locked;
    hang_on_python_exit([&] { locked.emplace(); });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
};

/// For a function that may run for long: other threads go on meanwhile, and Ctrl-C stops it.
using LongCall = nb::call_guard<HandlingSignals, nb::gil_scoped_release>;

}  // namespace tilewright::python
