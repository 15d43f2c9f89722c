#include "backends/cuda/barriers.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "backends/cuda/accesses.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

/// An access, and what is known of the threads that make it.
struct Touch {
  Node* memory;
  bool writes;
  bool atomic = false;
  bool by_first_thread = false;
  const Spread* spread = nullptr;  ///< With it, the point's own thread touches `offset`.
  Node* offset = nullptr;

  auto operator<=>(const Touch&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

/// Those since the last barrier.
using Touches = std::set<Touch>;

// One barrier after this many costs little, and keeps the analysis linear.
constexpr size_t kMostPending = 256;

void include(Touches& touches, const Touches& more) { touches.insert(more.begin(), more.end()); }

class Placement {
 public:
  Placement(const Stage& stage, const passes::Layout& layout) : stage_(stage), layout_(layout) {
    walk(stage.body, [&](const Node* node) {
      if (node->is_copy()) landing_.insert({node->blocks[0].nodes[0]->memory(), true});
    });
    // A block ends each iteration of a parallel loop with a barrier, so each starts afresh.
    Touches pending;
    jumps_.emplace_back();
    visit(stage.body, pending);
  }

  std::unordered_set<const Node*> barriers;

 private:
  struct Jumps {
    Touches breaks;
    Touches continues;
  };

  void visit(const Block& block, Touches& pending) {
    for (const Node* node : block.nodes) {
      switch (node->op) {
        case Op::For:
        case Op::Loop: visit_loop(node, pending); break;
        case Op::Break: include(jumps_.back().breaks, std::exchange(pending, {})); break;
        case Op::Continue: include(jumps_.back().continues, std::exchange(pending, {})); break;
        // A thread waits only for its own copies.
        case Op::Barrier: include(pending, landing_); break;
        case Op::If: {
          Touches otherwise = pending;
          visit(node->blocks[0], pending);
          visit(node->blocks[1], otherwise);
          include(pending, otherwise);
          break;
        }
        default: visit_statement(node, pending);
      }
    }
  }

  void visit_loop(const Node* loop, Touches& pending) {
    jumps_.emplace_back();
    // Starting from the last visit's result spares nested loops an exponential number of visits.
    Touches& carried = carried_[loop];
    include(pending, carried);
    for (size_t before = SIZE_MAX; before != pending.size();) {
      before = pending.size();
      Touches after = pending;
      visit(loop->blocks[0], after);
      include(after, jumps_.back().continues);
      include(carried, after_iteration(after, loop));
      include(pending, carried);
    }
    include(pending, after_iteration(jumps_.back().breaks, loop));
    jumps_.pop_back();
  }

  /// An address that depends on the iteration says nothing about the next one.
  static Touches after_iteration(const Touches& touches, const Node* loop) {
    std::unordered_set<const Node*> varying(loop->args.begin(), loop->args.end());
    walk(loop->blocks[0], [&](const Node* node) {
      if (node->op == Op::Let) varying.insert(node);
      if (node->op == Op::For) varying.insert(node->index());
    });
    const auto varies = [&](Node* value) {
      return depends_on(value, [&](const Node* node) { return varying.contains(node); });
    };
    Touches kept;
    for (Touch touch : touches) {
      if (touch.spread && (varies(touch.memory) || varies(touch.offset)))
        touch = {touch.memory, touch.writes};
      kept.insert(touch);
    }
    return kept;
  }

  void visit_statement(const Node* statement, Touches& pending) {
    const Touches touches = touches_of(statement);
    if (pending.size() > kMostPending && !touches.empty()) {
      barriers.insert(statement);
      pending.clear();
    }
    for (const Touch& touch : touches) {
      if (std::any_of(pending.begin(), pending.end(),
                      [&](const Touch& earlier) { return race(earlier, touch); }))
        barriers.insert(statement);
    }
    if (barriers.contains(statement)) pending.clear();
    include(pending, touches);
  }

  Touches touches_of(const Node* statement) const {
    Touches touches;
    for (const Access& access : accesses_of(statement)) {
      const Home home = stage_.home_of(access.memory);
      if (home == Home::Private || home == Home::Registers) continue;
      const Node* node = access.node;
      Touch touch = {access.memory, access.writes, node && node->update() == Update::AtomicAdd,
                     runs_on_one_thread(statement, stage_)};
      const bool lands_late = statement->is_copy() && access.writes;
      if (statement->rank() > 0 && node->op != Op::Fold && !touch.atomic && !lands_late &&
          !node->offset()->uses(Op::Read)) {
        touch.spread = &stage_.spreads.of(statement);
        touch.offset = node->offset();
      }
      touches.insert(touch);
    }
    return touches;
  }

  bool race(const Touch& a, const Touch& b) const {
    if (!(a.writes || b.writes) || (a.atomic && b.atomic) || !layout_.may_alias(a.memory, b.memory))
      return false;
    const bool same_point =
        a.spread && a.spread == b.spread && a.memory == b.memory && a.offset == b.offset;
    return !same_point && !(a.by_first_thread && b.by_first_thread);
  }

  const Stage& stage_;
  const passes::Layout& layout_;
  Touches landing_;  ///< What asynchronous copies write.
  std::vector<Jumps> jumps_;
  std::map<const Node*, Touches> carried_;  ///< By loop: what one iteration leaves to the next.
};

}  // namespace

std::unordered_set<const Node*> place_barriers(const Stage& stage, const passes::Layout& layout) {
  return Placement(stage, layout).barriers;
}

bool runs_on_one_thread(const Node* statement, const Stage& stage) {
  if (statement->op != Op::Nest || statement->rank() > 0) return statement->op == Op::Print;
  const Node* sink = statement->blocks[0].nodes[0];
  return sink->op != Op::Check && stage.home_of(sink->memory()) != Home::Private;
}

}  // namespace tilewright::cuda
