#include "ir/builder/flow.h"

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright::ir {
namespace {

/// The type and shape of a variable.
struct Form {
  Type type;
  Nodes shape;

  explicit Form(const detail::Handle& value)
      : type{Access::peek(value)->dtype, Access::weak(value)}, shape(Access::peek(value)->shape) {}
  bool operator==(const Form&) const = default;
};

/// What can hold both. A Python number takes the shape of the tile; tiles keep theirs.
Form join(Form a, const Form& b, const std::string& name) {
  const bool changes_kind =
      !a.type.weak && !b.type.weak && is_float(a.type.dtype) != is_float(b.type.dtype);
  if (changes_kind) {
    builder().fail("'", name, "' is ", name_of(a.type.dtype), " on one path and ",
                   name_of(b.type.dtype), " on another; give both one type with .to()");
  }
  if (a.type.weak) {
    a.shape = b.shape;
  } else if (!b.type.weak && a.shape.size() != b.shape.size()) {
    builder().fail("'", name, "' has shape ", describe(a.shape), " on one path and ",
                   describe(b.shape),
                   " on another; give both one shape, for example with tw.zeros");
  }
  if (a.type != b.type) a.type = promote(a.type, b.type);
  return a;
}

void require_visible(const Form& form, const std::string& name) {
  for (const Node* extent : form.shape) {
    if (!builder().visible(extent)) {
      builder().fail("the shape ", describe(form.shape), " of '", name,
                     "' is known only inside the loop or branch, so it cannot leave it; reduce it "
                     "first, or store it to a tensor");
    }
  }
}

void assign(const Tensor& variable, const Tile& value, const std::string& name) {
  const Nodes& shape = node_of(variable)->shape;
  const Nodes& given = node_of(value)->shape;
  const std::string problem =
      cat("'", name, "' must keep its shape ", describe(shape), ", but becomes ", describe(given));
  for (size_t axis = 0; axis < given.size(); ++axis) equate(shape[axis], given[axis], problem);
  require_fits(value, variable.dtype());
  store(variable, {}, value);
}

}  // namespace

Tile merge(Node* branch, const std::optional<Tile>& then, const std::optional<Tile>& otherwise,
           const std::string& name) {
  Builder& in = builder();
  const Form form =
      join(Form(then ? *then : *otherwise), Form(otherwise ? *otherwise : *then), name);
  // A Python integer that may not fit is checked on its own side, by `assign`.
  const auto is_outer_scalar = [&](const std::optional<Tile>& side) {
    return side && side->rank() == 0 && in.visible(Access::peek(*side)) &&
           range_of(form.type.dtype).contains(Access::peek(*side)->range);
  };
  if (is_outer_scalar(then) && is_outer_scalar(otherwise)) {
    Node* chosen = select(branch->condition(), cast(node_of(*then), form.type.dtype),
                          cast(node_of(*otherwise), form.type.dtype));
    return Access::wrap<Tile>(chosen, form.type.weak);
  }
  require_visible(form, name);
  Node* buffer = in.pin({.op = Op::Buffer, .dtype = form.type.dtype, .shape = form.shape});
  Nodes& statements = in.block().nodes;
  std::rotate(statements.rbegin(), statements.rbegin() + 1,
              std::find(statements.rbegin(), statements.rend(), branch) + 1);
  const auto variable = Access::wrap<Tensor>(buffer);
  if (then) in.inside(branch, branch->blocks[0], [&] { assign(variable, *then, name); });
  if (otherwise) in.inside(branch, branch->blocks[1], [&] { assign(variable, *otherwise, name); });
  return Access::wrap<Tile>(node_of(load(variable, {})), form.type.weak);
}

std::optional<Widening> widen(const detail::Handle& held, const Tile& first, const Tile& next,
                              const std::string& name) {
  Form before(held);
  // A Python number may have become a scalar only because another one had no shape yet.
  if (Access::weak(first) && before.shape.empty()) before.shape = Form(next).shape;
  const Form form = join(before, Form(next), name);
  if (form == Form(held)) return std::nullopt;
  return [form, first, name] {
    require_visible(form, name);
    if (form.type.weak) return weak(cast(node_of(first), form.type.dtype));
    require_fits(first, form.type.dtype);
    Shape shape;
    for (Node* extent : form.shape) shape.emplace_back(weak(extent));
    return full(shape, first, form.type.dtype);
  };
}

std::optional<Widening> carry(Variable& variable, const Tile& first, const Tile& next,
                              const std::string& name) {
  std::optional<Widening> widening = widen(variable, first, next, name);
  if (!widening) assign(variable, next, name);
  return widening;
}

}  // namespace tilewright::ir
