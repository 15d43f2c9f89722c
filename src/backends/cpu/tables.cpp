#include "backends/cpu/tables.h"

#include <optional>

#include "ir/arith.h"
#include "ir/memo.h"
#include "passes/passes.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

constexpr int kCostOfALookup = 2;  // for each lane

/// The one Read that `node` is a function of, or null for none. Nothing, if it has other inputs.
std::optional<Node*> sole_input(Node* node) {
  if (node->op == Op::Const) return nullptr;
  if (node->op == Op::Read) return node;
  if (!node->floats || !is_elementwise(node->op)) return std::nullopt;
  return ir::memoised(node, 0, [&]() -> std::optional<Node*> {
    Node* input = nullptr;
    for (Node* arg : node->args) {
      const std::optional<Node*> own = sole_input(arg);
      if (!own || (*own && input && *own != input)) return std::nullopt;
      if (*own) input = *own;
    }
    return input;
  });
}

/// The cost of computing `result` from what it reads.
int cost_from_reads(Node* result) {
  int cost = 0;
  ir::walk_while(result, [&](const Node* node) {
    if (node->op == Op::Read) return false;
    cost += info(node->op).cost;
    return true;
  });
  return cost;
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
    if (!result->uses(Op::Read)) return result;
    if (arithmetic_type(result->dtype) != DType::Float32) return nullptr;
    Node* input = sole_input(result).value_or(nullptr);
    if (!input || !is_half_row(input, axis) || cost_from_reads(result) <= kCostOfALookup * lanes)
      return nullptr;
    Node* memory = graph.add({.op = Op::Buffer, .dtype = result->dtype}, 0);
    found.tables.push_back({memory, input, result});
    return graph.intern(
        {.op = Op::Read, .dtype = result->dtype, .args = {memory, graph.boolean(true), input}});
  });
  for (const Node* sink : nest->blocks[0].nodes) {
    Node copy = *sink;
    if (sink->op == Op::Write) copy.set(ir::Role::Stored, look_up(sink->stored()));
    found.sinks.push_back(graph.add(std::move(copy), sink->scope));
  }
  return found;
}

}  // namespace tilewright::cpu
