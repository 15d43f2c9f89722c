#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "executor.h"
#include "ops/transducer/joint_driver.h"
#include "ops/transducer/pruned_driver.h"

namespace tilewright::python {
namespace {

namespace transducer = ops::transducer;
using TorchLattice = transducer::LatticeDriver<TorchExecutor>;
using TorchJoint = transducer::JointDriver<TorchExecutor>;
using TorchSimple = transducer::SimpleDriver<TorchExecutor>;

/// Reads a `LossOptions` of tilewright.ops._transducer.lattice.
ops::TransducerOptions transducer_options(nb::handle options) {
  return {nb::cast<int64_t>(options.attr("blank")),
          nb::cast<std::vector<int64_t>>(options.attr("durations")),
          nb::cast<std::vector<int64_t>>(options.attr("big_blanks")),
          nb::cast<double>(options.attr("sigma")),
          nb::cast<double>(options.attr("fastemit_lambda")),
          nb::cast<double>(options.attr("clamp")),
          nb::cast<bool>(options.attr("fused_log_softmax")),
          nb::cast<double>(options.attr("delay_penalty"))};
}

TorchExecutor::Size symbolic(nb::handle size) { return nb::borrow<TorchExecutor::Size>(size); }

TorchLattice::MaybeArray maybe_tensor(const nb::object& value) {
  return value.is_none() ? TorchLattice::MaybeArray() : value;
}

void bind_pruned(nb::module_& module) {
  using nb::object;
  TorchExecutor::export_kernel(module, "normalise_rows", transducer::normalise_rows());
  TorchExecutor::export_kernel(module, "sum_unigram", transducer::sum_unigram());
  TorchExecutor::export_kernel(module, "score_simple", transducer::score_simple());
  TorchExecutor::export_kernel(module, "copy_occupancies", transducer::copy_occupancies());
  TorchExecutor::export_kernel(module, "gradient_simple", transducer::gradient_simple());
  TorchExecutor::export_kernel(module, "gradient_unigram", transducer::gradient_unigram());
  TorchExecutor::export_kernel(module, "choose_windows", transducer::choose_windows());
  TorchExecutor::export_kernel(module, "index_windows", transducer::index_windows());

  module.def("window_size", transducer::window_size);
  module.def("write_windows", [](const object& executor, const object& px, const object& py,
                                 const object& boundary, const object& ranges) {
    const TorchExecutor torch = {executor};
    transducer::launch_check(torch, "get_rnnt_prune_ranges", transducer::choose_windows(), px, py,
                             boundary, ranges);
  });
  module.def("write_window_rows",
             [](const object& executor, const object& ranges, int64_t columns, const object& rows) {
               const TorchExecutor torch = {executor};
               transducer::launch_check(torch, "do_rnnt_pruning", transducer::index_windows(),
                                        ranges, columns, rows);
             });
  module.def("allocate_simple", [](const object& executor, const std::array<object, 4>& shape,
                                   nb::handle real) {
    const TorchExecutor torch = {executor};
    return transducer::allocate_simple(
        torch, {symbolic(shape[0]), symbolic(shape[1]), symbolic(shape[2]), symbolic(shape[3])},
        to_dtype(real));
  });
  nb::class_<TorchSimple>(module, "SimpleDriver")
      .def("__init__",
           [](TorchSimple* self, const object& executor, nb::handle options,
              const TorchSimple::Pair& logits, double lm_only_scale, double am_only_scale,
              const TorchSimple::Pair& occupancies, const std::array<object, 6>& saved) {
             new (self) TorchSimple({executor}, transducer_options(options), logits, lm_only_scale,
                                    am_only_scale, occupancies, saved);
           })
      .def("forward", &TorchSimple::forward)
      .def("backward", &TorchSimple::backward);
}

}  // namespace

void bind_transducer(nb::module_ module) {
  using nb::arg;
  using nb::object;
  TorchExecutor::export_kernel(module, "load_samples", transducer::load_samples());
  TorchExecutor::export_kernel(module, "refuse_bad_samples", transducer::refuse_bad_samples());
  TorchExecutor::export_kernel(module, "forbid_arcs", transducer::forbid_arcs());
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
  TorchExecutor::export_kernel(module, "greedy_step", transducer::greedy_step());
  bind_pruned(module);

  module.def("checked_blank", [](nb::handle options, int64_t classes) {
    return transducer::checked_blank(transducer_options(options), classes);
  });
  module.def("allocate_lattice", [](const object& executor, const std::array<object, 4>& cells,
                                    nb::handle real, nb::handle options) {
    const TorchExecutor torch = {executor};
    const auto size = [&](int axis) { return symbolic(cells[axis]); };
    const auto count = [&](const char* name) { return nb::len(nb::getattr(options, name)); };
    return transducer::allocate_lattice(torch, {size(0), size(1), size(2)}, size(3), to_dtype(real),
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
                                     transducer_options(options), classes, saved,
                                     maybe_tensor(options.attr("ranges")),
                                     maybe_tensor(options.attr("boundary")));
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
