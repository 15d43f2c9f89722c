#include "autodiff/forward.h"

#include <algorithm>

#include "autodiff/cancellation.h"
#include "autodiff/normalise.h"
#include "ir/printer.h"
#include "passes/merging.h"
#include "support/text.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;
using passes::Site;
using passes::storage_of;
using Edges = std::unordered_map<const Node*, Nodes>;

bool accesses_memory(const Node* node) {
  return (node->op == Op::Load || node->op == Op::Store) && node->memory()->is_memory();
}

/// The operands that a value varies smoothly with. The bits of a float count too, so that a detour
/// through integers is noticed.
Nodes differentiable_operands(const Node* node) {
  if (node->op == Op::Scan) return node->args;
  if (node->dtype == DType::Bool || (node->op == Op::Component && !is_float(node->dtype)))
    return {};
  switch (node->op) {
    case Op::Floor:
    case Op::Round:
    case Op::StopGradient:
    case Op::ArgSort: return {};
    case Op::FloorDiv: return is_float(node->dtype) ? Nodes{} : node->args;
    case Op::Cast:
      return is_float(node->args[0]->dtype) && !is_float(node->dtype) ? Nodes{} : node->args;
    case Op::Load: return {storage_of(node->memory())};
    default: break;
  }
  const OpKind kind = kind_of(node->op);
  const bool computes =
      is_elementwise(node->op) || kind == OpKind::Rearrangement || kind == OpKind::Reduction;
  return computes ? node->args : Nodes{};
}

/// Visits each pinned node, and each floating one that they use, once.
void walk_values(const Graph& graph, const std::function<void(Node*)>& visit) {
  std::unordered_set<const Node*> seen;
  walk(graph.body, [&](Node* statement) {
    visit(statement);
    for (Node* operand : statement->args) {
      walk_while(operand, [&](Node* node) {
        const bool is_new = node->floats && seen.insert(node).second;
        if (is_new) visit(node);
        return is_new;
      });
    }
  });
}

std::unordered_set<const Node*> reachable(Nodes pending, const Edges& edges) {
  std::unordered_set<const Node*> reached;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    const auto next = edges.find(node);
    if (reached.insert(node).second && next != edges.end())
      pending.insert(pending.end(), next->second.begin(), next->second.end());
  }
  return reached;
}

/// Whether `user` is `term` plus something that does not use it.
bool only_adds_to(const Node* user, const Node* term) {
  if (user->op == Op::Cast) return is_float(user->dtype);
  return user->op == Op::Add || (user->op == Op::Sub && user->args[0] == term);
}

}  // namespace

void refuse(const Node* node, const std::string& reason) {
  throw KernelError(node->where, cat(node->graph->name, " cannot be differentiated: ", reason));
}

bool has_break(const Node* loop) {
  return std::ranges::count(terminators_of(loop), Op::Break, &Node::op) > 0;
}

Forward::Forward(const Graph& kernel, const passes::TileScales& scales, const Request& request)
    : graph_(kernel.clone()) {
  walk(graph_->body, [](const Node* node) {
    if (kind_of(node->op) != OpKind::Staging) return;
    refuse(node, "it uses scratch or queues; use tiles, or give it a backward of your own");
  });
  passes::remove_dead_code(*graph_);
  passes::choose_tile_sizes(*graph_, scales);
  normalise(*graph_);
  stop_gradients_that_cancel(*graph_);
  sites_.emplace(graph_->body);
  find_free_sizes();
  find_sums();
  find_active(request);
  refuse_unreversible();
}

// A result may depend on where tiles begin, and its gradient must then use the same tiles.
void Forward::find_free_sizes() {
  const auto needs_tape = [&](const Node* node) {
    return node->op == Op::Load && node->memory()->op == Op::Tensor && sites_->is_overwritten(node);
  };
  if (contains(graph_->body, needs_tape)) return;
  for (const Node* loop : graph_->body.nodes) {
    if (loop->op != Op::Parallel) continue;
    for (Node* index : loop->indices()) {
      if (index->step()->op == Op::TileSize && passes::is_pointwise(loop, index))
        free_sizes_.insert(index);
    }
  }
}

void Forward::find_sums() {
  Edges users;
  walk_values(*graph_, [&](Node* node) {
    for (const Node* operand : node->args) users[operand].push_back(node);
  });
  walk(graph_->body, [&](Node* load) {
    if (load->op != Op::Load || !accesses_memory(load) || !is_float(load->dtype)) return;
    const Node* total = load;
    while (users[total].size() == 1 && only_adds_to(users[total][0], total))
      total = users[total][0];
    if (users[total].size() != 1) return;
    const Node* store = users[total][0];
    if (store->op != Op::Store || store->memory() != load->memory() || store->stored() != total ||
        sums_.contains(store) || store->update() != Update::Assign ||
        store->mask() != load->mask() || store->rank() != load->rank() ||
        !passes::same_elements(load, store))
      return;
    const auto is_not_broadcast = [](const Node* from, const Node* to) {
      return !is_constant(from, 1) || is_constant(to, 1);
    };
    const Site& first = sites_->at(load);
    const Site& last = sites_->at(store);
    const auto is_store = [](const Site& site) { return site.access->op == Op::Store; };
    if (first.path == last.path && std::none_of(&first, &last, is_store) &&
        std::ranges::equal(load->shape, store->shape, is_not_broadcast))
      sums_.insert({load, store});
  });
}

