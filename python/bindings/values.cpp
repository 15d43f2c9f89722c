#include <nanobind/stl/string_view.h>

#include "conversions.h"

namespace tilewright::python {
namespace {

using ir::builder;
using Sizes = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

/// Sizes that are known at compile time are plain integers.
Sizes to_python(const std::vector<Tile>& shape) {
  nb::list sizes;
  for (const Tile& size : shape) {
    const nb::object known = constant_in(size);
    sizes.append(known.is_none() ? nb::cast(size) : known);
  }
  return nb::tuple(sizes);
}

void bind_dtype(nb::module_& module) {
  nb::enum_<DType> type(module, "DType", "An element type.");
  for (const detail::TypeInfo& row : detail::kTypes) type.value(row.name.data(), row.dtype);
  type.def("__repr__", [](DType dtype) { return cat("tw.", name_of(dtype)); })
      .def("__str__", [](DType dtype) { return name_of(dtype); })
      .def_prop_ro("itemsize", size_of, "Bytes in one element.")
      .def_prop_ro("is_floating_point", is_float);
}

void bind_operators(nb::class_<Tile>& tile) {
  using Binary = Tile (*)(const Tile&, const Tile&);
  const std::pair<std::string, Binary> arithmetic[] = {
      {"add", operator+ },
       {"sub", operator- },
        {"mul", operator* },
         {"truediv", operator/ }, {"floordiv", floor_divide},
          {"mod", operator% }, {"pow", pow},
           {"and", operator& },
            {"or", operator| },
             {"xor", operator^ },
              {"lshift", operator<< }, {"rshift", operator>> }, {"matmul", dot}};
  const std::pair<std::string, Binary> comparisons[] = {
      {"eq", operator== },
       {"ne", operator!= },
        {"lt", operator<}, {"le", operator<= }, {"gt", operator> }, {"ge", operator>= } };
  const auto define = [&](const std::string& name, Binary f, bool reflected) {
    tile.def(
        cat(reflected ? "__r" : "__", name, "__").c_str(),
        [=](const Tile& self, Any other) {
          return reflected ? f(to_tile(other), self) : f(self, to_tile(other));
        },
        nb::arg().none());
  };
  for (const auto& entry : arithmetic) {
    define(entry.first, entry.second, false);
    define(entry.first, entry.second, true);
  }
  for (const auto& entry : comparisons) define(entry.first, entry.second, false);
  tile.def("__neg__", [](const Tile& x) { return -x; })
      .def("__pos__", [](const Tile& x) { return x; })
      .def("__invert__", [](const Tile& x) { return ~x; })
      .def("__abs__", [](const Tile& x) { return abs(x); });
  tile.attr("__array_ufunc__") = nb::none();  // a NumPy scalar on the left defers to the tile
}

void bind_tile(nb::module_& module) {
  nb::class_<Tile> tile(module, "Tile",
                        "An immutable array inside a kernel. A scalar is a tile with no axes.");
  bind_operators(tile);
  tile.def_prop_ro("dtype", &Tile::dtype)
      .def_prop_ro("ndim", &Tile::rank)
      .def_prop_ro("shape", [](const Tile& x) { return to_python(x.shape()); })
      .def_prop_ro("T", &Tile::T, "The axes in reverse order.")
      .def(
          "to", [](const Tile& x, Any dtype) { return x.to(to_dtype(dtype)); }, nb::arg("dtype"),
          "Converts. Floats round to nearest, ties to even; a float saturates as an integer.")
      .def(
          "bitcast", [](const Tile& x, Any dtype) { return x.bitcast(to_dtype(dtype)); },
          nb::arg("dtype"), "The same bits as another type of the same width.")
      .def(
          "reshape",
          [](const Tile& x, const nb::args& shape) {
            return x.reshape(to_shape(only_or_all(shape)));
          },
          nb::sig("def reshape(self, *shape: typing.Any) -> Tile"),
          "As in NumPy; one extent may be -1.")
      .def(
          "permute",
          [](const Tile& x, const nb::args& axes) {
            return x.permute(to_axes(only_or_all(axes)).value_or(std::vector<int>{}));
          },
          nb::sig("def permute(self, *axes: typing.Any) -> Tile"),
          "Puts the axes in the given order.")
      .def(
          "__getitem__", [](const Tile& x, Any index) { return x.at(to_indices(index)); },
          nb::arg().none())
      .def(
          "__setitem__",
          [](const Tile&, Any, Any) {
            builder().fail("only a tile that has a name can be assigned to; give it one first");
          },
          nb::arg().none(), nb::arg())
      .def("__iter__",
           [](const Tile&) {
             builder().fail("cannot iterate over a tile; index it in a loop over range(n)");
           })
      .def("__index__", [](nb::handle x) { return to_constant(x, "this integer"); })
      .def("__bool__",
           [](const Tile& x) {
             const nb::object known = constant_in(x);
             if (known.is_none()) need_constant("this condition", x);
             return static_cast<bool>(nb::bool_(known));
           })
      // With a hash by identity, a dict would silently miss a key that equals the tile.
      .def("__hash__", [](const Tile& x) { need_constant("a key", x); })
      .def("__repr__", [](nb::handle x) { return "<" + describe(x) + ">"; });
}

void bind_span(nb::module_& module) {
  const auto shifted = [](const Span& span, Value offset) { return span + to_tile(offset); };
  nb::class_<Span>(module, "Span", "A run of consecutive indices.")
      .def_prop_ro("start", &Span::start)
      .def_prop_ro("stop", &Span::stop)
      .def_prop_ro("size", &Span::size)
      .def_prop_ro("index", &Span::index, "The indices, as an int64 tile.")
      .def("__add__", shifted)
      .def("__radd__", shifted)
      .def("__sub__", [](const Span& span, Value offset) { return span - to_tile(offset); });
}

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor",
                     "A tensor argument inside a kernel. Indexing loads, and assigning stores.")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("ndim", &Tensor::rank)
      .def_prop_ro("shape", [](const Tensor& x) { return to_python(x.shape()); })
      .def(
          "__getitem__", [](const Tensor& x, Any index) { return load(x, to_indices(index)); },
          nb::arg().none())
      .def(
          "__setitem__",
          [](const Tensor& x, Any index, Value value) {
            store(x, to_indices(index), to_tile(value));
          },
          nb::arg().none(), nb::arg().none())
      .def("__iter__", [](const Tensor&) {
        builder().fail("cannot iterate over a tensor; loop over tw.tiles(x.shape[0])");
      });

  nb::class_<TensorList>(module, "TensorList")
      .def_prop_ro("size", &TensorList::size)
      .def("__getitem__", [](const TensorList& list, Value index) { return list[to_tile(index)]; })
      .def("__iter__", [](const TensorList& list) {
        // Unpacking and comprehensions need the length now; a for statement does not come here.
        nb::list tensors;
        for (int64_t i = 0, count = specialize(list.size()); i < count; ++i)
          tensors.append(list[i]);
        return nb::iter(tensors);
      });
}

}  // namespace

void bind_values(nb::module_& module) {
  bind_dtype(module);
  bind_tile(module);
  bind_span(module);
  bind_tensors(module);
}

}  // namespace tilewright::python
