#pragma once

// Letting Python's signal handlers run while C++ works.

#include <unistd.h>

#include <optional>

#include "bindings.h"
#include "support/interrupt.h"

namespace tilewright::python {

/// Calls a function that may wait for the GIL. While Python shuts down, that ends a daemon thread
/// by unwinding its stack, which would abort the process. It sleeps instead, as from Python 3.14.
template <class Function>
[[gnu::noinline]] void outlasting_python(Function function) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) pause();
    }
  } guard;
  function();
  guard.unwound = false;
}

/// Work that ends with the exception of a signal handler. It need not hold the GIL.
class HandlingSignals : Interruptible {
 public:
  HandlingSignals() : Interruptible(run_handlers) {}

 private:
  static void run_handlers() {
    std::optional<nb::gil_scoped_acquire> locked;
    outlasting_python([&] { locked.emplace(); });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
};

/// For a function that may run for long: other threads go on meanwhile, and Ctrl-C stops it.
using LongCall = nb::call_guard<HandlingSignals, nb::gil_scoped_release>;

}  // namespace tilewright::python
