#include "conversions.h"

#include <algorithm>

#include "ir/printer.h"

namespace tilewright::python {
namespace {

using ir::builder;

Index to_index(nb::handle object) {
  if (object.is_none()) return new_axis;
  if (object.is(nb::ellipsis())) return ellipsis;
  if (nb::isinstance<Span>(object)) return nb::cast<Span>(object);
  if (!nb::isinstance<nb::slice>(object)) return to_tile(object);
  const nb::object step = object.attr("step");
  return Slice{to_optional_tile(object.attr("start")), to_optional_tile(object.attr("stop")),
               step.is_none() ? 1 : to_constant(step, "the step of a slice")};
}

}  // namespace

std::string describe(nb::handle object) {
  if (object.is_none()) return "None";
  if (nb::isinstance<Tile>(object))
    return ir::describe_type(ir::Access::peek(nb::cast<Tile>(object)));
  if (nb::isinstance<Span>(object)) return "a span";
  if (nb::isinstance<TensorList>(object)) return "a list of tensors";
  if (nb::isinstance<Tensor>(object)) {
    const ir::Node* memory = ir::Access::peek(nb::cast<Tensor>(object));
    return (memory->is_staged() ? "" : "the tensor ") + ir::describe(memory);
  }
  const std::string type = nb::inst_name(object).c_str();
  return cat(type.find_first_of("aeio") == 0 ? "an " : "a ", type);
}

nb::object plain_number(nb::handle object) {
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  const bool is_scalar = type.starts_with("numpy.") && nb::hasattr(object, "item") &&
                         !nb::hasattr(object, "__dlpack__");
  return is_scalar ? object.attr("item")() : nb::borrow(object);
}

nb::tuple as_tuple(nb::handle object) {
  return nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object)
             ? nb::tuple(object)
             : nb::make_tuple(object);
}

Tile to_tile(nb::handle object) {
  if (nb::isinstance<Tile>(object)) return nb::cast<Tile>(object);
  const nb::object number = plain_number(object);
  if (nb::isinstance<nb::bool_>(number)) return nb::cast<bool>(number);
  if (nb::isinstance<nb::float_>(number)) return nb::cast<double>(number);
  if (nb::isinstance<nb::int_>(number)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    if (overflow) builder().fail(nb::repr(number).c_str(), " does not fit in int64");
    return value;
  }
  const char* advice = "";
  if (nb::isinstance<nb::list>(object)) advice = "; build a tile with tw.arange or tw.concat";
  if (nb::isinstance<Tensor>(object)) advice = "; index it to load a tile, as in x[rows] or x[...]";
  if (nb::isinstance<Span>(object)) advice = "; use its .index, .start, .stop or .size";
  builder().mismatch("expected a tile or a number, not ", describe(object), advice);
}

Tensor to_tensor(nb::handle object) {
  if (!nb::isinstance<Tensor>(object))
    builder().mismatch("expected a tensor argument, not ", describe(object));
  return nb::cast<Tensor>(object);
}

Shape to_shape(nb::handle object) {
  Shape shape;
  for (const nb::handle extent : as_tuple(object)) {
    shape.push_back(nb::isinstance<Span>(extent) ? Extent(nb::cast<Span>(extent))
                                                 : Extent(to_tile(extent)));
  }
  return shape;
}

Indices to_indices(nb::handle object) {
  if (!nb::isinstance<nb::tuple>(object)) return {to_index(object)};
  Indices indices;
  for (const nb::handle index : object) indices.push_back(to_index(index));
  return indices;
}

Axes to_axes(nb::handle object) {
  if (object.is_none()) return {};
  std::vector<int> axes;
  for (const nb::handle axis : as_tuple(object)) axes.push_back(to_axis(axis));
  return axes;
}

DType to_dtype(nb::handle object) {
  if (nb::isinstance<DType>(object)) return nb::cast<DType>(object);
  std::string name = nb::str(object.is_type() ? nb::getattr(object, "__name__") : object).c_str();
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  for (const detail::TypeInfo& type : detail::kTypes) {
    if (type.name == name) return type.dtype;
  }
  builder().fail("expected an element type such as tw.float32, not ", nb::repr(object).c_str());
}

nb::object constant_in(const Tile& tile) {
  const ir::Node* node = ir::Access::peek(tile);
  if (node->op != ir::Op::Const) return nb::none();
  if (node->dtype == DType::Bool) return nb::bool_(node->value().integer != 0);
  return is_float(node->dtype) ? nb::cast(node->value().real()) : nb::cast(node->value().integer);
}

int64_t to_constant(nb::handle object, const char* role) {
  const Tile tile = to_tile(object);
  if (tile.rank() > 0 || is_float(tile.dtype()))
    builder().fail(role, " must be an integer, not ", describe(object));
  const std::optional<int64_t> value = ir::constant_value(builder().resolve(ir::node_of(tile)));
  if (!value) need_constant(role, tile);
  return *value;
}

int to_axis(nb::handle object) {
  return static_cast<int>(
      std::clamp<int64_t>(to_constant(object, "an axis"), INT32_MIN, INT32_MAX));
}

void need_constant(const std::string& role, const Tile& value) {
  const std::string message = builder().where.annotate(
      role + " must be known at compile time; use a literal, a tw.Const parameter or tw.static(n)");
  const nb::object type = nb::module_::import_("tilewright._errors").attr("NeedsConstantError");
  const nb::object error = type(message);
  error.attr("value") = value;
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace tilewright::python
