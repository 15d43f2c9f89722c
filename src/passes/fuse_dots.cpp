// `total + dot(a, b)` becomes one Dot with an accumulator. In a loop that carries `total`, a back
// end then sees that the sums can stay where they are from one step to the next.

#include <vector>

#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// Whether `sum` adds all of a tile to the product, without broadcasting either.
bool accumulates(const Node* sum, const Node* product) {
  return sum->op == Op::Add && product->op == Op::Dot && sum->args[1] == product &&
         product->operands(Role::Accumulator).empty() && sum->shape == product->shape &&
         sum->args[0]->shape == product->shape;
}

void fuse_in(Block& block, const std::vector<int>& users) {
  Nodes kept;
  for (Node* node : block.nodes) {
    for (Block& inner : node->blocks) fuse_in(inner, users);
    const Node* previous = kept.empty() ? nullptr : kept.back();
    if (previous && users[previous->id] == 1 && accumulates(node, previous)) {
      node->graph->redefine(
          node, {.op = Op::Dot, .args = {previous->left(), previous->right(), node->args[0]}});
      kept.pop_back();
    }
    kept.push_back(node);
  }
  block.nodes = std::move(kept);
}

}  // namespace

void fuse_dots(Graph& graph) {
  std::vector<int> users(graph.size());
  walk(graph.body, [&](const Node* node) {
    for (const Node* operand : node->args) ++users[operand->id];
  });
  fuse_in(graph.body, users);
}

}  // namespace tilewright::passes
