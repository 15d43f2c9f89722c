#pragma once

// Finds or traces the specialisation of a kernel that is written in Python.
//
// The kernel's `_specialisations` lists pairs of guards and a specialisation, the last used first.
// They are kept in Python so that its collector sees the cycles that guards make.

#include "bindings.h"
#include "runtime/dispatcher.h"

namespace tilewright::python {

/// `objects` are the call's arguments in Python, and `signature` names the kernel's parameters.
std::shared_ptr<runtime::Specialisation> find_or_trace(nb::handle kernel,
                                                       const runtime::Dispatcher& signature,
                                                       const nb::tuple& objects,
                                                       runtime::Arguments arguments);

}  // namespace tilewright::python
