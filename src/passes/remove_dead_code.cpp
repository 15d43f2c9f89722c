#include <algorithm>
#include <unordered_map>

#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// The memory that a statement exists to change, if it is of that kind.
Node* target_of(const Node* node) {
  if (node->op == Op::MatMul) return node->operand(Role::Output)->memory();
  const bool writes = node->op == Op::Store || node->op == Op::Write || node->op == Op::Fold;
  return writes ? node->memory() : nullptr;
}

class Liveness {
 public:
  explicit Liveness(const Block& body) {
    Nodes pending;
    // A store to a buffer is live once the buffer is.
    std::unordered_map<const Node*, Nodes> stores;
    walk(body, [&](Node* node) {
      const Node* target = target_of(node);
      if (target ? target->op == Op::Tensor : has_effect(node->op)) {
        pending.push_back(node);
      } else if (target) {
        stores[target].push_back(node);
      }
    });
    while (!pending.empty()) {
      const Node* node = pending.back();
      pending.pop_back();
      if (!live_.insert(node).second) continue;
      pending.insert(pending.end(), node->args.begin(), node->args.end());
      pending.insert(pending.end(), node->shape.begin(), node->shape.end());
      if (const auto writes = stores.find(node); writes != stores.end())
        pending.insert(pending.end(), writes->second.begin(), writes->second.end());
    }
  }

  void sweep(Block& block) const {
    for (Node* node : block.nodes) {
      for (Block& inner : node->blocks) sweep(inner);
    }
    std::erase_if(block.nodes, [&](const Node* node) {
      const auto is_empty = [](const Block& inner) { return inner.nodes.empty(); };
      const bool does_nothing =
          (node->op == Op::Nest || node->op == Op::If || node->op == Op::For) &&
          std::all_of(node->blocks.begin(), node->blocks.end(), is_empty);
      return does_nothing || !live_.contains(node);
    });
  }

 private:
  std::unordered_set<const Node*> live_;
};

}  // namespace

void remove_dead_code(Graph& graph) { Liveness(graph.body).sweep(graph.body); }

}  // namespace tilewright::passes
