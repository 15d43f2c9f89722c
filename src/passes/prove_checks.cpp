// `guard_accesses` leaves a check in the kernel if a call that fails it might never reach it, as in
// a loop that may be empty. A variant serves only calls like one, so it can drop the checks and the
// masks that those pass in every iteration.

#include <algorithm>

#include "passes/assumptions.h"
#include "passes/bounds.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

class CheckProver {
 public:
  explicit CheckProver(Assumptions& assumptions) : assumptions_(assumptions) {}

  void visit(Block& block) {
    for (Node* node : block.nodes) {
      if (node->op == Op::Check) node->set(Role::Condition, unproven(node->condition()));
      if (node->op == Op::Load || node->op == Op::Store)
        node->set(Role::Mask, unproven(node->mask()));
      for (Block& inner : node->blocks) visit(inner);
    }
    std::erase_if(block.nodes, [](const Node* node) {
      return node->op == Op::Check && is_constant(node->condition(), true);
    });
  }

 private:
  /// An equal condition, without the parts that always hold.
  Node* unproven(Node* condition) {
    if (stack_is_low()) return on_new_stack([&] { return unproven(condition); });
    Node*& known = known_[condition];
    if (known) return known;
    if (condition->op != Op::And)
      return known = always_holds(condition) ? condition->graph->boolean(true) : condition;
    Node* a = unproven(condition->args[0]);
    Node* b = unproven(condition->args[1]);
    return known = is_constant(a, true) ? b : is_constant(b, true) ? a : condition;
  }

  bool always_holds(Node* condition) {
    if (condition->uniform) return assumptions_.holds(condition);
    if ((condition->op != Op::Lt && condition->op != Op::Le) ||
        condition->args[0]->dtype != DType::Int64)
      return false;
    const std::optional<Reach> lower = reach_of(condition->args[0]);
    const std::optional<Reach> upper = reach_of(condition->args[1]);
    if (!lower || !upper || lower->high->range.unbounded() || upper->low->range.unbounded())
      return false;
    Node* excess = greatest(sub(lower->high, upper->low));
    return excess &&
           assumptions_.holds(compute(condition->op, {excess, condition->graph->integer(0)}));
  }

  /// As `upper_bound`, but it knows that a tile ends within its loop.
  Node* greatest(Node* value) {
    while (!value->range.unbounded()) {
      std::vector<Linear::Term> terms = Linear(value).terms;
      std::erase_if(terms, [](const Linear::Term& term) { return term.atom->op != Op::Index; });
      if (terms.empty()) return upper_bound(value);
      const auto [index, factor] =
          std::ranges::max(terms, {}, [](const Linear::Term& term) { return term.atom->id; });
      Node* length = sub(index->stop(), index->start());
      if (length->op == Op::Max && is_constant(length->args[1], 0))
        length = length->args[0];  // the loop runs
      Node* last = add(index->start(), sub(length, assumptions_.tile_extent(index)));
      value = add(value, mul(sub(factor > 0 ? last : index->start(), index), factor));
    }
    return nullptr;
  }

  Assumptions& assumptions_;
  std::map<const Node*, Node*> known_;
};

}  // namespace

void prove_checks(Graph& graph, Assumptions& assumptions) {
  CheckProver(assumptions).visit(graph.body);
}

}  // namespace tilewright::passes
