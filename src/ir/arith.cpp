#include "ir/arith.h"

#include <algorithm>

#include "ir/memo.h"

namespace tilewright::ir {
namespace {

// Each addition rebuilds the whole sum, so building a long one would take quadratic time.
constexpr size_t kMostOpenTerms = 32;

int64_t multiply_add(int64_t a, int64_t b, int64_t c) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * b + c);
}

/// The node for `op`, without any simplification.
Node* plain(Op op, DType dtype, Nodes args) {
  Graph& graph = *args[0]->graph;
  return graph.intern({.op = op, .dtype = dtype, .args = std::move(args)});
}

Node* fold(Op op, DType dtype, const Nodes& args) {
  Operand operands[3];
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i]->op != Op::Const) return nullptr;
    operands[i] = {&args[i]->value(), 0};
  }
  Scalar result;
  evaluate(op, args.back()->dtype, dtype, operands, 1, &result);
  return args[0]->graph->constant(result, dtype);
}

// Values of outer scopes come first, so that their partial sum can be hoisted out of inner loops.
bool goes_before(const Node* a, const Node* b) {
  return std::pair(a->scope, a->id) < std::pair(b->scope, b->id);
}

Node* build_sum(Graph& graph, Linear sum) {
  std::sort(sum.terms.begin(), sum.terms.end(),
            [](const auto& a, const auto& b) { return goes_before(a.atom, b.atom); });
  Node* total = nullptr;
  const auto append = [&](Node* atom, int64_t coefficient) {
    const bool subtract = total && coefficient < 0 && coefficient != INT64_MIN;
    if (subtract) coefficient = -coefficient;
    Node* term = graph.integer(coefficient);
    if (atom) term = coefficient == 1 ? atom : plain(Op::Mul, DType::Int64, {atom, term});
    total = total ? plain(subtract ? Op::Sub : Op::Add, DType::Int64, {total, term}) : term;
  };
  for (const auto& term : sum.terms) append(term.atom, term.coefficient);
  if (sum.constant != 0 || !total) append(nullptr, sum.constant);
  if (sum.terms.size() <= kMostOpenTerms) return total;
  return graph.intern({.op = Op::Add,
                       .dtype = DType::Int64,
                       .args = {total, graph.integer(0)},
                       .attributes = attr::ClosedSum{}});
}

/// Whether a + gap <= b always holds.
bool provably_below(Node* a, Node* b, int64_t gap) {
  using Wide = __int128;
  if (Wide{a->range.high} + gap <= b->range.low) return true;
  if (a == b) return gap == 0;
  // Terms cancel only between sums that do not wrap.
  if (a->dtype != DType::Int64 || a->range.unbounded() || b->range.unbounded()) return false;
  // Their difference may well wrap, so it is taken in 128 bits.
  const Linear lower(a);
  const Linear upper(b);
  Wide least = Wide{upper.constant} - lower.constant;
  const auto include = [&](const Node* atom) {
    const Wide coefficient = Wide{upper.coefficient(atom)} - lower.coefficient(atom);
    least += coefficient * (coefficient > 0 ? atom->range.low : atom->range.high);
  };
  for (const auto& term : upper.terms) include(term.atom);
  for (const auto& term : lower.terms) {
    if (upper.coefficient(term.atom) == 0) include(term.atom);
  }
  return least >= gap;
}

Node* simplify_sum(Op op, Node* a, Node* b) {
  Linear sum(a->graph->integer(0));
  if (op == Op::Neg) {
    sum.add(a, -1);
  } else if (op != Op::Mul) {
    sum.add(a, 1);
    sum.add(b, op == Op::Add ? 1 : -1);
  } else if (const auto factor = constant_value(b)) {
    sum.add(a, *factor);
  } else if (const auto first_factor = constant_value(a)) {
    sum.add(b, *first_factor);
  } else {
    return plain(op, DType::Int64, goes_before(a, b) ? Nodes{a, b} : Nodes{b, a});
  }
  return build_sum(*a->graph, std::move(sum));
}

Node* simplify_boolean(Op op, Node* a, Node* b) {
  if (op == Op::Not) return a->op == Op::Not && a->floats ? a->args[0] : nullptr;
  if (op != Op::And && op != Op::Or) return nullptr;
  if (a->op == Op::Const) std::swap(a, b);
  if (b->op == Op::Const) return is_constant(b, op == Op::And) ? a : b;
  return a == b ? a : nullptr;
}

