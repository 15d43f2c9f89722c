#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "ops/transducer/kernels.h"

namespace tilewright::python {

void bind_transducer(nb::module_ module) {
  namespace steps = ops::transducer;
  module.def("arc_count", steps::arc_count);
  module.def("checked_blank", [](int64_t classes, int64_t blank, std::vector<int64_t> durations,
                                 std::vector<int64_t> big_blanks, double sigma,
                                 double fastemit_lambda, double clamp) {
    return steps::checked_blank(
        {blank, std::move(durations), std::move(big_blanks), sigma, fastemit_lambda, clamp},
        classes);
  });
  module.attr("screen") = launcher_for(steps::screen());
  module.attr("refuse_bad_samples") = launcher_for(steps::refuse_bad_samples());
  module.attr("score") = launcher_for(steps::score());
  module.attr("sweep_forward") = launcher_for(steps::sweep_forward());
  module.attr("sweep_backward") = launcher_for(steps::sweep_backward());
  module.attr("gradient") = launcher_for(steps::gradient());
  module.attr("align") = launcher_for(steps::align());
  module.attr("choose_runs") = launcher_for(steps::choose_runs());
  module.attr("activate") = launcher_for(steps::activate());
  module.attr("score_block") = launcher_for(steps::score_block());
  module.attr("gradient_block") = launcher_for(steps::gradient_block());
  module.attr("activate_backward") = launcher_for(steps::activate_backward());
}

}  // namespace tilewright::python
