#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "executor.h"
#include "ops/transducer/joint_driver.h"

namespace tilewright::python {
namespace {

namespace transducer = ops::transducer;
using TorchLattice = transducer::LatticeDriver<TorchExecutor>;
using TorchJoint = transducer::JointDriver<TorchExecutor>;

/// Reads a `LossOptions` of tilewright.ops._transducer.lattice.
ops::TransducerOptions transducer_options(nb::handle options) {
  return {nb::cast<int64_t>(options.attr("blank")),
          nb::cast<std::vector<int64_t>>(options.attr("durations")),
          nb::cast<std::vector<int64_t>>(options.attr("big_blanks")),
          nb::cast<double>(options.attr("sigma")),
          nb::cast<double>(options.attr("fastemit_lambda")),
          nb::cast<double>(options.attr("clamp")),
          nb::cast<bool>(options.attr("fused_log_softmax"))};
}

}  // namespace

void bind_transducer(nb::module_ module) {
  using nb::arg;
  using nb::object;
  TorchExecutor::export_kernel(module, "load_samples", transducer::load_samples());
  TorchExecutor::export_kernel(module, "refuse_bad_samples", transducer::refuse_bad_samples());
  TorchExecutor::export_kernel(module, "score", transducer::score());
  TorchExecutor::export_kernel(module, "sweep_forward", transducer::sweep_forward());
  TorchExecutor::export_kernel(module, "sweep_backward", transducer::sweep_backward());
  TorchExecutor::export_kernel(module, "gradient", transducer::gradient());
  TorchExecutor::export_kernel(module, "align", transducer::align());
  TorchExecutor::export_kernel(module, "choose_runs", transducer::choose_runs());
  TorchExecutor::export_kernel(module, "activate", transducer::activate());
  TorchExecutor::export_kernel(module, "score_block", transducer::score_block());
  TorchExecutor::export_kernel(module, "gradient_block", transducer::gradient_block());
  TorchExecutor::export_kernel(module, "activate_backward", transducer::activate_backward());

  module.def("checked_blank", [](nb::handle options, int64_t classes) {
    return transducer::checked_blank(transducer_options(options), classes);
  });
  module.def("allocate_lattice", [](const object& executor, const std::array<object, 3>& cells,
                                    nb::handle real, nb::handle options) {
    const TorchExecutor torch = {executor};
    const auto size = [&](int axis) { return nb::borrow<TorchExecutor::Size>(cells[axis]); };
    const auto count = [&](const char* name) { return nb::len(nb::getattr(options, name)); };
    return transducer::allocate_lattice(torch, {size(0), size(1), size(2)}, to_dtype(real),
                                        count("durations"), count("big_blanks"),
                                        bool(nb::bool_(options.attr("fused_log_softmax"))));
  });
  module.def("rows_per_block",
             [](const object& executor, int64_t row_bytes, std::optional<int64_t> workspace) {
               return ops::rows_per_block(TorchExecutor{executor}, workspace, row_bytes);
             });
  module.def("rectangular_blocks", transducer::rectangular_blocks);

  nb::class_<TorchLattice::Position>(module, "BlockPosition")
      .def(nb::init<object, object, int64_t, int64_t, int64_t>());

  nb::class_<TorchLattice>(module, "LatticeDriver")
      .def("__init__",
           [](TorchLattice* self, const object& executor, nb::handle options, int64_t classes,
              const std::array<object, 5>& saved) {
             new (self) TorchLattice({executor}, nb::cast<std::string>(options.attr("caller")),
                                     transducer_options(options), classes, saved);
           })
      .def_ro("classes", &TorchLattice::classes)
      .def("forward", &TorchLattice::forward, arg(), arg(), arg(), arg().none())
      .def("backward", &TorchLattice::backward)
      .def("begin_blocks", &TorchLattice::begin_blocks)
      .def("forward_block", &TorchLattice::forward_block)
      .def("finish", &TorchLattice::finish, arg(), arg().none())
      .def("begin_backward", &TorchLattice::begin_backward)
      .def("backward_block", &TorchLattice::backward_block);

  nb::class_<TorchJoint>(module, "JointDriver")
      .def(
          "__init__",
          [](TorchJoint* self, TorchLattice& lattice, const std::array<object, 4>& network,
             int activation, double dropout, int64_t seed, std::optional<int64_t> workspace) {
            const auto& [encoder, predictor, weight, bias] = network;
            new (self) TorchJoint(
                lattice, {encoder, predictor, ops::JointActivation(activation), dropout, seed},
                weight, bias, workspace);
          },
          nb::keep_alive<1, 2>())
      .def("forward", &TorchJoint::forward, arg(), arg(), arg().none())
      .def("backward", &TorchJoint::backward, arg(), arg(), arg().none(), arg().none(),
           arg().none(), arg().none());
}

}  // namespace tilewright::python
