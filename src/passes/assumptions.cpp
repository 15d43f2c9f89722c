#include "passes/assumptions.h"

#include <algorithm>
#include <numeric>

#include "ir/arith.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

bool all_tensors(std::span<const Argument> arguments, bool (*test)(const TensorView&)) {
  return std::ranges::all_of(arguments, [&](const Argument& argument) {
    return std::ranges::all_of(tensors_of(argument), test);
  });
}

bool is_small(const TensorView& view) {
  constexpr int64_t kOneTile = 4096;
  return view.size() < kOneTile;
}

bool has_narrow_offsets(const TensorView& view) {
  constexpr int64_t kLimit = Assumptions::kNarrow;
  int64_t span = 0;
  for (int axis = 0; axis < view.rank && span < kLimit; ++axis) {
    const int64_t stride = view.strides[axis];
    if (view.shape[axis] >= kLimit || stride >= kLimit || stride <= -kLimit) return false;
    span += std::max<int64_t>(view.shape[axis] - 1, 0) * std::abs(stride);
  }
  return span < kLimit;
}

/// The code never multiplies by the stride of the `unit_axis`, which counts from the end.
bool has_aligned_rows(const Argument& argument, int unit_axis) {
  return std::ranges::all_of(tensors_of(argument), [&](const TensorView& view) {
    const int64_t unit = Assumptions::kAlignment / size_of(view.dtype);
    for (int axis = 0; axis < view.rank; ++axis) {
      if (axis != view.rank + unit_axis && view.strides[axis] % unit != 0) return false;
    }
    return reinterpret_cast<uintptr_t>(view.data) % Assumptions::kAlignment == 0;
  });
}

}  // namespace

Assumptions::Assumptions(Layout layout, std::span<const Argument> example)
    : layout_(std::move(layout)),
      example_(example),
      general_(all_tensors(example, is_small)),
      narrow_(!general_ && all_tensors(example, has_narrow_offsets)) {}

bool Assumptions::can_ask(const Node* value) const {
  return !general_ && value->uniform && value->op != Op::Const && !value->uses(Op::Stride);
}

Range Assumptions::class_of(Node* value, Range (*classify)(int64_t)) {
  if (!can_ask(value)) return value->range;
  guards_.push_back({values_.add(value), classify(launch_value(value, example_).integer)});
  return guards_.back().range;
}

bool Assumptions::holds(Node* condition) {
  return class_of(condition, [](int64_t truth) { return Range{truth, truth}; }).low == 1;
}

bool Assumptions::is_multiple(Node* value, int64_t factor) {
  if (stack_is_low()) return on_new_stack([&] { return is_multiple(value, factor); });
  if (factor == 1) return true;
  const auto [known, is_new] = multiples_.try_emplace({value, factor});
  if (!is_new) return known->second;
  Graph& graph = *value->graph;
  if (can_ask(value)) {
    Node* rest = compute(Op::Mod, {value, graph.integer(factor)});
    return known->second = holds(compute(Op::Eq, {rest, graph.integer(0)}));
  }
  const Linear sum(value);
  return known->second =
             sum.constant % factor == 0 && std::ranges::all_of(sum.terms, [&](const auto& term) {
               const int64_t rest = factor / std::gcd(factor, term.coefficient % factor);
               return term.atom == value ? is_multiple_atom(value, rest)
                                         : is_multiple(term.atom, rest);
             });
}

bool Assumptions::is_multiple_atom(Node* atom, int64_t factor) {
  const auto divides = [&](Node* value) { return is_multiple(value, factor); };
  switch (atom->op) {
    case Op::Index: return divides(atom->step()) && divides(atom->start());
    case Op::Size:
      return divides(atom->index()->step()) &&
             divides(sub(atom->index()->stop(), atom->index()->start()));
    case Op::Stride:
      return kAlignment / size_of(atom->memory()->dtype) % factor == 0 &&
             is_aligned(atom->memory());
    case Op::Mul:  // a stride is the likelier multiple, so it is asked first
      return atom->args[1]->op == Op::Stride ? divides(atom->args[1]) || divides(atom->args[0])
                                             : divides(atom->args[0]) || divides(atom->args[1]);
    case Op::Min:
    case Op::Max: return divides(atom->args[0]) && divides(atom->args[1]);
    default: return false;
  }
}

Node* Assumptions::tile_extent(Node* index) {
  const auto step = constant_value(index->step());
  const bool is_whole = step && is_multiple(sub(index->stop(), index->start()), *step);
  return is_whole ? index->step() : ir::tile_extent(index);
}

bool Assumptions::is_aligned(const Node* tensor) {
  if (general_) return false;
  const int parameter = tensor->parameter();
  return aligned_[parameter] =
             has_aligned_rows(example_[parameter], layout_.parameters[parameter].unit_axis);
}

bool Assumptions::match(std::span<const Argument> arguments) const {
  if (all_tensors(arguments, is_small)) return general_;
  if (general_ || narrow_ != all_tensors(arguments, has_narrow_offsets)) return false;
  for (const auto& [parameter, aligned] : aligned_) {
    if (aligned != has_aligned_rows(arguments[parameter], layout_.parameters[parameter].unit_axis))
      return false;
  }
  std::vector<Scalar> values(values_.size());
  values_.evaluate(arguments, values.data());
  return std::ranges::all_of(guards_, [&](const Guard& guard) {
    const int64_t value = values[guard.slot].integer;
    return guard.range.low <= value && value <= guard.range.high;
  });
}

}  // namespace tilewright::passes
