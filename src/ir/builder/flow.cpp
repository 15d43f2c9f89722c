#include "ir/builder/flow.h"

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright::ir {
namespace {

/// The type and shape of a value.
struct ShapedType {
  Type type;
  Nodes shape;

  explicit ShapedType(const Tile& value)
      : type{Access::peek(value)->dtype, Access::weak(value)}, shape(Access::peek(value)->shape) {}
  bool operator==(const ShapedType&) const = default;
};

/// The type and shape that can hold both. A Python number takes the shape of the tile; tiles keep
/// theirs.
ShapedType join(ShapedType a, const ShapedType& b, const std::string& name) {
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

void require_visible(const ShapedType& shaped, const std::string& name) {
  for (const Node* extent : shaped.shape) {
    if (!builder().visible(extent)) {
      builder().fail("the shape ", describe(shaped.shape), " of '", name,
                     "' is known only inside the loop or branch, so it cannot leave it; reduce it "
                     "first, or store it to a tensor");
    }
  }
}

/// `value` in the type and the shape of the Carried or Result node that it is passed to.
Node* conform(const Tile& value, Node* target) {
  const Nodes& given = node_of(value)->shape;
  const std::string problem = cat("'", target->get<attr::Name>().name, "' must keep its shape ",
                                  describe(target->shape), ", but becomes ", describe(given));
  for (size_t axis = 0; axis < given.size(); ++axis)
    equate(target->shape[axis], given[axis], problem);
  require_fits(value, target->dtype);
  Nodes shape = builder().valid_extents(target);
  Node* x = fit(convert(node_of(value), target->dtype), shape, "a value");
  if (x->shape == shape) return x;
  return builder().pin({.op = Op::Broadcast, .dtype = x->dtype, .args = {x}, .shape = shape});
}

Node* add_result(Node* owner, DType dtype, const Nodes& shape, const std::string& name) {
  Builder& in = builder();
  in.count_operation();
  return owner->results.emplace_back(in.graph.add({.op = Op::Result,
                                                   .dtype = dtype,
                                                   .args = {owner},
                                                   .shape = shape,
                                                   .attributes = attr::Name{name},
                                                   .where = in.where},
                                                  owner->scope));
}

/// Replaces the sizes of `node` by the simplest that are known to equal them, as a load does.
Tile resolved(Node* node, bool weak) {
  node->shape = builder().valid_extents(node);
  return Access::wrap<Tile>(node, weak);
}

/// Has one side of a branch yield `value` as its latest result, unless that side jumps away.
void yield(Node* branch, Block& side, const std::optional<Tile>& value) {
  Builder& in = builder();
  Node* result = branch->results.back();
  in.inside(branch, side, [&] {
    if (!ends_in_terminator(side)) in.pin({.op = Op::Yield});
    Node* terminator = side.nodes.back();
    if (terminator->op != Op::Yield) return;
    side.nodes.pop_back();  // since `conform` may pin conversions and checks
    terminator->args.push_back(
        value ? conform(*value, result)
              : in.graph.intern({.op = Op::Undefined, .dtype = result->dtype}));
    side.nodes.push_back(terminator);
  });
}

}  // namespace

Tile merge(Node* branch, const std::optional<Tile>& then, const std::optional<Tile>& otherwise,
           const std::string& name) {
  Builder& in = builder();
  const ShapedType shaped =
      join(ShapedType(then ? *then : *otherwise), ShapedType(otherwise ? *otherwise : *then), name);
  // A Python integer that may not fit is checked on its own side, by `conform`.
  const auto is_outer_scalar = [&](const std::optional<Tile>& side) {
    return side && side->rank() == 0 && in.visible(Access::peek(*side)) &&
           range_of(shaped.type.dtype).contains(Access::peek(*side)->range);
  };
  if (is_outer_scalar(then) && is_outer_scalar(otherwise)) {
    Node* chosen = select(branch->condition(), cast(node_of(*then), shaped.type.dtype),
                          cast(node_of(*otherwise), shaped.type.dtype));
    return Access::wrap<Tile>(chosen, shaped.type.weak);
  }
  require_visible(shaped, name);
  Node* result = add_result(branch, shaped.type.dtype, shaped.shape, name);
  yield(branch, branch->blocks[0], then);
  yield(branch, branch->blocks[1], otherwise);
  return resolved(result, shaped.type.weak);
}

std::optional<Widening> widen(const Tile& held, const Tile& first, const Tile& next,
                              const std::string& name) {
  ShapedType before(held);
  // A Python number may have become a scalar only because another one had no shape yet.
  if (Access::weak(first) && before.shape.empty()) before.shape = ShapedType(next).shape;
  const ShapedType shaped = join(before, ShapedType(next), name);
  if (shaped == ShapedType(held)) return std::nullopt;
  return [shaped, first, name] {
    require_visible(shaped, name);
    if (shaped.type.weak) return weak(cast(node_of(first), shaped.type.dtype));
    require_fits(first, shaped.type.dtype);
    Shape shape;
    for (Node* extent : shaped.shape) shape.emplace_back(weak(extent));
    return full(shape, first, shaped.type.dtype);
  };
}

void Carried::add_to_loop() {
  Builder& in = builder();
  Node* loop = in.owner();
  Node* initial = node_of(initial_);
  loop->args.push_back(initial);
  result_ = add_result(loop, initial->dtype, initial->shape, name_);
  parameter_ = in.graph.add({.op = Op::Carried,
                             .dtype = initial->dtype,
                             .shape = initial->shape,
                             .attributes = attr::Name{name_},
                             .where = in.where},
                            in.block().scope);
  in.block().parameters.push_back(parameter_);
}

Tile Carried::get() {
  if (!parameter_) add_to_loop();
  return resolved(builder().visible(parameter_) ? parameter_ : result_, Access::weak(initial_));
}

std::optional<Widening> Carried::set(const Tile& first, const Tile& next) const {
  std::optional<Widening> widening = widen(initial_, first, next, name_);
  if (!widening) builder().set_next(parameter_, conform(next, parameter_));
  return widening;
}

}  // namespace tilewright::ir
