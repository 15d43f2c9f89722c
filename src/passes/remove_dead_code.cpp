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

/// The operands that `node` needs whenever it runs. The values that it only passes on are not.
NodeSpan needed_operands(const Node* node) {
  if (is_terminator(node->op)) return {};
  return NodeSpan(node->args).first(node->args.size() - node->initial_values().size());
}

class Liveness {
 public:
  explicit Liveness(const Block& body) {
    Nodes pending;
    walk(body, [&](Node* node) {
      const Node* target = target_of(node);
      if (target ? target->op == Op::Tensor : has_effect(node->op)) {
        pending.push_back(node);
      } else if (target) {
        sources_[target].push_back(node);
      }
      if (!node->results.empty()) note_passed_values(node);
    });
    while (!pending.empty()) {
      const Node* node = pending.back();
      pending.pop_back();
      if (!live_.insert(node).second) continue;
      const NodeSpan operands = needed_operands(node);
      pending.insert(pending.end(), operands.begin(), operands.end());
      pending.insert(pending.end(), node->shape.begin(), node->shape.end());
      if (const auto sources = sources_.find(node); sources != sources_.end())
        pending.insert(pending.end(), sources->second.begin(), sources->second.end());
    }
  }

  void sweep(Block& block) const {
    for (Node* node : block.nodes) {
      if (!node->results.empty()) drop_dead_results(node);
      for (Block& inner : node->blocks) sweep(inner);
    }
    std::erase_if(block.nodes, [&](const Node* node) {
      const auto is_empty = [](const Block& inner) { return inner.nodes.empty(); };
      const bool does_nothing =
          (node->op == Op::Yield && node->args.empty()) ||
          ((node->op == Op::Nest || node->op == Op::If || node->op == Op::For) &&
           std::all_of(node->blocks.begin(), node->blocks.end(), is_empty));
      return does_nothing || !live_.contains(node);
    });
  }

 private:
  void note_passed_values(const Node* owner) {
    const Nodes terminators = terminators_of(owner);
    for (size_t i = 0; i < owner->results.size(); ++i) {
      Node* result = owner->results[i];
      for (const Node* terminator : terminators)
        sources_[result].push_back(terminator->values()[i]);
      if (!is_loop(owner->op)) continue;
      Node* carried = owner->blocks[0].parameters[i];
      sources_[result].insert(sources_[result].end(), {owner->initial_values()[i], carried});
      sources_[carried].push_back(result);
    }
  }

  void drop_dead_results(Node* owner) const {
    const Nodes results = owner->results;
    // Each of these lists ends with one entry for each result.
    const auto drop = [&](Nodes& list) {
      const size_t first = list.size() - results.size();
      size_t kept = first;
      for (size_t i = 0; i < results.size(); ++i) {
        if (live_.contains(results[i])) list[kept++] = list[first + i];
      }
      list.resize(kept);
    };
    for (Node* terminator : terminators_of(owner)) drop(terminator->args);
    drop(owner->results);
    if (!is_loop(owner->op)) return;
    drop(owner->args);
    drop(owner->blocks[0].parameters);
  }

  std::unordered_set<const Node*> live_;
  /// What becomes live with a node: the stores to a buffer, and the values passed to a result.
  std::unordered_map<const Node*, Nodes> sources_;
};

}  // namespace

void remove_dead_code(Graph& graph) { Liveness(graph.body).sweep(graph.body); }

}  // namespace tilewright::passes
