#include <algorithm>

#include "ir/limits.h"
#include "passes/bounds.h"
#include "passes/passes.h"
#include "support/stack.h"
#include "tilewright/argument.h"

namespace tilewright::passes {
namespace {

using namespace ir;

struct NestedAccess {
  const Node* access;
  Nodes inner_indices;  ///< Of the sequential loops around it, outermost first.
};

void collect(const Block& block, Nodes indices, const std::function<bool(int64_t)>& shared,
             std::vector<NestedAccess>& accesses) {
  for (const Node* node : block.nodes) {
    const bool is_access = node->op == Op::Load || node->op == Op::Store;
    if (is_access && node->memory()->op == Op::Tensor && shared(node->memory()->parameter())) {
      accesses.push_back({node, indices});
    }
    if (node->op == Op::For) indices.push_back(node->index());
    for (const Block& inner : node->blocks) collect(inner, indices, shared, accesses);
    if (node->op == Op::For) indices.pop_back();
  }
}

/// Whether, along `axis`, all touches stay in one window that moves with `index` by its own width.
bool separates(Node* index, size_t axis, const std::vector<NestedAccess>& accesses) {
  Node* begin = nullptr;
  Node* end = nullptr;
  for (const NestedAccess& each : accesses) {
    const std::optional<Reach> reach = reach_of(each.access->coordinates()[axis]);
    if (!reach) return false;
    Node* negated_low = greatest(mul(reach->low, -1), each.inner_indices);
    Node* high = greatest(reach->high, each.inner_indices);
    if (!negated_low || !high) return false;
    Node* low = mul(negated_low, -1);
    if (!begin) {
      const int64_t scale = Linear(low).coefficient(index);
      if (scale <= 0) return false;
      Linear shift(sub(low, mul(index, scale)));
      const auto is_fixed = [](const Linear::Term& term) { return term.atom->scope == 0; };
      if (!std::all_of(shift.terms.begin(), shift.terms.end(), is_fixed)) return false;
      begin = low;
      end = add(low, mul(tile_extent(index), scale));
    }
    if (sub(low, begin)->range.low < 0 || sub(high, end)->range.high >= 0) return false;
  }
  return true;
}

}  // namespace

bool iterations_own_their_parts(const Graph& graph, const std::function<bool(int64_t)>& shared) {
  if (stack_is_low(kStackForNesting))
    return on_new_stack([&] { return iterations_own_their_parts(graph, shared); });
  for (const Node* loop : graph.body.nodes) {
    if (loop->op != Op::Parallel) continue;
    std::vector<NestedAccess> accesses;
    collect(loop->blocks[0], {}, shared, accesses);
    const auto writes = [](const NestedAccess& each) { return each.access->op == Op::Store; };
    if (std::none_of(accesses.begin(), accesses.end(), writes)) continue;
    size_t rank = kMaxRank;
    for (const NestedAccess& each : accesses)
      rank = std::min(rank, each.access->coordinates().size());
    Nodes indices;
    for (const Node* level = loop; level; level = ragged_loop_in(level))
      indices.insert(indices.end(), level->indices().begin(), level->indices().end());
    for (Node* index : indices) {
      bool separated = false;
      for (size_t axis = 0; axis < rank; ++axis) separated |= separates(index, axis, accesses);
      if (!separated) return false;
    }
  }
  return true;
}

}  // namespace tilewright::passes
