#include "autodiff/cancellation.h"

#include <algorithm>
#include <unordered_map>

#include "passes/bounds.h"
#include "support/stack.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// How a value changes when some tile d is added to the extreme: not at all, by adding
/// `degree * d`, or by a factor of `exp(degree * d)`.
struct Response {
  enum Kind : uint8_t { kNone, kShift, kScale, kUnknown } kind = kNone;
  int64_t degree = 0;
  std::vector<int> axes = {};  ///< Where the axes of d that are longer than 1 lie in the value.

  bool operator==(const Response&) const = default;
};

const Response kUnknownResponse = {Response::kUnknown};

/// The response of a sum of shifted values, or of a product of scaled ones.
Response combined(Response::Kind kind, const Response& a, const Response& b, int sign) {
  constexpr int64_t kHighestDegree = 1 << 20;
  const auto suits = [&](const Response& x) { return x.kind == kind || x.kind == Response::kNone; };
  const int64_t degree = a.degree + sign * b.degree;
  if (!suits(a) || !suits(b) || (a.kind == b.kind && a.axes != b.axes) ||
      std::abs(degree) > kHighestDegree)
    return kUnknownResponse;
  return degree == 0 ? Response{} : Response{kind, degree, a.kind == kind ? a.axes : b.axes};
}

std::vector<int> long_axes(const Node* tile) {
  std::vector<int> axes;
  for (int axis = 0; axis < tile->rank(); ++axis) {
    if (!is_constant(tile->shape[axis], 1)) axes.push_back(axis);
  }
  return axes;
}

class Responses {
 public:
  explicit Responses(const Node* extreme) {
    known_[extreme] = {Response::kShift, 1, long_axes(extreme)};
  }

  Response of(const Node* node) {
    if (const auto known = known_.find(node); known != known_.end()) return known->second;
    if (stack_is_low()) return on_new_stack([&] { return of(node); });
    std::vector<Response> operands;
    for (const Node* operand : node->args) operands.push_back(of(operand));
    for (const Node* extent : node->shape) operands.push_back(of(extent));
    const auto responds = [](const Response& x) { return x.kind != Response::kNone; };
    const auto sizes = operands.begin() + std::ssize(node->args);
    return known_[node] = std::any_of(sizes, operands.end(), responds) ? kUnknownResponse
                          : std::ranges::any_of(operands, responds)    ? derive(node, operands)
                                                                       : Response{};
  }

 private:
  static Response derive(const Node* node, const std::vector<Response>& operands) {
    Response first = operands[0];
    const auto turned = [&](Response::Kind from, Response::Kind to) {
      return first.kind == from ? Response{to, first.degree, first.axes} : kUnknownResponse;
    };
    const auto is_summed = [&](int axis) {
      return std::ranges::count(node->get<attr::Reduction>().axes, axis) > 0;
    };
    switch (node->op) {
      case Op::Add:
      case Op::Sub:
        if (first.kind == Response::kScale && first == operands[1]) return first;
        return combined(Response::kShift, first, operands[1], node->op == Op::Add ? 1 : -1);
      case Op::Mul:
      case Op::Div:
        return combined(Response::kScale, first, operands[1], node->op == Op::Mul ? 1 : -1);
      case Op::Neg:
        return first.kind == Response::kScale ? first : combined(Response::kShift, {}, first, -1);
      case Op::Exp: return turned(Response::kShift, Response::kScale);
      case Op::Log: return turned(Response::kScale, Response::kShift);
      case Op::Cast: return is_float(node->dtype) ? first : kUnknownResponse;
      case Op::Broadcast: return first;
      case Op::Reduce:
        if (node->combiner() != Op::Add || std::ranges::any_of(first.axes, is_summed))
          return kUnknownResponse;
        return turned(Response::kScale, Response::kScale);
      case Op::Dot:
        if (operands[1] != Response{} || std::ranges::count(first.axes, node->rank() - 1) > 0)
          return kUnknownResponse;
        return turned(Response::kScale, Response::kScale);
      case Op::Reshape: {
        if (passes::long_extents(node->shape) != passes::long_extents(node->input()->shape))
          return kUnknownResponse;
        const std::vector<int> from = long_axes(node->input());
        for (int& axis : first.axes)
          axis = long_axes(node)[std::ranges::find(from, axis) - from.begin()];
        return first;
      }
      default: return kUnknownResponse;
    }
  }

  std::unordered_map<const Node*, Response> known_;
};

bool cancels(const Node* extreme, const Block& block) {
  Responses responses(extreme);
  return !contains(block, [&](const Node* node) {
    return has_effect(node->op) && responses.of(node).kind != Response::kNone;
  });
}

void visit(Block& block, int& questions) {
  for (size_t i = 0; i < block.nodes.size(); ++i) {
    Node* node = block.nodes[i];
    for (Block& inner : node->blocks) visit(inner, questions);
    if (node->op != Op::Reduce || node->combiner() == Op::Add || !is_float(node->dtype)) continue;
    if (--questions < 0 || !cancels(node, block)) continue;
    Node* copy = node->graph->add(*node, block.scope);
    node->graph->redefine(node, {.op = Op::StopGradient, .args = {copy}});
    block.nodes.insert(block.nodes.begin() + static_cast<std::ptrdiff_t>(i++), copy);
  }
}

}  // namespace

void stop_gradients_that_cancel(Graph& graph) {
  int questions = 64;  // each walks a block, so more would not stay linear
  visit(graph.body, questions);
}

}  // namespace tilewright::autodiff
