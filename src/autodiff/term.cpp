#include "autodiff/term.h"

#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// The axes along which an operand of this `shape` was repeated to give `x`.
std::vector<int> repeated_axes(const Node* x, const Nodes& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!is_constant(x->shape[axis], 1) && (shape.empty() || is_constant(shape[axis], 1)))
      axes.push_back(axis);
  }
  return axes;
}

}  // namespace

Node* stretched_to(Node* x, const Nodes& shape) {
  bool stretches = x->rank() < std::ssize(shape);
  for (int axis = 0; axis < x->rank(); ++axis)
    stretches |= is_constant(x->shape[axis], 1) && !is_constant(shape[axis], 1);
  if (!stretches) return x;
  return builder().pin({.op = Op::Broadcast, .dtype = x->dtype, .args = {x}, .shape = shape});
}

Node* Term::tile() const {
  if (!mask || applied) return value;
  return elementwise(Op::Select, {mask, value, value->graph->constant({}, value->dtype)});
}

Term Term::only_where(Node* condition) const {
  return {value, mask ? elementwise(Op::And, {mask, condition}) : condition};
}

Term Term::fitted_to(const Nodes& shape) const {
  Term fitted = *this;
  if (const std::vector<int> axes = repeated_axes(value, shape); !axes.empty()) {
    // A mask that is the same all along the sum can still wait.
    const bool splits = mask && !repeated_axes(mask, shape).empty();
    fitted.value = node_of(sum(strong(splits ? tile() : value), axes, keepdims));
    if (splits) {
      fitted.mask = node_of(max(strong(mask), repeated_axes(mask, shape), keepdims));
      fitted.applied = true;
    }
  }
  if (shape.empty()) {
    fitted.value = reshaped(fitted.value, {});
    if (mask) fitted.mask = reshaped(fitted.mask, {});
  }
  fitted.value = stretched_to(fitted.value, shape);
  return fitted;
}

Term operator+(const Term& a, const Term& b) {
  if (!a || !b) return a ? a : b;
  if (a.mask == b.mask)
    return {elementwise(Op::Add, {a.value, b.value}), a.mask, a.applied && b.applied};
  Node* total = elementwise(Op::Add, {a.tile(), b.tile()});
  return {total, a.mask && b.mask ? elementwise(Op::Or, {a.mask, b.mask}) : nullptr, true};
}

}  // namespace tilewright::autodiff
