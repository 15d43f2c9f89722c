#pragma once

#include "bindings.h"

namespace tilewright::python {

/// What the offloader's hooks call.
void bind_offload_engine(nb::module_& module);

}  // namespace tilewright::python