Node* simplify_integer(Op op, Node* a, Node* b) {
  Graph& graph = *a->graph;
  switch (op) {
    case Op::Neg:
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return a->dtype == DType::Int64 ? simplify_sum(op, a, b) : nullptr;
    case Op::FloorDiv: return is_constant(b, 1) ? a : nullptr;
    case Op::Mod: return is_constant(b, 1) ? graph.constant({0}, a->dtype) : nullptr;
    case Op::Min:
    case Op::Max:
      if (provably_below(a, b, 0)) return op == Op::Min ? a : b;
      if (provably_below(b, a, 0)) return op == Op::Min ? b : a;
      return nullptr;
    case Op::Lt:
    case Op::Le:
      if (provably_below(a, b, op == Op::Lt)) return graph.boolean(true);
      return provably_below(b, a, op == Op::Le) ? graph.boolean(false) : nullptr;
    case Op::Eq:
    case Op::Ne:
      if (a == b) return graph.boolean(op == Op::Eq);
      if (provably_below(a, b, 1) || provably_below(b, a, 1)) return graph.boolean(op == Op::Ne);
      return nullptr;
    default: return nullptr;
  }
}

Node* simplify(Op op, const Nodes& args) {
  if (op == Op::Select) {
    if (const auto known = constant_value(args[0])) return args[*known ? 1 : 2];
    return args[1] == args[2] ? args[1] : nullptr;
  }
  const DType dtype = args[0]->dtype;
  if (dtype == DType::Bool) return simplify_boolean(op, args[0], args.back());
  return is_integer(dtype) ? simplify_integer(op, args[0], args.back()) : nullptr;
}

Node* slope_from_operands(Node* node, Node* variable) {
  Nodes slopes;
  for (Node* arg : node->args) slopes.push_back(slope(arg, variable));
  const auto is_zero = [](const Node* rate) { return rate && is_constant(rate, 0); };
  Node* result = nullptr;
  if (std::all_of(slopes.begin(), slopes.end(), is_zero)) {
    result = node->graph->integer(0);
  } else if (node->dtype == DType::Int64 && slopes.size() == 2 && slopes[0] && slopes[1]) {
    if (node->op == Op::Add || node->op == Op::Sub) result = compute(node->op, slopes);
    if (node->op == Op::Mul && is_zero(slopes[0])) result = mul(node->args[0], slopes[1]);
    if (node->op == Op::Mul && is_zero(slopes[1])) result = mul(slopes[0], node->args[1]);
  }
  return result;
}

}  // namespace

Node* compute(Op op, const Nodes& args) {
  const DType dtype = is_comparison(op) ? DType::Bool : args.back()->dtype;
  if (Node* folded = fold(op, dtype, args)) return folded;
  if (Node* simpler = simplify(op, args)) return simpler;
  return plain(op, dtype, args);
}

Node* cast(Node* x, DType dtype) {
  if (x->dtype == dtype) return x;
  Node* folded = fold(Op::Cast, dtype, {x});
  return folded ? folded : plain(Op::Cast, dtype, {x});
}

Node* bitcast(Node* x, DType dtype) {
  Node* folded = fold(Op::Bitcast, dtype, {x});
  return folded ? folded : plain(Op::Bitcast, dtype, {x});
}

Node* compute_like(const Node* node, const Nodes& args) {
  if (node->op == Op::Cast) return cast(args[0], node->dtype);
  if (node->op == Op::Bitcast) return bitcast(args[0], node->dtype);
  if (!node->find<attr::Clamp>()) return compute(node->op, args);
  if (Node* folded = fold(node->op, node->dtype, args)) return folded;
  return args[0]->graph->intern(
      {.op = node->op, .dtype = node->dtype, .args = args, .attributes = attr::Clamp{}});
}

Node* append_cast(Block& block, Node* x, DType dtype, const Location& where) {
  if (x->dtype == dtype || x->rank() == 0) return cast(x, dtype);
  return x->graph->append(
      block, {.op = Op::Cast, .dtype = dtype, .args = {x}, .shape = x->shape, .where = where});
}

Node* product(Graph& graph, NodeSpan factors) {
  Nodes ordered(factors.begin(), factors.end());
  std::sort(ordered.begin(), ordered.end(), goes_before);
  Node* total = graph.integer(1);
  for (Node* factor : ordered) total = mul(total, factor);
  return total;
}

