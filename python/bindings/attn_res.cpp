#include "tilewright/attn_res.h"

#include "bindings.h"

namespace tilewright::python {

void bind_attn_res(nb::module_ module) {
  module.attr("mix") = launcher_for(ops::attn_res());
  module.attr("mix_backward") = launcher_for(ops::attn_res_backward());
  module.attr("merge") = launcher_for(ops::attn_res_merge());
  module.attr("merge_backward") = launcher_for(ops::attn_res_merge_backward());
}

}  // namespace tilewright::python
