#include "bindings.h"

namespace tilewright::python {

void bind_attn_res(nb::module_) {}

}  // namespace tilewright::python
