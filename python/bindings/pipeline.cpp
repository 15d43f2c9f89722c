#include "bindings.h"

namespace tilewright::python {

void bind_pipeline(nb::module_) {}

}  // namespace tilewright::python
