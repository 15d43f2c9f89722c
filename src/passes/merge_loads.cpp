// A kernel that writes `x[rows, :]` twice means one tile, which a GPU can then keep in registers.

#include <map>

#include "ir/arith.h"
#include "passes/passes.h"

namespace tilewright::passes {

using namespace ir;

void merge_loads(Graph& graph, const Layout& layout) {
  const WrittenTensors written(graph.body, layout);
  std::map<std::pair<int, Nodes>, Node*> first_loads;  // by scope and operands
  std::map<const Node*, Node*> replaced;
  walk(graph.body, [&](Node* node) {
    for (Node*& operand : node->args) {
      if (const auto first = replaced.find(operand); first != replaced.end())
        operand = first->second;
    }
    if (node->op != Op::Load || node->rank() == 0 || node->is_copy() ||
        !written.leave_constant(node->memory()))
      return;
    Node* first = first_loads.try_emplace({node->scope, node->args}, node).first->second;
    if (first != node && first->shape == node->shape) replaced[node] = first;
  });
}

}  // namespace tilewright::passes
