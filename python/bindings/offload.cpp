#include "bindings.h"

namespace tilewright::python {

void bind_offload(nb::module_) {}

}  // namespace tilewright::python
