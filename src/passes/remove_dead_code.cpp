#include <algorithm>

#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// The memory that a statement exists to change, if it is of that kind.
Node* target_of(const Node* node) {
  if (node->op == Op::MatMul) return node->args[3];
  const bool writes = node->op == Op::Store || node->op == Op::Write || node->op == Op::Fold;
  return writes ? node->memory() : nullptr;
}

class Liveness {
 public:
  explicit Liveness(const Block& body) {
    // A buffer that turns out to be read revives stores that were already passed.
    for (size_t before = SIZE_MAX; before != live_.size();) {
      before = live_.size();
      walk(body, [&](Node* node) {
        if (has_effect(node)) keep(node);
      });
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
  bool has_effect(const Node* node) const {
    if (const Node* target = target_of(node))
      return target->op == Op::Tensor || live_.contains(target);
    return (node->op >= Op::Parallel && node->op <= Op::Print) ||
           (node->op >= Op::Push && node->op <= Op::Nest);
  }

  void keep(const Node* node) {
    if (!live_.insert(node).second) return;
    for (const Node* arg : node->args) keep(arg);
    for (const Node* extent : node->shape) keep(extent);
  }

  std::unordered_set<const Node*> live_;
};

}  // namespace

void remove_dead_code(Graph& graph) { Liveness(graph.body).sweep(graph.body); }

}  // namespace tilewright::passes