Node* tile_extent(Node* index) {
  const auto length = constant_value(sub(index->stop(), index->start()));
  const auto step = constant_value(index->step());
  if (step == 1 || (length && step && *length % *step == 0)) return index->step();
  if (length && step && *length > 0 && *length < *step) return index->graph->integer(*length);
  return index->graph->intern({.op = Op::Size, .dtype = DType::Int64, .args = {index}});
}

Node* trip_count(Node* index) {
  return ceildiv(max(sub(index->stop(), index->start()), int64_t{0}), index->step());
}

Node* iteration_count(const Node* loop) {
  Nodes trips;
  for (Node* index : loop->indices()) trips.push_back(trip_count(index));
  return product(*loop->graph, trips);
}

Node* iteration_number(const Node* loop) {
  Node* number = loop->graph->integer(0);
  for (Node* index : loop->indices())
    number =
        add(mul(number, trip_count(index)), floordiv(sub(index, index->start()), index->step()));
  return number;
}

Node* is_nonempty(const Node* node) {
  Node* any = node->graph->boolean(true);
  for (Node* extent : node->shape) any = both(any, less(node->graph->integer(0), extent));
  return any;
}

Node* flatten(Graph& graph, NodeSpan at, NodeSpan shape) {
  Node* flat = graph.integer(0);
  for (size_t i = 0; i < at.size(); ++i) flat = add(mul(flat, shape[i]), at[i]);
  return flat;
}

Nodes nest_axes(Graph& graph, size_t rank) {
  Nodes axes;
  for (size_t axis = 0; axis < rank; ++axis) axes.push_back(nest_axis(graph, axis));
  return axes;
}

Linear::Linear(Node* node) { add(node, 1); }

void Linear::add(Node* node, int64_t factor) {
  if (const auto value = constant_value(node)) {
    constant = multiply_add(*value, factor, constant);
  } else if (node->floats && (node->op == Op::Add || node->op == Op::Sub) &&
             !node->find<attr::ClosedSum>()) {
    add(node->args[0], factor);
    add(node->args[1], multiply_add(factor, node->op == Op::Add ? 1 : -1, 0));
  } else if (node->floats && node->op == Op::Mul && node->args[1]->op == Op::Const) {
    add(node->args[0], multiply_add(factor, node->args[1]->value().integer, 0));
  } else {
    const int64_t total = multiply_add(factor, 1, coefficient(node));
    std::erase_if(terms, [&](const Term& term) { return term.atom == node; });
    if (total != 0) terms.push_back({node, total});
  }
}

int64_t Linear::coefficient(const Node* atom) const {
  for (const Term& term : terms) {
    if (term.atom == atom) return term.coefficient;
  }
  return 0;
}

Node* slope(Node* node, Node* variable) {
  if (node == variable) return node->graph->integer(1);
  if (!varies_with(node, variable)) return node->graph->integer(0);
  return memoised(node, variable->id, [&] { return slope_from_operands(node, variable); });
}

Node* rebuild(Node* node, const std::function<Node*(Node*)>& replace) {
  if (!node->floats) return node;
  Nodes args = node->args;
  Nodes shape = node->shape;
  for (Node*& arg : args) arg = replace(arg);
  for (Node*& extent : shape) extent = replace(extent);
  if (args == node->args && shape == node->shape) return node;
  if (is_elementwise(node->op)) return compute_like(node, args);
  Node copy = *node;
  copy.args = std::move(args);
  copy.shape = std::move(shape);
  return node->graph->intern(std::move(copy));
}

void Substitution::bind(Node* from, Node* to) {
  done_[from] = to;
  outermost_ = std::min(outermost_, from->scope);
}

Node* Substitution::operator()(Node* node) {
  if (!rule_ && node->scope < outermost_) return node;
  if (const auto known = done_.find(node); known != done_.end()) return known->second;
  if (stack_is_low()) return on_new_stack([&] { return (*this)(node); });
  Node* result = rule_ ? rule_(node) : nullptr;
  if (!result) result = rebuild(node, std::ref(*this));
  return done_[node] = result;
}

Nodes Substitution::operator()(NodeSpan nodes) {
  Nodes results;
  for (Node* node : nodes) results.push_back((*this)(node));
  return results;
}

}  // namespace tilewright::ir
