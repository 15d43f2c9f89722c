#include "ops/layers.h"

#include "bindings.h"
#include "conversions.h"

namespace tilewright::python {

void bind_layers(nb::module_& module) {
  module.def(
      "record_rms_norm",
      [](Any x, Any weight, Any eps) {
        return ops::record_rms_norm(to_tensor(x), unless_none(weight, to_tensor), to_tile(eps));
      },
      nb::arg(), nb::arg().none(), nb::arg());
  module.def("record_gated", [](Any gate, Any up, int activation) {
    return ops::record_gated(to_tensor(gate), to_tensor(up), ops::GateActivation(activation));
  });
}

}  // namespace tilewright::python
