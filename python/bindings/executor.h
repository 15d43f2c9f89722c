#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "conversions.h"
#include "ops/parameter_structs.h"

namespace tilewright::python {

/// Runs an operator's driver on PyTorch's tensors, through a `tilewright.ops._executor.Executor`.
/// src/ops/executor.h describes the members.
struct TorchExecutor {
  using Array = nb::object;

  /// A Python int, or a symbolic size of torch.compile.
  struct Size : nb::object {
    using object::object;
    Size(int64_t value) : object(nb::int_(value)) {}
    Size operator+(int count) const { return nb::borrow<Size>(object::operator+(Size(count))); }
  };

  /// Makes `kernel` an attribute of `module`. Each launch looks that attribute up, so tests can
  /// replace it to run the kernel on another back end.
  static void export_kernel(nb::module_& module, const char* name, const Kernel& kernel) {
    module.attr(name) = launcher_for(kernel);
    exported[&kernel] = {module, name};
  }

  bool on_gpu() const { return nb::cast<bool>(executor.attr("on_gpu")()); }
  int threads() const { return nb::cast<int>(executor.attr("threads")()); }

  static DType dtype(const Array& array) { return to_dtype(array.attr("dtype")); }
  static int64_t size(const Array& array, int axis) {
    return nb::cast<int64_t>(array.attr("size")(axis));
  }
  static Array narrow(const Array& array, int axis, int64_t count) {
    return size(array, axis) == count ? array : array.attr("narrow")(axis, 0, count);
  }
  static Array transposed(const Array& matrix) { return matrix.attr("T"); }

  Array empty(DType dtype, const std::vector<Size>& shape) const {
    return executor.attr("empty")(name_of(dtype), shape);
  }
  Array empty_like(const Array& array) const { return executor.attr("empty_like")(array); }
  Array from_values(const std::vector<int64_t>& values) const {
    return executor.attr("from_values")(values);
  }
  static std::vector<int64_t> to_values(const Array& array) {
    return nb::cast<std::vector<int64_t>>(array.attr("tolist")());
  }

  Array prefix_sums(const Array& array) const { return executor.attr("prefix_sums")(array); }
  void add_rows(const Array& matrix, const Array& total) const {
    executor.attr("add_rows")(matrix, total);
  }
  void multiply(const Array& a, const Array& b, const Array& c, bool accumulate) const {
    executor.attr("multiply")(a, b, c, accumulate);
  }

  static void launch(const Kernel& kernel, const auto&... arguments) {
    const auto& [module, name] = exported.at(&kernel);
    const nb::object launcher = module.attr(name);
    try {
      std::apply([&](const auto&... flat) { launcher(argument(flat)...); },
                 ops::flatten(arguments...));
    } catch (const nb::python_error& error) {  // drivers catch the C++ type
      if (!error.type().is(nb::module_::import_("tilewright._errors").attr("ArgumentError"))) throw;
      throw ArgumentError(nb::str(error.value()).c_str());
    }
  }

  template <class T>
  static auto argument(const T& value) {
    return static_cast<std::conditional_t<std::is_enum_v<T>, int, T>>(value);
  }

  static inline std::unordered_map<const Kernel*, std::pair<nb::handle, const char*>> exported;
  nb::object executor;
};

}  // namespace tilewright::python
