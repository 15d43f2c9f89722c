#include "passes/bounds.h"

#include <algorithm>

#include "ir/memo.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// The ways in which a value may move as a loop goes on.
struct Trend {
  bool rises = false;
  bool falls = false;

  void include(Trend other, int64_t factor = 1) {
    if (factor < 0) std::swap(other.rises, other.falls);
    rises |= factor != 0 && other.rises;
    falls |= factor != 0 && other.falls;
  }
};

constexpr Trend kRising = {true, false};
constexpr Trend kUnknown = {true, true};

Trend trend_of(Node* node, Node* index);

Trend trend_of_atom(Node* atom, Node* index) {
  if (!varies_with(atom, index)) return {};
  if (atom->range.unbounded()) return kUnknown;
  const auto is_steady_scale = [&](Node* x) { return x->range.low >= 0 && !varies_with(x, index); };
  Trend trend;
  switch (atom->op) {
    case Op::Add:
    case Op::Min:
    case Op::Max:
      for (Node* arg : atom->args) trend.include(trend_of(arg, index));
      return trend;
    case Op::Mul:
      if (is_steady_scale(atom->args[0])) return trend_of(atom->args[1], index);
      [[fallthrough]];
    case Op::FloorDiv:
      return is_steady_scale(atom->args[1]) ? trend_of(atom->args[0], index) : kUnknown;
    default: return kUnknown;
  }
}

Trend trend_of_sum(const Linear& sum, Node* index) {
  Trend trend;
  int64_t of_size = 0;
  for (const auto& term : sum.terms) {
    if (term.atom->op == Op::Size && term.atom->index() == index) {
      of_size = term.coefficient;
    } else if (term.atom != index) {
      trend.include(trend_of_atom(term.atom, index), term.coefficient);
    }
  }
  // The size falls at the last tile, but index + size still rises.
  const int64_t of_index = sum.coefficient(index);
  if (of_index == 0) {
    trend.include(kRising, -of_size);
  } else {
    trend.include(kRising, of_size);
    trend.include(kRising, of_index - of_size);
  }
  return trend;
}

Trend trend_of(Node* node, Node* index) {
  if (!varies_with(node, index)) return {};
  if (node->range.unbounded()) return kUnknown;  // it might wrap
  return memoised(node, index->id, [&] { return trend_of_sum(Linear(node), index); });
}

/// A launch value that `node` is never above, or never below. Null if only a loose one is known.
Node* limit_of(Node* node, bool upper);

Node* limit_of_atom(Node* atom, bool upper) {
  const auto of = [&](size_t i) { return limit_of(atom->args[i], upper); };
  const auto is_positive = [&](size_t i) { return atom->args[i]->range.low >= 0; };
  // Either operand of a minimum bounds it from above; only both together bound it from below.
  const auto extreme = [&](Op op, Node* a, Node* b, bool one_is_enough) {
    return a && b ? compute(op, {a, b}) : !one_is_enough ? nullptr : a ? a : b;
  };
  switch (atom->op) {
    case Op::Index: return limit_of(upper ? add(atom->stop(), -1) : atom->start(), upper);
    case Op::Size: {
      Node* index = atom->index();
      return upper ? limit_of(min(index->step(), sub(index->stop(), index->start())), true)
                   : nullptr;
    }
    case Op::Add: return of(0);
    case Op::Min: return extreme(Op::Min, of(0), of(1), upper);
    case Op::Max: return extreme(Op::Max, of(0), of(1), !upper);
    case Op::Select: return extreme(upper ? Op::Max : Op::Min, of(1), of(2), false);
    case Op::Mul:
      return is_positive(0) && is_positive(1) ? extreme(Op::Mul, of(0), of(1), false) : nullptr;
    case Op::FloorDiv:
      if (!atom->args[1]->uniform || !is_positive(1)) return nullptr;
      return extreme(Op::FloorDiv, of(0), atom->args[1], false);
    default: return nullptr;
  }
}

Node* limit_of(Node* node, bool upper) {
  constexpr int64_t kTight = 1 << 16;
  if (node->uniform) return node;
  const auto by_range = [](const Node* x, bool high) {
    const int64_t end = high ? x->range.high : x->range.low;
    return end >= -kTight && end <= kTight ? x->graph->integer(end) : nullptr;
  };
  if (node->dtype != DType::Int64) return by_range(node, upper);
  const Linear sum(node);
  Node* total = node->graph->integer(sum.constant);
  for (const auto& term : sum.terms) {
    const bool high = upper == (term.coefficient > 0);
    Node* limit = term.atom->uniform
                      ? term.atom
                      : memoised(term.atom, high, [&] { return limit_of_atom(term.atom, high); });
    if (!limit) limit = by_range(term.atom, high);
    if (!limit) return by_range(node, upper);
    total = add(total, mul(limit, term.coefficient));
  }
  return total;
}

