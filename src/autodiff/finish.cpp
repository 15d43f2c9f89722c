#include "autodiff/finish.h"

#include <algorithm>
#include <unordered_set>

#include "ir/builder/typing.h"
#include "passes/dependence.h"
#include "passes/outputs.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;
using passes::Site;

class Needs {
 public:
  explicit Needs(Graph& graph) : sites_(graph.body) {
    link(graph.body, nullptr);
    for (const int position : graph.results) {
      for (const Site& site : sites_.of(graph.parameter(Op::Tensor, position)))
        pending_.push_back(site.access);
    }
    while (!pending_.empty()) {
      Node* node = pending_.back();
      pending_.pop_back();
      if (needed_.insert(node).second) require_sources(node);
    }
  }

  void sweep(Block& block) const {
    std::erase_if(block.nodes, [&](const Node* node) { return !needed_.contains(node); });
    for (Node* node : block.nodes) {
      for (Block& inner : node->blocks) sweep(inner);
    }
  }

 private:
  /// Notes the statements that another one cannot run without.
  void link(const Block& block, Node* owner, Node* loop = nullptr) {
    for (Node* node : block.nodes) {
      if (owner) companions_[node].push_back(owner);
      if (node->op == Op::Check) (owner ? companions_[owner] : pending_).push_back(node);
      if (node->op == Op::Break) companions_[loop].push_back(node);
      for (const Block& inner : node->blocks) link(inner, node, is_loop(node->op) ? node : loop);
    }
  }

  void require_sources(Node* node) {
    for (const Nodes* sources : {&node->args, &node->shape, &companions_[node]})
      pending_.insert(pending_.end(), sources->begin(), sources->end());
    if (node->op != Op::Load || !node->memory()->is_memory()) return;
    // Later stores matter only in a loop that both are in, and that their memory outlives.
    Node* memory = passes::storage_of(node->memory());
    const std::vector<passes::Enclosure>& path = sites_.at(node).path;
    const auto loop = std::ranges::find_if(path, [&](const passes::Enclosure& around) {
      return around.owner->op != Op::If && around.owner->blocks[0].scope > memory->scope;
    });
    const Site* last = &sites_.of(memory, loop == path.end() ? node : loop->owner).back();
    const Site*& next = first_unneeded_.try_emplace(memory, sites_.of(memory).data()).first->second;
    for (; next <= last; ++next) {
      if (next->access->op == Op::Store) pending_.push_back(next->access);
    }
  }

  const passes::Sites sites_;
  Nodes pending_;
  std::unordered_set<const Node*> needed_;
  std::unordered_map<const Node*, Nodes> companions_;
  std::unordered_map<const Node*, const Site*> first_unneeded_;  ///< By memory.
};

bool has_distinct_lanes(const Site& site) {
  return std::ranges::all_of(site.coordinates, passes::is_regular);
}

}  // namespace

void keep_what_is_needed(Graph& graph) {
  Needs(graph).sweep(graph.body);
  const passes::Sites sites(graph.body);
  for (int position = graph.inputs(); position < std::ssize(graph.parameters); ++position) {
    if (sites.of(graph.parameter(Op::Tensor, position)).empty() &&
        std::ranges::count(graph.results, position) == 0)
      graph.parameters[position].kind = Parameter::Kind::None;
  }
}

void simplify_additions(Graph& graph) {
  const passes::Sites sites(graph.body);
  rewrite(graph.body, [&](Node* store, Block& block) {
    if (store->op != Op::Store || store->update() != Update::Add ||
        store->memory()->op != Op::Tensor || !is_float(store->dtype) || is_half(store->dtype) ||
        !has_distinct_lanes(sites.at(store)))
      return;
    store->get<attr::MemoryAccess>().update = Update::Assign;
    if (!sites.may_come_after(store, [](const Node* other) { return other->op == Op::Store; }))
      return;
    Builder in(graph, block);
    in.where = store->where;
    Node load = *store;
    load.op = Op::Load;
    load.args.pop_back();
    store->set(Role::Stored, elementwise(Op::Add, {in.pin(std::move(load)), store->stored()}));
  });
}

void narrow_output(Graph& graph, int wide, int narrow) {
  const passes::Sites sites(graph.body);
  const std::span all = sites.of(graph.parameter(Op::Tensor, wide));
  const auto all_are = [&](Update update) {
    return std::ranges::all_of(all, [&](const Site& site) {
      return site.access->op == Op::Store && site.access->update() == update &&
             (update == Update::Assign || (site.statement() == all[0].statement() &&
                                           site.access->memory() == all[0].access->memory()));
    });
  };
  const auto member_of = [&](int position, Node* member) {
    return graph.parameter(Op::Tensor, position, member);
  };
  if (!all_are(Update::Assign) && !all_are(Update::Accumulate)) {
    Builder in(graph, graph.body);
    in.where = all[0].access->where;
    return passes::for_each_part(narrow, [&](Node* member, const Indices& index) {
      store(Access::wrap<Tensor>(member_of(narrow, member)), index,
            load(Access::wrap<Tensor>(member_of(wide, member)), index));
    });
  }
  rewrite(graph.body, [&](Node* node, Block& block) {
    if (node->op != Op::Store || node->memory()->op != Op::Tensor ||
        node->memory()->parameter() != wide)
      return;
    const Node* old = node->memory();
    node->set(Role::Memory, member_of(narrow, old->args.empty() ? nullptr : old->member()));
    node->dtype = node->memory()->dtype;
    if (node->update() == Update::Assign)
      node->set(Role::Stored, append_cast(block, node->stored(), node->dtype, node->where));
  });
  graph.parameters[wide].kind = Parameter::Kind::None;
}

}  // namespace tilewright::autodiff
