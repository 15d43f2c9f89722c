// Where a function has a kink, the rules give what PyTorch's do.

#include "autodiff/rules.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// The derivative of a function of one float at `x`, where its value is `y`, times `g`.
Tile times_slope(Op op, const Tile& g, const Tile& x, const Tile& y) {
  switch (op) {
    case Op::Sqrt: return g / (2 * y);
    case Op::Exp: return g * y;
    case Op::Exp2: return g * y * std::numbers::ln2;
    case Op::Expm1: return g * exp(x);
    case Op::Log: return g / x;
    case Op::Log1p: return g / (1 + x);
    case Op::Tanh: return g * (1 - y * y);
    case Op::Sigmoid: return g * (y * (1 - y));
    case Op::Erf: return g * (2 * std::numbers::inv_sqrtpi * exp(-(x * x)));
    case Op::Sin: return g * cos(x);
    case Op::Cos: return -g * sin(x);
    case Op::Abs: return where(x > 0, g, where(x < 0, -g, 0));
    default: throw InternalError(cat("'", name_of(op), "' has no rule for its derivative"));
  }
}

bool is_repeated(const Node* operand, const Node* result) {
  return passes::long_extents(operand->shape).size() < passes::long_extents(result->shape).size();
}

Tile transposed(const Tile& matrices) {
  std::vector<int> axes(matrices.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes.back(), axes.end()[-2]);
  return matrices.permute(axes);
}

Tile flipped(const Tile& x, int axis) {
  Node* tile = node_of(x);
  Node load = whole_access(Op::Load, tile, tile->shape, {});
  load.args.end()[axis - x.rank()] =
      ramp(add(tile->shape[axis], -1), tile->shape[axis], -1, axis, x.rank());
  return strong(builder().pin(std::move(load)));
}

/// If a tile is a costly function of one load of 16-bit floats, that load and then each operation
/// up to the tile. Otherwise nothing.
Nodes function_of_one_half(Node* tile) {
  constexpr size_t kLongestChain = 64;
  Nodes chain = {tile};
  int loads = 0;
  int cost = 0;
  for (size_t i = 0; i < chain.size(); ++i) {
    const Node* node = chain[i];
    if (node->op == Op::Load && is_half(node->dtype) && ++loads == 1) continue;
    if (!is_elementwise(node->op) || node->floats || chain.size() > kLongestChain) return {};
    cost += info(node->op).cost;
    for (Node* operand : node->args) {
      if (operand->op != Op::Const && std::ranges::count(chain, operand) == 0)
        chain.push_back(operand);
    }
  }
  if (loads == 0 || cost < op_table::kPolynomial || tile->dtype == DType::Float64) return {};
  std::ranges::sort(chain, {}, &Node::id);
  return chain[0]->op == Op::Load && chain.back() == tile ? chain : Nodes{};
}

/// `term` with its elements moved about, and its mask with them.
Term rearranged(const Term& term, const std::function<Node*(Node*)>& move) {
  const bool moves_mask = term.mask && term.mask->rank() > 0;
  return {move(term.value),
          moves_mask ? move(stretched_to(term.mask, term.value->shape)) : term.mask, term.applied};
}

}  // namespace

Tile Rules::value(Node* node) { return strong(replay_(node)); }

void Rules::give(Node* operand, const Term& term) {
  if (forward_.is_active(operand)) adjoints_.add(operand, term);
}

void Rules::define_scalars(Node* value, Nodes& order) {
  const auto is_new = [&](Node* node) {
    return node->floats && is_elementwise(node->op) && forward_.is_active(node) &&
           !adjoints_.is_defined(node);
  };
  for (Node* node : in_order(value, is_new)) adjoints_.define(order.emplace_back(node));
}

void Rules::reverse(Node* node) {
  if (node->op == Op::Scan) return reverse_scan(node);
  const Term gradient = adjoints_.take(node);
  if (!gradient) return;
  if (const Nodes chain = function_of_one_half(node); !chain.empty())
    return reverse_through_slope(chain, gradient);
  if (is_elementwise(node->op)) return reverse_elementwise(node, gradient);
  switch (node->op) {
    case Op::Broadcast: return give(node->input(), gradient);
    case Op::Reshape:
      return give(node->input(), rearranged(gradient, [&](Node* x) {
                    return reshaped(x, replay_(node->input())->shape);
                  }));
    case Op::Permute: {
      const std::vector<int>& order = node->get<attr::Permutation>().order;
      std::vector<int> inverse(order.size());
      for (int axis = 0; axis < node->rank(); ++axis) inverse[order[axis]] = axis;
      return give(node->input(), rearranged(gradient, [&](Node* x) {
                    return node_of(strong(x).permute(inverse));
                  }));
    }
    case Op::Reduce: return reverse_reduction(node, gradient);
    case Op::CumSum: {
      const Tile totals = cumsum(flipped(strong(gradient.tile()), node->axis()), node->axis());
      return give(node->input(), {node_of(flipped(totals, node->axis()))});
    }
    case Op::Dot: return reverse_dot(node, gradient);
    case Op::Component: {
      std::vector<Term>& terms = components_[node->input()];
      terms.resize(node->input()->get<attr::Scan>().components);
      terms[node->number()] = terms[node->number()] + gradient;
      return;
    }
    default: throw InternalError(cat("'", name_of(node->op), "' has no rule for its derivative"));
  }
}

