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

}  // namespace

void fuse_dots(Graph& graph) {
  std::vector<int> users(graph.size());
  walk(graph.body, [&](const Node* node) {
    for (const Node* operand : node->args) ++users[operand->id];
  });
  rewrite(graph.body, [&](Node* sum, Block& block) {
    const Node* dot = block.nodes.empty() ? nullptr : block.nodes.back();
    if (!dot || users[dot->id] != 1 || !accumulates(sum, dot)) return;
    graph.redefine(sum, {.op = Op::Dot, .args = {dot->left(), dot->right(), sum->args[0]}});
    block.nodes.pop_back();
  });
}

}  // namespace tilewright::passes
