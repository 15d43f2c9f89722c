#pragma once

// Tests whether the Python values that a trace read are still as they were. The guards are made in
// _frontend/captures.py, which describes their layout.

#include <optional>

#include "bindings.h"

namespace tilewright::python {

/// The number of the first guard that fails for a call with these arguments, if any does.
std::optional<size_t> first_failed_guard(nb::handle guards, nb::handle arguments);

}  // namespace tilewright::python
