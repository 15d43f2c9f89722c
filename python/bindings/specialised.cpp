// What PyTorch's autograd and its tracers need of a kernel that returns tensors.

#include "specialised.h"

#include <algorithm>
#include <unordered_map>

#include "conversions.h"
#include "ir/builder/outputs.h"
#include "runtime/gradients.h"
#include "signals.h"
#include "support/stack.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;

nb::object run_specialised(const Specialised& self, nb::handle inputs) {
  Call call = self.convert(inputs);
  const HandlingSignals handling_signals;
  runtime::Specialisation& kernel = self.kernel->tuned_for(call.arguments);
  call.add_outputs(kernel, inputs);
  return launch(kernel, call);
}

Specialised backward_of(const Specialised& self, const std::vector<int>& wanted,
                        nb::handle gradients, bool repeatable) {
  Call call(nb::len(gradients));
  for (const nb::handle gradient : gradients) call.add(gradient, "a gradient");
  const HandlingSignals handling_signals;
  return self.part(self.kernel->backward(wanted, call.arguments, repeatable));
}

/// The positions of the tensors whose shapes are all that the backward needs of them.
std::vector<int> unread_by_backward(const Specialised& self, const std::vector<int>& wanted) {
  const ir::Graph& signature = self.kernel->signature();
  const runtime::Specialisation& backward = self.kernel->backward(wanted);
  std::vector<int> positions;
  for (int i = 0; i < signature.inputs(); ++i) {
    if (signature.parameters[i].has_tensors() && !backward.reads(i)) positions.push_back(i);
  }
  return positions;
}

std::vector<int> written_inputs(const Specialised& self) {
  std::vector<int> positions;
  for (int i = 0; i < self.kernel->signature().inputs(); ++i) {
    if (self.kernel->writes(i)) positions.push_back(i);
  }
  return positions;
}

/// Lists launch values as steps `(operation, type, operands, attribute)`, whose operands are the
/// numbers of earlier steps. A tracer runs those on its symbolic sizes.
class Steps {
 public:
  int add(const ir::Node* node) {
    if (const auto known = numbers_.find(node); known != numbers_.end()) return known->second;
    if (stack_is_low()) throw KernelError(node->where, "this size takes too many steps to trace");
    nb::list operands;
    for (const ir::Node* operand : node->args) operands.append(add(operand));
    nb::object attribute = nb::none();
    if (node->op == ir::Op::Const)
      attribute =
          is_float(node->dtype) ? nb::cast(node->value().real()) : nb::cast(node->value().integer);
    if (node->find<ir::attr::Parameter>()) attribute = nb::cast(node->parameter());
    if (node->find<ir::attr::Axis>()) attribute = nb::cast(node->axis());
    list.append(nb::make_tuple(std::string(name_of(node->op)), node->dtype, operands, attribute));
    return numbers_[node] = static_cast<int>(list.size()) - 1;
  }

  nb::list list;

 private:
  std::unordered_map<const ir::Node*, int> numbers_;
};

/// The steps, each static size as (step, value), and each result as (like, steps of shape, type).
nb::tuple symbolic_results(const Specialised& self) {
  const ir::Graph& signature = self.kernel->signature();
  Steps steps;
  nb::list static_sizes;
  nb::list results;
  for (const auto& [size, value] : self.kernel->static_sizes())
    static_sizes.append(nb::make_tuple(steps.add(size), value));
  for (const int position : signature.results) {
    if (position < 0) continue;
    const ir::Output& output = *signature.output_at(position);
    nb::list shape;
    for (const ir::Node* extent : output.shape) shape.append(steps.add(extent));
    results.append(nb::make_tuple(output.like, shape, signature.parameters[position].dtype));
  }
  return nb::make_tuple(steps.list, static_sizes, results);
}

nb::tuple input_names(const Specialised& self) {
  const ir::Graph& signature = self.kernel->signature();
  nb::list names;
  for (int i = 0; i < signature.inputs(); ++i) names.append(signature.parameters[i].name);
  return nb::tuple(names);
}

