#include "bindings.h"

namespace tilewright::python {

void bind_transducer(nb::module_) {}

}  // namespace tilewright::python
