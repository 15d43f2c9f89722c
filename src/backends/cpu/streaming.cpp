#include "backends/cpu/streaming.h"

#include "passes/passes.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

constexpr int kBoundByMemory = 28;  // memory limits a nest that costs at most this for each point

}  // namespace

Streamable::Streamable(const ir::Graph& graph) {
  for (Node* statement : graph.body.nodes) {
    ir::walk({{statement}}, [&](const Node* node) {
      for (Node* operand : node->args) {
        if (node->op == Op::MatMul) exclude(operand->memory());
        ir::walk_uses(operand, Op::Read, [&](const Node* read) { exclude(read->memory()); });
      }
      if (node->op != Op::Nest) return;
      const bool pays =
          statement->op == Op::Parallel && passes::cost_per_point(node) <= kBoundByMemory;
      for (const Node* sink : node->blocks[0].nodes) {
        if (sink->op == Op::Write && (!pays || sink->update() != ir::Update::Assign))
          exclude(sink->memory());
      }
    });
  }
}

void Streamable::exclude(const Node* memory) {
  if (memory->op == Op::Tensor) excluded_.insert(memory->parameter());
}

}  // namespace tilewright::cpu
