#include "autodiff/schedule.h"

#include <algorithm>

namespace tilewright::autodiff {
namespace {

using namespace ir;
using passes::Site;

bool is_zero(const Node* halo) { return halo && is_constant(halo, 0); }

/// Whether each of `loads` is an operand of a product, in a loop whose reverse can be split.
bool feed_products(const Forward& forward, const Node* loop, std::span<const Site> loads) {
  std::unordered_set<const Node*> operands;
  bool is_recurrence = forward.is_recurrence(loop);
  walk(loop->blocks[0], [&](const Node* node) {
    is_recurrence |= is_loop(node->op) && forward.is_recurrence(node);
    if (node->op != Op::Dot) return;
    for (const Node* operand : node->args) {
      while (operand->op == Op::Cast || kind_of(operand->op) == OpKind::Rearrangement)
        operand = operand->args[0];
      operands.insert(operand);
    }
  });
  return !is_recurrence && std::ranges::all_of(loads, [&](const Site& load) {
    return operands.contains(load.access);
  });
}

/// Whether the gradients of the sums that `inner` computes can be had without their values.
bool sums_are_used_linearly(const Forward& forward, const Node* loop, const Node* inner) {
  std::unordered_set<const Node*> sums;
  for (Node* memory : forward.outer_memory(inner)) {
    if (forward.stores_to(memory, inner)) sums.insert(memory);
  }
  const Nodes& body = loop->blocks[0].nodes;
  const auto is_sum = [&](const Node* operand) { return sums.contains(operand); };
  return !contains({{std::ranges::find(body, inner) + 1, body.end()}}, [&](const Node* node) {
    const auto uses = std::ranges::count_if(node->args, is_sum);
    if (uses == 0 || node->op == Op::Store) return false;
    sums.insert(node);
    const bool scales =
        (node->op == Op::Mul && uses == 1) || (node->op == Op::Div && !is_sum(node->args[1]));
    return !scales && kind_of(node->op) != OpKind::Rearrangement && node->op != Op::Load &&
           node->op != Op::Add && node->op != Op::Sub && node->op != Op::Cast;
  });
}

/// The loop directly in the body of `loop` whose iterations each own a part of what `loads` read.
Node* loop_to_hoist(const Forward& forward, const Node* loop, std::span<const Site> loads) {
  Node* inner = loads[0].path.size() > 1 ? loads[0].path[1].owner : nullptr;
  if (!inner || inner->op != Op::For || has_break(inner)) return nullptr;
  const auto is_inside = [&](const Site& load) {
    return load.path.size() > 1 && load.path[1].owner == inner;
  };
  const bool suits = std::ranges::all_of(loads, is_inside) &&
                     std::ranges::all_of(inner->index()->args, &Node::uniform) &&
                     is_zero(passes::halo_of(loads, inner, inner->index())) &&
                     sums_are_used_linearly(forward, loop, inner);
  return suits ? inner : nullptr;
}

}  // namespace

std::vector<Schedule> schedule_reverse(const Forward& forward, Node* loop, bool repeatable) {
  const NodeSpan indices = loop->indices();
  std::vector<Schedule> nests(1);
  Nodes widest(indices.size(), forward.graph().integer(0));
  bool needs_atomics = false;
  for (Node* tensor : forward.outer_memory(loop)) {
    std::vector<Site> loads = forward.active_loads(tensor, loop);
    if (tensor->op != Op::Tensor || loads.empty()) continue;
    // If the loop stores to it too, the gradient is also read there, so additions cannot wait.
    const bool is_stored = forward.stores_to(tensor, loop);
    const std::span touched =
        is_stored ? forward.sites().of(tensor, loop) : std::span<const Site>(loads);
    Nodes halos;
    for (Node* index : indices) halos.push_back(passes::halo_of(touched, loop, index));
    if (std::ranges::count(halos, nullptr) == 0) {
      for (size_t i = 0; i < halos.size(); ++i) widest[i] = max(widest[i], halos[i]);
      nests[0].updates[tensor] = Update::Add;
      continue;
    }
    if (feed_products(forward, loop, loads)) {
      Schedule own = {.updates = {{tensor, Update::Add}},
                      .hoisted = loop_to_hoist(forward, loop, loads)};
      for (size_t i = 0; i < halos.size(); ++i)
        (is_zero(halos[i]) ? own.parallel : own.serial).push_back(indices[i]);
      if (own.hoisted || !own.parallel.empty()) {
        nests.push_back(own);
        continue;
      }
    }
    const bool is_atomic = is_stored || std::ranges::any_of(loads, [](const Site& load) {
                             return load.access->memory()->scope != 0;
                           });
    needs_atomics |= is_atomic;
    nests[0].updates[tensor] = is_atomic ? Update::AtomicAdd : Update::Accumulate;
  }

  Schedule& first = nests[0];
  if (needs_atomics && repeatable) {
    first.serial.assign(indices.begin(), indices.end());
    for (auto& [tensor, update] : first.updates) update = Update::Add;
    return nests;
  }
  for (size_t i = 0; i < indices.size(); ++i) {
    if (is_zero(widest[i])) {
      first.parallel.push_back(indices[i]);
    } else if (first.coloured) {
      first.serial.push_back(indices[i]);
    } else {
      first.coloured = indices[i];
      first.halo = widest[i];
    }
  }
  return nests;
}

}  // namespace tilewright::autodiff
