#include <utility>

#include "passes/passes.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

bool rearranges(const Node* tile) { return kind_of(tile->op) == OpKind::Rearrangement; }

DType type_before_widening(const Node* tile) {
  while (rearranges(tile)) tile = tile->args[0];
  return tile->op == Op::Cast ? tile->args[0]->dtype : tile->dtype;
}

Node* narrowed(const Node* tile, Block& block) {
  if (stack_is_low()) return on_new_stack([&] { return narrowed(tile, block); });
  if (!rearranges(tile)) return tile->args[0];
  Node copy = *tile;
  copy.args[0] = narrowed(tile->args[0], block);
  copy.dtype = copy.args[0]->dtype;
  return block.nodes.emplace_back(tile->graph->add(std::move(copy), block.scope));
}

void narrow_in(Block& block) {
  for (Node* node : std::exchange(block.nodes, {})) {
    for (Block& inner : node->blocks) narrow_in(inner);
    if (node->op == Op::Dot && node->dtype == DType::Float32) {
      const DType type = type_before_widening(node->args[0]);
      if (type != arithmetic_type(type) && type == type_before_widening(node->args[1])) {
        for (Node*& operand : node->args) operand = narrowed(operand, block);
      }
    }
    block.nodes.push_back(node);
  }
}

}  // namespace

void narrow_dots(Graph& graph) { narrow_in(graph.body); }

}  // namespace tilewright::passes
