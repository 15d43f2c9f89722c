#pragma once

// Finds or traces the specialisation of a kernel that is written in Python.
//
// The kernel's `_specialisations` is a list of (guards, specialisation), most recently used first.
// It is a Python list, so that the garbage collector sees reference cycles through the guards.
// Guards test whether the Python values that a trace read are unchanged, so that its compiled code
// can be used again. _frontend/captures.py makes the guards, and describes their layout.

#include "bindings.h"
#include "runtime/specialisation_cache.h"

namespace tilewright::python {

/// `objects` are the call's arguments in Python, and `signature` names the kernel's parameters.
std::shared_ptr<runtime::Specialisation> find_or_trace(
    nb::handle kernel, const runtime::SpecialisationCache& signature, const nb::tuple& objects,
    runtime::Arguments arguments);

}  // namespace tilewright::python
