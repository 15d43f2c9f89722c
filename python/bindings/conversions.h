#pragma once

// Converts Python objects to the builder's values. A failure is a KernelError that says why.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "bindings.h"
#include "ir/builder/builder.h"

namespace tilewright::python {

// Parameters of these two types accept any object, so that a wrong one gets our error message and
// not nanobind's. They differ only in the signatures that `help` shows.
using Any = nb::any;

class Value : public nb::object {
 public:
  using object::object;
  static constexpr auto Name = nb::detail::const_name("Tile | float");
};

/// The place in the Python kernel that is being traced.
inline Location here() { return ir::builder().where; }

/// Describes `object` for an error message.
std::string describe(nb::handle object);

/// A NumPy scalar as the Python number that it equals. Other objects stay as they are.
nb::object plain_number(nb::handle object);

/// The argument itself if it is a tuple or a list, and otherwise a tuple of one.
nb::tuple as_tuple(nb::handle object);

inline std::span<PyObject*> items_of(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

/// The arguments of `f(a, b)`, which may also be written `f((a, b))`.
inline nb::handle only_or_all(const nb::args& args) {
  return args.size() == 1 ? args[0] : nb::handle(args);
}

/// `convert(object)`, or nothing for None.
template <class T>
std::optional<T> unless_none(nb::handle object, T convert(nb::handle)) {
  return object.is_none() ? std::nullopt : std::optional(convert(object));
}

Tile to_tile(nb::handle object);
inline std::optional<Tile> to_optional_tile(nb::handle x) { return unless_none(x, to_tile); }
Tensor to_tensor(nb::handle object);
Shape to_shape(nb::handle object);
Indices to_indices(nb::handle object);
Axes to_axes(nb::handle object);

/// Takes PyTorch's and NumPy's types too.
DType to_dtype(nb::handle object);

/// An integer that must be known at compile time. `role` names it in errors.
int64_t to_constant(nb::handle object, const char* role);
int to_axis(nb::handle object);

/// The Python number for a constant scalar, and otherwise None.
nb::object constant_in(const Tile& tile);

/// Raises the error on which the tracer unrolls a loop and tries again.
[[noreturn]] void need_constant(const std::string& role, const Tile& value);

}  // namespace tilewright::python