void Forward::find_active(const Request& request) {
  Edges users;
  Edges operands;
  const auto connect = [&](Node* from, Node* to) {
    users[from].push_back(to);
    operands[to].push_back(from);
  };
  walk_values(*graph_, [&](Node* node) {
    if (node->op == Op::Store) connect(node->stored(), storage_of(node->memory()));
    for (Node* operand : differentiable_operands(node)) connect(operand, node);
  });
  Nodes wanted;
  Nodes given;
  for (const int position : request.wanted)
    wanted.push_back(graph_->parameter(Op::Tensor, position));
  for (size_t i = 0; i < request.gradients.size(); ++i) {
    if (request.gradients[i].has_tensors())
      given.push_back(graph_->parameter(Op::Tensor, graph_->results[i]));
  }
  active_ = reachable(given, operands);
  varied_ = reachable(wanted, users);
  std::erase_if(active_, [&](const Node* node) { return !varied_.contains(node); });
}

void Forward::refuse_unreversible() const {
  walk_values(*graph_, [&](Node* node) {
    if (is_conversion(node->op) && is_active(node) && !is_float(node->args[0]->dtype) &&
        active_.contains(node->args[0])) {
      refuse(node,
             "this is made from the bits of a float, which have no derivative; take the bits of "
             "tw.stop_gradient(x) if it is to be a constant");
    }
    if (node->op != Op::Store || node->memory()->op != Op::Tensor) return;
    Node* tensor = node->memory();
    if (!graph_->output_at(tensor->parameter()) && varied_.contains(storage_of(tensor))) {
      refuse(node, cat("it writes its input ", describe(tensor),
                       ", which cannot pass a gradient on; write to a tw.output instead, or store "
                       "tw.stop_gradient of the value"));
    }
    if (node->update() != Update::Accumulate) return;
    for (const Site& other : sites_->of(tensor, sites_->at(node).statement())) {
      if (other.access->update() == Update::Accumulate) continue;
      refuse(other.access, cat("one loop both accumulates to ", describe(tensor),
                               " and uses it here; give each a loop of its own"));
    }
  });
}

bool Forward::is_active(Node* node) const {
  return is_float(node->dtype) &&
         (active_.contains(storage_of(node)) || (node->floats && node->uses(Op::Element)));
}

bool Forward::adds(const Node* store) const {
  return store->update() != Update::Assign || sums_.contains(store);
}

bool Forward::overwrites(const Node* store) const {
  return !adds(store) &&
         sites_->may_come_after(store, [](const Node* other) { return other->op == Op::Store; });
}

bool Forward::passes_gradient(Node* load) const { return is_active(load) && !sums_.contains(load); }

std::vector<Site> Forward::active_loads(Node* memory, const Node* statement) const {
  std::vector<Site> loads;
  for (const Site& site : sites_->of(memory, statement)) {
    if (site.access->op == Op::Load && passes_gradient(site.access)) loads.push_back(site);
  }
  return loads;
}

bool Forward::stores_to(Node* memory, const Node* statement) const {
  return std::ranges::any_of(sites_->of(memory, statement),
                             [](const Site& site) { return site.access->op == Op::Store; });
}

bool Forward::updates_gradient(Node* memory, const Node* statement) const {
  if (!is_active(memory) || !stores_to(memory, statement)) return false;
  return !active_loads(memory, statement).empty() ||
         std::ranges::any_of(sites_->of(memory, statement), [&](const Site& site) {
           return site.access->op == Op::Store && overwrites(site.access);
         });
}

bool Forward::is_recurrence(const Node* loop) const {
  return std::ranges::any_of(outer_memory(loop),
                             [&](Node* memory) { return updates_gradient(memory, loop); });
}

Nodes Forward::outer_memory(const Node* statement) const {
  Nodes found;
  std::unordered_set<const Node*> seen;
  for (const Block& block : statement->blocks) {
    walk(block, [&](Node* node) {
      if (node->op == Op::Buffer) seen.insert(node);
      if (accesses_memory(node) && seen.insert(storage_of(node->memory())).second)
        found.push_back(storage_of(node->memory()));
    });
  }
  return found;
}

}  // namespace tilewright::autodiff