/// `node` in the first iteration of every loop.
Node* at_start(Node* node) {
  if (!node->uses(Op::Index) && !node->uses(Op::TileSize)) return node;
  return memoised(node, 0, [&] {
    if (node->op == Op::TileSize && node->args.empty()) return node->graph->integer(1);
    if (node->op == Op::Index) return at_start(node->start());
    if (node->op == Op::Size) return at_start(at_iteration(node->index(), End::First)(node));
    return rebuild(node, at_start);
  });
}

/// One end of a loop, and the index and tile size there.
struct Iteration {
  Node* index;
  End end;
  Node* start;
  Node* size;

  Node* operator()(Node* node) const {
    if (!varies_with(node, index)) return node;
    if (node == index) return start;
    if (node->op == Op::Size && node->index() == index) return size;
    return memoised(node, 2 * index->id + static_cast<int>(end),
                    [&] { return rebuild(node, std::ref(*this)); });
  }
};

}  // namespace

Node* upper_bound(Node* size) { return limit_of(size, true); }

Node* is_thin(const Node* dot, Role packed) {
  constexpr int64_t kFewRows = 4;  // where the operand would be stored before it is packed
  Node* most = upper_bound(dot->shape.end()[packed == Role::Right ? -2 : -1]);
  if (!most) return dot->graph->boolean(false);
  return less_equal(most, dot->graph->integer(is_plain_view(dot->operand(packed)) ? 1 : kFewRows));
}

unsigned moving_axes(const Node* access) {
  unsigned axes = 0;
  walk_uses(access->offset(), Op::Axis, [&](const Node* axis) { axes |= 1U << axis->axis(); });
  return axes;
}

Substitution at_iteration(Node* index, End end) {
  Node* start = index->start();
  Node* size = min(index->step(), sub(index->stop(), start));
  if (end == End::Last) {
    // The loop runs, so stop - start is positive.
    start =
        add(start, mul(floordiv(add(sub(index->stop(), start), -1), index->step()), index->step()));
    size = sub(index->stop(), start);
  }
  return Substitution(Iteration{index, end, start, size});
}

std::optional<End> peak_of(Node* node, Node* index) {
  const Trend trend = trend_of(node, index);
  if (trend.rises && trend.falls) return std::nullopt;
  return trend.rises ? End::Last : End::First;
}

Node* greatest(Node* node, const Nodes& indices) {
  for (auto index = indices.rbegin(); index != indices.rend(); ++index) {
    const std::optional<End> peak = peak_of(node, *index);
    if (!peak) return nullptr;
    node = at_iteration(*index, *peak)(node);
  }
  return node;
}

bool same_elements(const Node* load, const Node* store) {
  const auto same = [](const Node* x, const Node* y) {
    // Extents need not match to the letter: a store has checked that they are equal.
    return x == y || (x->op == Op::Ramp && y->op == Op::Ramp && x->args == y->args &&
                      x->attributes == y->attributes);
  };
  return std::ranges::all_of(load->coordinates(), is_regular) &&
         std::ranges::equal(load->coordinates(), store->coordinates(), same);
}

bool merges_last_axis(const Node* reshape) {
  const Nodes from = long_extents(reshape->input()->shape);
  const Nodes to = long_extents(reshape->shape);
  if (from.empty() || to.empty() || from.back() == to.back()) return false;
  return from.end() - std::mismatch(from.begin(), from.end(), to.begin(), to.end()).first > 1;
}

bool is_plain_view(const Node* tile) {
  while (tile->op == Op::Reshape || tile->op == Op::Permute) tile = tile->input();
  return tile->op == Op::Load && tile->memory()->is_memory() && is_constant(tile->mask(), true);
}

std::optional<Reach> reach_of(Node* coordinate) {
  Graph& graph = *coordinate->graph;
  if (coordinate->rank() == 0) return Reach{coordinate, coordinate, graph.boolean(true)};
  if (coordinate->op != Op::Ramp) return std::nullopt;
  const auto [axis, step] = coordinate->get<attr::Ramp>();
  Node* size = coordinate->shape[axis];
  Node* first = coordinate->start();
  Node* last = add(first, mul(add(size, -1), step));
  if (step < 0) std::swap(first, last);
  return Reach{first, last, less(graph.integer(0), size)};
}

Node* typical(Node* size, int64_t otherwise) {
  Node* value = at_start(size);
  return value->uniform ? value : size->graph->integer(otherwise);
}

}  // namespace tilewright::passes
