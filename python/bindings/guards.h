#pragma once

// Guards test whether the Python values that a trace read are unchanged, so that its compiled code
// can be used again. _frontend/captures.py makes the guards, and describes their layout.

#include <optional>

#include "bindings.h"

namespace tilewright::python {

/// The number of the first guard that fails for a call with these arguments, if any does.
std::optional<size_t> first_failed_guard(nb::handle guards, nb::handle arguments);

}  // namespace tilewright::python
