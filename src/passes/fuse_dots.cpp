// `total + dot(a, b)` becomes one Dot with an accumulator. In a loop that carries `total`, a back
// end then sees that the sums can stay where they are from one step to the next.

#include "passes/passes.h"

namespace tilewright::passes {

using namespace ir;

void fuse_dots(Graph& graph) {
  const std::vector<int> users = count_users(graph);
  rewrite(graph.body, [&](Node* sum, Block& block) {
    // A product from outside a loop must not be computed again in each iteration.
    const auto fuses = [&](const Node* dot, const Node* total) {
      return dot->op == Op::Dot && users[dot->id] == 1 && dot->scope == sum->scope &&
             dot->operands(Role::Accumulator).empty() && dot->shape == sum->shape &&
             total->shape == sum->shape;
    };
    for (const int side : {1, 0}) {
      if (sum->op != Op::Add || !fuses(sum->args[side], sum->args[1 - side])) continue;
      Node* dot = sum->args[side];
      graph.redefine(sum,
                     {.op = Op::Dot, .args = {dot->left(), dot->right(), sum->args[1 - side]}});
      std::erase(block.nodes, dot);
    }
  });
}

}  // namespace tilewright::passes
