#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// Where data decides, guess high: threads that were not needed cost little.
constexpr int64_t kUnknownSize = 1024;
constexpr int kScalarPenalty = 16;
constexpr int kCostOfSorting = 64;  // for each element
// Many statements may share one chain, and each would count all of it.
constexpr size_t kLongestScalarChain = 256;

// In floating point, which cannot overflow.
Node* times(Node* work, Node* count) {
  return mul(work, cast(typical(count, kUnknownSize), DType::Float64));
}

Node* work_of(Graph& graph, const Block& block);

Node* work_of(Node* node) {
  Graph& graph = *node->graph;
  const auto amount = [&](double value) {
    return graph.constant(Scalar::of(value), DType::Float64);
  };
  Node* work = amount(0);
  if (node->op == Op::Nest) {
    work = amount(cost_per_point(node) * (node->shape.empty() ? kScalarPenalty : 1));
    for (Node* extent : node->shape) work = times(work, extent);
  } else if (node->op == Op::MatMul) {
    const Nodes& shape = node->operand(Role::Output)->shape;
    work = times(times(times(amount(1), shape[0]), shape[1]), node->left()->shape[1]);
  } else if (node->op == Op::SortRows) {
    work = amount(kCostOfSorting);
    for (Node* extent : node->input()->shape) work = times(work, extent);
  } else if (!node->blocks.empty()) {
    work = work_of(graph, node->blocks[0]);
    if (node->op == Op::If) return add(work, work_of(graph, node->blocks[1]));
    if (node->op == Op::Loop) return mul(work, amount(kUnknownSize));
    for (Node* index : node->indices()) work = times(work, trip_count(index));
  }
  return work;
}

Node* work_of(Graph& graph, const Block& block) {
  Node* total = graph.constant({}, DType::Float64);
  for (Node* node : block.nodes) {
    if (!node->blocks.empty() || node->op == Op::MatMul || node->op == Op::SortRows)
      total = add(total, work_of(node));
  }
  return total;
}

}  // namespace

int cost_per_point(const Node* nest) {
  // What does not change along the innermost axis is hoisted out of its loop.
  const auto runs_at_each_point = [&](Node* node) {
    return nest->shape.empty() ? !node->uniform
                               : varies_with(node, nest_axis(*nest->graph, nest->rank() - 1));
  };
  std::unordered_set<const Node*> counted;
  int cost = 0;
  for (const Node* sink : nest->blocks[0].nodes) {
    if (sink->op == Op::Prefetch) continue;
    ++cost;
    walk_while(sink->op == Op::Check ? sink->condition() : sink->stored(), [&](Node* node) {
      if (!runs_at_each_point(node) || !counted.insert(node).second) return false;
      const bool is_address =
          node->dtype == DType::Int64 && (node->op == Op::Add || node->op == Op::Mul);
      if (!is_address) cost += info(node->op).cost;
      return !nest->shape.empty() || counted.size() < kLongestScalarChain;
    });
  }
  return cost;
}

void estimate_work(Graph& graph) {
  for (Node* node : graph.body.nodes) {
    if (node->op == Op::Parallel) node->set(Role::Work, work_of(node));
  }
}

}  // namespace tilewright::passes