nb::tuple result_names(const Specialised& self) {
  const ir::Graph& signature = self.kernel->signature();
  nb::list names;
  for (const int position : signature.results)
    names.append(position < 0 ? nb::none() : nb::cast(signature.parameters[position].name));
  return nb::tuple(names);
}

void make_tensor_type(TensorView* self, Any dtype, const std::vector<int64_t>& shape,
                      int16_t device) {
  static double element;  // never read, but a view must have memory
  new (self)
      TensorView(TensorView::dense(static_cast<const void*>(&element), to_dtype(dtype), shape));
  std::ranges::fill(self->strides, 0);
  self->device = device;
}

void return_objects(Any result) {
  const bool several = nb::isinstance<nb::tuple>(result) || nb::isinstance<nb::list>(result);
  std::vector<std::optional<Tensor>> tensors;
  for (const nb::handle each : as_tuple(result)) {
    if (!each.is_none() && !nb::isinstance<Tensor>(each)) {
      ir::builder().fail("a kernel returns nothing, or tensors that it made with tw.output, not ",
                         describe(each), "; store the result to an output");
    }
    tensors.push_back(unless_none(each, to_tensor));
  }
  ir::return_outputs(tensors, several);
}

}  // namespace

Call Specialised::convert(nb::handle inputs) const {
  const ir::Graph& signature = kernel->signature();
  Call call(signature.parameters.size());
  for (int i = 0; i < signature.inputs(); ++i) {
    const ir::Parameter& parameter = signature.parameters[i];
    if (parameter.kind == ir::Parameter::Kind::Constant) {
      call.arguments.push_back(kernel->constant(i));
    } else {
      call.add(inputs[i], parameter.name);
      runtime::check_argument(parameter.name, call.arguments.back());
    }
  }
  if (!kernel->accepts(call.arguments))
    throw ArgumentError(
        cat("an argument of ", signature.name, " has changed its type or its shape"));
  return call;
}

void bind_specialised(nb::module_& module) {
  nb::class_<TensorView>(module, "TensorType", "Stands for a tensor that has no data.")
      .def("__init__", make_tensor_type);
  nb::class_<Specialised>(module, "Specialised")
      .def("run", run_specialised)
      .def("backward", backward_of)
      .def("unread_by_backward", unread_by_backward)
      .def("symbolic_results", symbolic_results)
      .def("positions_of",
           [](const Specialised& self, const std::vector<std::string>& names) {
             return runtime::positions_of(self.kernel->signature(), names);
           })
      .def("ir", [](const Specialised& self) { return self.kernel->source({}, "ir"); })
      .def_prop_ro("name", [](const Specialised& self) { return self.kernel->signature().name; })
      .def_prop_ro("inputs", input_names)
      .def_prop_ro("results", result_names)
      .def_prop_ro("returns_tuple",
                   [](const Specialised& self) { return self.kernel->signature().returns_tuple; })
      .def_prop_ro("written_inputs", written_inputs)
      .def_prop_ro("uses_atomics",
                   [](const Specialised& self) { return self.kernel->uses_atomics(); })
      .def_prop_ro("has_lists",
                   [](const Specialised& self) {
                     return std::ranges::count(self.kernel->signature().parameters,
                                               ir::Parameter::Kind::List, &ir::Parameter::kind) > 0;
                   })
      .def_prop_ro(
          "address",
          [](const Specialised& self) { return reinterpret_cast<uintptr_t>(self.kernel.get()); })
      .def_prop_ro("identity", [](const Specialised& self) {
        return reinterpret_cast<uintptr_t>(self.kernel->identity());
      });

  module.def(
      "output",
      [](Any shape, Any dtype) {
        return output(to_shape(shape), unless_none(dtype, to_dtype).value_or(DType::Float32));
      },
      "shape"_a, "dtype"_a = nb::none(),
      "A new tensor for the kernel to return, by default of float32. It starts as zeros.");
  module.def("name_output", ir::name_output);
  module.def("return_outputs", return_objects);
}

}  // namespace tilewright::python