// The slope is computed first, so that it depends on the load alone, and can come from a table.
void Rules::reverse_through_slope(const Nodes& chain, const Term& gradient) {
  Term slope;
  adjoints_.discarding([&] {
    for (Node* node : chain) adjoints_.define(node);
    adjoints_.add(chain.back(), {builder().graph.constant(Scalar::of(1), DType::Float32)});
    for (auto node = chain.rbegin(); *node != chain[0]; ++node) {
      if (const Term term = adjoints_.take(*node)) reverse_elementwise(*node, term);
    }
    slope = adjoints_.take(chain[0]);
  });
  if (slope)
    give(chain[0], {node_of(strong(gradient.value) * strong(slope.tile())), gradient.mask});
}

void Rules::reverse_elementwise(Node* node, const Term& gradient) {
  const Nodes& args = node->args;
  const Tile g = strong(gradient.value);
  const Tile a = value(args[0]);
  const Tile b = value(args.back());
  const auto scaled = [&](const Tile& product) { return Term{node_of(product), gradient.mask}; };
  const auto negated = [&] { return Term{node_of(-g), gradient.mask, gradient.applied}; };
  switch (node->op) {
    // A scan's function counts as active throughout, even where it is flat.
    case Op::Floor:
    case Op::Round:
    case Op::FloorDiv:
    case Op::StopGradient: return;
    case Op::Bitcast: refuse(node, "the function of a scan makes a float from bits here");
    case Op::Cast: return give(args[0], gradient);
    case Op::Neg: return give(args[0], negated());
    case Op::Add:
    case Op::Sub:
      give(args[0], gradient);
      return give(args[1], node->op == Op::Add ? gradient : negated());
    case Op::Mul:
      if (args[0] == args[1]) return give(args[0], scaled(g * 2 * a));
      give(args[0], scaled(g * b));
      return give(args[1], scaled(g * a));
    case Op::Div: return reverse_quotient(node, gradient);
    case Op::Mod: give(args[0], gradient); return give(args[1], scaled(-g * floor_divide(a, b)));
    case Op::Pow:
      give(args[0], scaled(g * b * pow(a, b - 1)).only_where(node_of(b != 0)));
      return give(args[1],
                  scaled(g * value(node) * log(a)).only_where(node_of((a != 0) | (b < 0))));
    case Op::Min:
    case Op::Max: return reverse_extreme(node, gradient);
    case Op::Select:
      give(args[1], gradient.only_where(node_of(a)));
      return give(args[2], gradient.only_where(node_of(!a)));
    default: return give(args[0], scaled(times_slope(node->op, g, a, value(node))));
  }
}

// A divisor that a whole row shares is divided by once, and after the sum over the row.
void Rules::reverse_quotient(Node* node, const Term& gradient) {
  const Tile g = strong(gradient.value);
  const Tile a = value(node->args[0]);
  const Tile b = value(node->args[1]);
  if (!is_repeated(node_of(b), gradient.value)) {
    const Tile share = g / b;
    give(node->args[0], {node_of(share), gradient.mask});
    return give(node->args[1], {node_of(-share * value(node)), gradient.mask});
  }
  give(node->args[0], {node_of(g * (1 / b)), gradient.mask});
  const Term total = Term{node_of(g * a), gradient.mask}.fitted_to(node_of(b)->shape);
  give(node->args[1], {node_of(-(strong(total.value) / b) / b), total.mask});
}

void Rules::reverse_extreme(Node* node, const Term& gradient) {
  const Tile a = value(node->args[0]);
  const Tile b = value(node->args[1]);
  const Tile first_loses = node->op == Op::Max ? a < b : a > b;
  const Tile second_loses = node->op == Op::Max ? a > b : a < b;
  if (node->find<attr::Clamp>()) {
    give(node->args[0], gradient.only_where(node_of(second_loses)));
    return give(node->args[1], gradient.only_where(node_of(!second_loses)));
  }
  const Tile g = strong(gradient.value);
  const Term shared = {node_of(where(a == b, 0.5 * g, g)), gradient.mask};
  give(node->args[0], shared.only_where(node_of(!first_loses)));
  give(node->args[1], shared.only_where(node_of(!second_loses)));
}

void Rules::reverse_reduction(Node* node, const Term& gradient) {
  if (node->combiner() == Op::Add) return give(node->input(), gradient);
  const Tile x = value(node->input());
  const Tile wins = node->combiner() == Op::Max ? !(x < value(node)) : !(x > value(node));
  const Tile ties = sum(wins.to(x.dtype()), node->get<attr::Reduction>().axes, keepdims);
  Node* share = stretched_to(node_of(strong(gradient.value) / ties), node_of(x)->shape);
  give(node->input(), Term{share, gradient.mask}.only_where(node_of(wins)));
}

void Rules::reverse_dot(Node* node, const Term& gradient) {
  const Tile g = strong(gradient.tile());
  give(node->left(), {node_of(dot(g, transposed(value(node->right()))))});
  give(node->right(), {node_of(dot(transposed(value(node->left())), g))});
}

}  // namespace tilewright::autodiff
