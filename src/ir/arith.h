#pragma once

// Builds scalar arithmetic as floating nodes (see graph.h), and simplifies it. Sums of int64 take
// one canonical form, so `(start + size) - start` is the node `size`. A sum of many terms is closed
// instead: it is an Add of 0 marked ClosedSum, and counts as one term of the sums that use it.

#include <climits>
#include <unordered_map>

#include "ir/graph.h"

namespace tilewright::ir {

/// An element-wise operation other than a conversion, on scalars.
Node* compute(Op op, const Nodes& args);
Node* cast(Node* x, DType dtype);
Node* bitcast(Node* x, DType dtype);

/// The element-wise operation of `node`, on other operands, which are scalars.
Node* compute_like(const Node* node, const Nodes& args);

/// `cast` for passes. A tile is converted by a node that is pinned to the end of `block`.
Node* append_cast(Block& block, Node* x, DType dtype, const Location& where);

inline Node* add(Node* a, Node* b) { return compute(Op::Add, {a, b}); }
inline Node* sub(Node* a, Node* b) { return compute(Op::Sub, {a, b}); }
inline Node* mul(Node* a, Node* b) { return compute(Op::Mul, {a, b}); }
inline Node* floordiv(Node* a, Node* b) { return compute(Op::FloorDiv, {a, b}); }
inline Node* min(Node* a, Node* b) { return compute(Op::Min, {a, b}); }
inline Node* max(Node* a, Node* b) { return compute(Op::Max, {a, b}); }
inline Node* less(Node* a, Node* b) { return compute(Op::Lt, {a, b}); }
inline Node* less_equal(Node* a, Node* b) { return compute(Op::Le, {a, b}); }
inline Node* both(Node* a, Node* b) { return compute(Op::And, {a, b}); }
inline Node* either(Node* a, Node* b) { return compute(Op::Or, {a, b}); }
inline Node* negation(Node* a) { return compute(Op::Not, {a}); }
inline Node* implies(Node* a, Node* b) { return either(negation(a), b); }
inline Node* select(Node* c, Node* a, Node* b) { return compute(Op::Select, {c, a, b}); }

inline Node* add(Node* a, int64_t b) { return add(a, a->graph->integer(b)); }
inline Node* mul(Node* a, int64_t b) { return mul(a, a->graph->integer(b)); }
inline Node* min(Node* a, int64_t b) { return min(a, a->graph->integer(b)); }
inline Node* max(Node* a, int64_t b) { return max(a, a->graph->integer(b)); }

/// a / b rounded up, for a positive b.
inline Node* ceildiv(Node* a, Node* b) { return floordiv(add(add(a, b), -1), b); }

inline Node* ceildiv(Node* a, int64_t b) { return ceildiv(a, a->graph->integer(b)); }

Node* product(Graph& graph, NodeSpan factors);

/// The size of the tile at a loop's index.
Node* tile_extent(Node* index);

/// The coordinate of the enclosing nest along one of its axes.
inline Node* nest_axis(Graph& graph, int axis) {
  return graph.intern({.op = Op::Axis, .dtype = DType::Int64, .attributes = attr::Axis{axis}});
}

/// The coordinates of a nest that has `rank` axes.
Nodes nest_axes(Graph& graph, size_t rank);

/// Which of its parallel loop's groups the current iteration is in.
inline Node* group_of(const Node* loop) {
  return loop->graph->intern(
      {.op = Op::Group, .dtype = DType::Int64, .args = {loop->indices()[0]}});
}

/// The number of iterations of the loop over `index`.
Node* trip_count(Node* index);

/// The number of iterations of a parallel loop, over all of its indices.
Node* iteration_count(const Node* loop);

/// Which of those iterations is running, counting from 0 in row-major order.
Node* iteration_number(const Node* loop);

/// Whether a tile or a nest has any element.
Node* is_nonempty(const Node* node);

/// The place of the coordinates `at` among the elements of `shape`, in row-major order.
Node* flatten(Graph& graph, NodeSpan at, NodeSpan shape);

/// An int64 expression as constant + sum(coefficient * atom). An atom is a node that is neither an
/// open sum nor a product with a constant.
struct Linear {
  struct Term {
    Node* atom;
    int64_t coefficient;
  };
  std::vector<Term> terms;
  int64_t constant = 0;

  explicit Linear(Node* node);
  void add(Node* node, int64_t factor);
  int64_t coefficient(const Node* atom) const;
};

/// How much `node` grows when `variable` grows by one, or null if that is not a fixed amount.
Node* slope(Node* node, Node* variable);

inline bool has_slope(Node* node, Node* variable, int64_t value) {
  const Node* rate = slope(node, variable);
  return rate && is_constant(rate, value);
}

/// `node` with `replace` applied to each operand, and simplified. A pinned node stays as it is.
Node* rebuild(Node* node, const std::function<Node*(Node*)>& replace);

/// Replaces nodes inside floating expressions.
class Substitution {
 public:
  /// `rule` gives the replacement for a node, which may be itself, or null to look at its operands.
  explicit Substitution(std::function<Node*(Node*)> rule = {}) : rule_(std::move(rule)) {}

  void bind(Node* from, Node* to);
  Node* operator()(Node* node);
  Nodes operator()(NodeSpan nodes);

 private:
  std::function<Node*(Node*)> rule_;
  std::unordered_map<Node*, Node*> done_;
  int outermost_ = INT_MAX;  ///< The lowest scope of a bound node.
};

}  // namespace tilewright::ir
