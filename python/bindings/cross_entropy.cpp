#include "bindings.h"
#include "executor.h"
#include "ops/cross_entropy/driver.h"

namespace tilewright::python {
namespace {

namespace cross_entropy = ops::cross_entropy;

std::optional<nb::object> optional_array(const nb::object& value) {
  return value.is_none() ? std::nullopt : std::optional(value);
}

/// Reads a `Head` of tilewright.ops._cross_entropy.
cross_entropy::Head<nb::object> head_of(nb::handle head, int64_t classes, nb::handle product_type) {
  return {head.attr("input"),
          head.attr("linear_weight"),
          optional_array(head.attr("linear_bias")),
          {head.attr("target"), optional_array(head.attr("weight"))},
          classes,
          to_dtype(product_type)};
}

/// Reads an `Options` of tilewright.ops._cross_entropy.
ops::CrossEntropyOptions cross_entropy_options(nb::handle options,
                                               std::optional<int64_t> workspace) {
  const auto reduction = nb::cast<std::string_view>(options.attr("reduction"));
  return {reduction == "mean"  ? ops::Reduction::Mean
          : reduction == "sum" ? ops::Reduction::Sum
                               : ops::Reduction::None,
          nb::cast<int64_t>(options.attr("ignore_index")),
          nb::cast<double>(options.attr("label_smoothing")),
          nb::cast<double>(options.attr("logit_scale")),
          nb::cast<std::optional<double>>(options.attr("softcap")),
          nb::cast<double>(options.attr("z_loss")),
          workspace};
}

}  // namespace

void bind_cross_entropy(nb::module_ module) {
  TorchExecutor::export_kernel(module, "select_rows", cross_entropy::select_rows());
  TorchExecutor::export_kernel(module, "clear", cross_entropy::clear());
  TorchExecutor::export_kernel(module, "gather_rows", cross_entropy::gather_rows());
  TorchExecutor::export_kernel(module, "score", cross_entropy::score());
  TorchExecutor::export_kernel(module, "differentiate", cross_entropy::differentiate());
  TorchExecutor::export_kernel(module, "scatter_rows", cross_entropy::scatter_rows());
  TorchExecutor::export_kernel(module, "total", cross_entropy::total());

  module.def("check_options", [](nb::handle options) {
    cross_entropy::check_options(cross_entropy_options(options, {}), 1);
  });
  module.def("run", [](const nb::object& executor, nb::handle head, int64_t classes,
                       nb::handle options, std::optional<int64_t> workspace, const nb::object& loss,
                       const nb::tuple& gradients) {
    TorchExecutor torch = {executor};
    cross_entropy::run(torch, head_of(head, classes, options.attr("product_type")),
                       cross_entropy_options(options, workspace), loss,
                       {optional_array(gradients[0]), optional_array(gradients[1]),
                        optional_array(gradients[2]), optional_array(gradients[3])});
  });
}

}  // namespace tilewright::python
