#include "backends/cpu/tables.h"

#include <unordered_set>

#include "ir/arith.h"
#include "passes/cost.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

constexpr int kCostOfALookup = 2;  // for each lane

/// The one Read that `result` is a function of, if computing that costs more than `limit`.
Node* sole_input(Node* result, int limit) {
  Node* input = nullptr;
  int cost = 0;
  std::unordered_set<const Node*> seen;
  for (ir::Nodes pending = {result}; !pending.empty();) {
    Node* node = pending.back();
    pending.pop_back();
    if (node->op == Op::Const || !seen.insert(node).second) continue;
    if (node->op == Op::Read && !input) {
      input = node;
    } else if (node->floats && is_elementwise(node->op)) {
      cost += passes::cost_of(node);
      pending.insert(pending.end(), node->args.begin(), node->args.end());
    } else {
      return nullptr;
    }
  }
  return cost > limit ? input : nullptr;
}

}  // namespace

bool is_half_row(const Node* access, Node* axis) {
  const DType dtype = access->memory()->dtype;
  const Node* step = ir::slope(access->offset(), axis);
  return arithmetic_type(dtype) != dtype && ir::is_constant(access->mask(), true) && step &&
         ir::is_constant(step, 1);
}

Tabulated tabulate(const Node* nest, int lanes) {
  ir::Graph& graph = *nest->graph;
  Node* axis = ir::nest_axis(graph, nest->rank() - 1);
  Tabulated found;
  // A substitution meets the largest expressions first.
  ir::Substitution look_up([&](Node* result) -> Node* {
    if (arithmetic_type(result->dtype) != DType::Float32) return nullptr;
    Node* input = sole_input(result, kCostOfALookup * lanes);
    if (!input || !is_half_row(input, axis)) return nullptr;
    Node* memory = graph.add({.op = Op::Buffer, .dtype = result->dtype}, 0);
    found.tables.push_back({memory, input, result});
    return graph.intern(
        {.op = Op::Read, .dtype = result->dtype, .args = {memory, graph.boolean(true), input}});
  });
  for (const Node* sink : nest->blocks[0].nodes) {
    Node copy = *sink;
    if (sink->op == Op::Write) copy.args.back() = look_up(sink->stored());
    found.sinks.push_back(graph.add(std::move(copy), sink->scope));
  }
  return found;
}

}  // namespace tilewright::cpu
