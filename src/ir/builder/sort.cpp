// Sorting. Elements become integers in the same order, so a back end sorts only those, and only
// upwards. The values are then gathered, which keeps their bits.

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Op;

namespace {

Tile sort_keys(const Tile& x) {
  const DType type = size_of(x.dtype()) == 8 ? DType::Int64 : DType::Int32;
  if (!is_float(x.dtype())) return x.to(type);
  const int64_t highest = ir::range_of(type).high;
  const Tile bits = x.to(arithmetic_type(x.dtype())).bitcast(type);
  const Tile magnitude = bits & highest;
  return where(x != x, highest, where(bits < 0, -magnitude, magnitude));  // NOLINT: finds NaN
}

Sorted first_in_order(const Tile& x, Node* count, int axis, bool descending) {
  ir::Nodes shape = node_of(x)->shape;
  shape[axis] = count;
  Node* keys = node_of(descending ? ~sort_keys(x) : sort_keys(x));
  Node* indices = builder().pin({.op = Op::ArgSort,
                                 .dtype = DType::Int64,
                                 .args = {keys},
                                 .shape = shape,
                                 .attributes = ir::attr::Axis{axis}});
  Node gather = ir::whole_access(Op::Load, node_of(x), shape, builder().where);
  gather.args.end()[axis - x.rank()] = indices;
  return {ir::strong(builder().pin(std::move(gather))), ir::strong(indices)};
}

}  // namespace

Sorted sort(const Tile& x, int axis, bool descending) {
  axis = ir::checked_axis(axis, x.rank());
  return first_in_order(x, node_of(x)->shape[axis], axis, descending);
}

Sorted topk(const Tile& x, const Tile& k, int axis) {
  axis = ir::checked_axis(axis, x.rank());
  Node* length = node_of(x)->shape[axis];
  Node* count = builder().resolve(ir::integer_scalar(k, "the k of topk"));
  Node* valid =
      ir::both(ir::less_equal(builder().graph.integer(0), count), ir::less_equal(count, length));
  const std::string rule = "topk needs k between 0 and the axis's length, ";
  const std::string cure = "; pass min(k, length) to take fewer";
  if (ir::is_constant(valid, false))
    builder().fail(rule, ir::describe(length), ", not ", ir::describe(count), cure);
  ir::check(valid, ir::Message() << rule << length << ", not " << count << cure);
  count = ir::max(count, int64_t{0});
  // A GPU sets memory aside before the launch, from what bounds each extent.
  return first_in_order(x, count->uniform ? count : ir::min(count, length), axis, true);
}

}  // namespace tilewright
