#include "backends/cuda/barriers.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "backends/cuda/accesses.h"
#include "backends/cuda/scatter.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

/// An access, and what is known of the threads that make it.
struct PendingAccess {
  Node* memory;
  bool writes;
  bool atomic = false;
  bool by_first_thread = false;
  const ThreadLayout* threads = nullptr;  ///< If set, each point's own thread accesses `offset`.
  Node* offset = nullptr;

  auto operator<=>(const PendingAccess&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The accesses since the last barrier.
using PendingAccesses = std::set<PendingAccess>;

// A barrier after this many accesses costs little, and keeps the analysis linear.
constexpr size_t kMostPending = 256;

void include(PendingAccesses& accesses, const PendingAccesses& more) {
  accesses.insert(more.begin(), more.end());
}

class BarrierPlacement {
 public:
  BarrierPlacement(const Stage& stage, const passes::Layout& layout)
      : stage_(stage), layout_(layout) {
    walk(stage.body, [&](const Node* node) {
      if (node->is_copy()) async_writes_.insert({node->blocks[0].nodes[0]->memory(), true});
    });
    // A block ends each iteration of a parallel loop with a barrier, so each starts afresh.
    PendingAccesses pending;
    jumps_.emplace_back();
    visit(stage.body, pending);
  }

  std::unordered_set<const Node*> barriers;

 private:
  struct Jumps {
    PendingAccesses breaks;
    PendingAccesses continues;
  };

  void visit(const Block& block, PendingAccesses& pending) {
    for (const Node* node : block.nodes) {
      switch (node->op) {
        case Op::For:
        case Op::Loop: visit_loop(node, pending); break;
        case Op::Break: include(jumps_.back().breaks, std::exchange(pending, {})); break;
        case Op::Continue: include(jumps_.back().continues, std::exchange(pending, {})); break;
        // A thread waits only for its own copies.
        case Op::Barrier: include(pending, async_writes_); break;
        case Op::If: {
          if (is_prefetch(node)) {
            visit_prefetch(node, pending);
            break;
          }
          PendingAccesses otherwise = pending;
          visit(node->blocks[0], pending);
          visit(node->blocks[1], otherwise);
          include(pending, otherwise);
          break;
        }
        default: visit_statement(node, pending);
      }
    }
  }

  static bool is_prefetch(const Node* branch) {
    const Nodes& copies = branch->blocks[0].nodes;
    return !copies.empty() && branch->blocks[1].nodes.empty() &&
           std::ranges::all_of(copies, fetches_an_operand);
  }

  static bool fetches_an_operand(const Node* statement) {
    return statement->is_copy() && statement->blocks[0].nodes[0]->memory()->find<attr::Operand>();
  }

  /// Its barrier stands before the branch, so that it also serves the products that follow.
  void visit_prefetch(const Node* branch, PendingAccesses& pending) {
    const Nodes& copies = branch->blocks[0].nodes;
    for (const Node* copy : copies) {
      if (needs_barrier(shared_accesses_of(copy), pending)) barriers.insert(branch);
    }
    if (barriers.contains(branch)) pending.clear();
    for (const Node* copy : copies) visit_statement(copy, pending);
  }

  void visit_loop(const Node* loop, PendingAccesses& pending) {
    jumps_.emplace_back();
    // Starting from the last visit's result spares nested loops an exponential number of visits.
    PendingAccesses& carried = carried_[loop];
    include(pending, carried);
    for (size_t before = SIZE_MAX; before != pending.size();) {
      before = pending.size();
      PendingAccesses after = pending;
      visit(loop->blocks[0], after);
      include(after, jumps_.back().continues);
      include(carried, after_iteration(after, loop));
      include(pending, carried);
    }
    include(pending, after_iteration(jumps_.back().breaks, loop));
    jumps_.pop_back();
  }

  /// An address that depends on the iteration says nothing about the next one.
  static PendingAccesses after_iteration(const PendingAccesses& accesses, const Node* loop) {
    std::unordered_set<const Node*> varying(loop->args.begin(), loop->args.end());
    walk(loop->blocks[0], [&](const Node* node) {
      if (node->op == Op::Let) varying.insert(node);
      if (node->op == Op::For) varying.insert(node->index());
    });
    const auto varies = [&](Node* value) {
      bool found = false;
      walk_while(value, [&](const Node* node) { return !(found |= varying.contains(node)); });
      return found;
    };
    PendingAccesses kept;
    for (PendingAccess entry : accesses) {
      if (entry.threads && (varies(entry.memory) || varies(entry.offset)))
        entry = {entry.memory, entry.writes};
      kept.insert(entry);
    }
    return kept;
  }

  bool needs_barrier(const PendingAccesses& accesses, const PendingAccesses& pending) const {
    return std::ranges::any_of(accesses, [&](const PendingAccess& entry) {
      return pending.size() > kMostPending ||
             std::ranges::any_of(
                 pending, [&](const PendingAccess& earlier) { return race(earlier, entry); });
    });
  }

  void visit_statement(const Node* statement, PendingAccesses& pending) {
    const PendingAccesses accesses = shared_accesses_of(statement);
    if (needs_barrier(accesses, pending)) barriers.insert(statement);
    if (barriers.contains(statement)) pending.clear();
    include(pending, accesses);
    // Nothing reads that slot of the ring before a wait, which makes the write pending.
    if (fetches_an_operand(statement))
      pending.erase({statement->blocks[0].nodes[0]->memory(), true});
  }

  PendingAccesses shared_accesses_of(const Node* statement) const {
    PendingAccesses accesses;
    for (const Access& access : accesses_of(statement)) {
      if (is_per_thread(stage_.space_of(access.memory))) continue;
      const Node* node = access.node;
      PendingAccess entry = {access.memory, access.writes, node && is_atomic(node->update()),
                             runs_on_one_thread(statement, stage_)};
      const bool is_async_write = statement->is_copy() && access.writes;
      if (statement->rank() > 0 && node->op != Op::Fold && !entry.atomic && !is_async_write &&
          !node->offset()->uses(Op::Read) && !scatters_in_turns(statement) &&
          !stage_.layout_of(statement).replicas) {
        entry.threads = &stage_.layout_of(statement);
        entry.offset = node->offset();
      }
      accesses.insert(entry);
    }
    return accesses;
  }

  bool race(const PendingAccess& a, const PendingAccess& b) const {
    if (!(a.writes || b.writes) || (a.atomic && b.atomic) || !layout_.may_alias(a.memory, b.memory))
      return false;
    const bool same_point =
        a.threads && a.threads == b.threads && a.memory == b.memory && a.offset == b.offset;
    return !same_point && !(a.by_first_thread && b.by_first_thread);
  }

  const Stage& stage_;
  const passes::Layout& layout_;
  PendingAccesses async_writes_;  ///< What asynchronous copies write.
  std::vector<Jumps> jumps_;
  std::map<const Node*, PendingAccesses> carried_;  ///< By loop: what an iteration leaves behind.
};

}  // namespace

std::unordered_set<const Node*> place_barriers(const Stage& stage, const passes::Layout& layout) {
  return BarrierPlacement(stage, layout).barriers;
}

bool runs_on_one_thread(const Node* statement, const Stage& stage) {
  if (statement->op != Op::Nest || statement->rank() > 0) return statement->op == Op::Print;
  const Node* sink = statement->blocks[0].nodes[0];
  return sink->op != Op::Check && stage.space_of(sink->memory()) != MemorySpace::Private;
}

}  // namespace tilewright::cuda
