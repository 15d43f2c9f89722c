#include <nanobind/stl/function.h>

#include "conversions.h"
#include "ir/builder/flow.h"
#include "ir/builder/typing.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using ir::builder;
using Body = std::function<void()>;
using OverSpans = std::function<void(Span)>;
using OverIntegers = std::function<void(Tile)>;

template <void loop(const Tiling&, const OverSpans&, const Location&)>
void loop_over_spans(Any over, Any size, Any unroll, const OverSpans& body) {
  const Span span = nb::isinstance<Span>(over) ? nb::cast<Span>(over) : Span(0, to_tile(over));
  const int64_t copies = std::clamp<int64_t>(to_constant(unroll, "unroll"), INT32_MIN, INT32_MAX);
  loop({span, to_optional_tile(size), static_cast<int>(copies)}, body, here());
}

std::vector<Piece> to_pieces(const std::vector<nb::object>& objects) {
  std::vector<Piece> pieces;
  for (const nb::object& object : objects) {
    if (nb::isinstance<nb::str>(object)) {
      pieces.emplace_back(
          nb::cast<std::string>(object.attr("encode")("utf-8", "replace").attr("decode")()));
    } else {
      pieces.emplace_back(to_tile(object));
    }
  }
  return pieces;
}

/// An `if` that has been recorded, whose two sides' values the tracer then merges.
struct Branch {
  ir::Node* node;
};

void bind_loops(nb::module_& module) {
  module.def("tiles", loop_over_spans<tiles>, "over"_a.none(), "size"_a.none(), "unroll"_a,
             "body"_a);
  module.def("steps", loop_over_spans<steps>, "over"_a.none(), "size"_a.none(), "unroll"_a,
             "body"_a);
  module.def(
      "grid", [](Any length, const OverIntegers& body) { grid(to_tile(length), body, here()); },
      "length"_a.none(), "body"_a);
  module.def("count", [](Any start, Any stop, Any step, const OverIntegers& body) {
    range(to_tile(start), to_tile(stop), to_tile(step), body, here());
  });
  module.def("repeat_while", [](const std::function<nb::object()>& condition, const Body& body) {
    repeat_while([&] { return to_tile(condition()); }, body, here());
  });
  module.def("break_loop", break_loop);
  module.def("continue_loop", continue_loop);
}

void bind_flow(nb::module_& module) {
  nb::class_<Variable, Tensor>(module, "Variable")
      .def("__init__", [](Variable* self, Any first) { new (self) Variable(to_tile(first)); })
      .def("get", &Variable::get);
  nb::class_<ir::Carried>(module, "Carried")
      .def("__init__",
           [](ir::Carried* self, Any initial, const std::string& name) {
             new (self) ir::Carried(to_tile(initial), name);
           })
      .def("get", &ir::Carried::get)
      .def("set", [](const ir::Carried& self, Any first, Any next) {
        return self.set(to_tile(first), to_tile(next));
      });
  module.def("widen", [](Any held, Any first, Any next, const std::string& name) {
    return ir::widen(to_tile(held), to_tile(first), to_tile(next), name);
  });
  module.def("is_in_scope", [](const Tile& x) { return builder().visible(ir::Access::peek(x)); });
  nb::class_<Branch>(module, "Branch")
      .def("__init__",
           [](Branch* self, const Tile& condition, const Body& then, const Body& otherwise) {
             new (self) Branch{ir::branch(condition, then, otherwise)};
           })
      .def(
          "merge",
          [](const Branch& self, Any then, Any otherwise, const std::string& name) {
            return ir::merge(self.node, to_optional_tile(then), to_optional_tile(otherwise), name);
          },
          "then"_a.none(), "otherwise"_a.none(), "name"_a);
}

}  // namespace

void bind_control(nb::module_& module) {
  bind_loops(module);
  bind_flow(module);
  module.def("locate", [](const std::string& file, int line, int column, int end_column,
                          const std::string& source) {
    builder().where = {file, line, column, end_column, source};
  });
  module.def("annotate",
             [](const std::string& message) { return builder().where.annotate(message); });
  module.def("describe", python::describe, nb::arg().none());
  module.def("constant_in", constant_in, nb::sig("def constant_in(tile: Tile, /) -> float | None"));
  module.def("is_weak", [](const Tile& x) { return ir::Access::weak(x); });
  module.def("truth", [](Any x) { return ir::weak(ir::truth(to_tile(x))); });
  module.def("as_number", [](const Tile& x, DType dtype) {
    if (x.rank() > 0)
      builder().fail("a tile is no Python number; convert it with .to(tw.", name_of(dtype), ")");
    return ir::weak(ir::cast(ir::node_of(x), dtype));
  });
  module.def("require", [](Any condition, const std::vector<nb::object>& message) {
    require(to_tile(condition), to_pieces(message), here());
  });
  module.def("print_line", [](const std::vector<nb::object>& line) { print(to_pieces(line)); });
}

}  // namespace tilewright::python
