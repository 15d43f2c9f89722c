#include "backends/cuda/registers.h"

#include <algorithm>
#include <map>

#include "passes/bounds.h"
#include "passes/lower_products.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

// For buffers, of the 255 that a thread may have and the 65,536 that a block may.
constexpr int64_t kRegistersPerThread = 96;
constexpr int64_t kRegistersPerBlock = 32 << 10;
constexpr int64_t kRegistersWithProducts = 208;  // operands count double until they are packed

/// The axes of its nest that are an access's coordinates, in order, as bits. Otherwise 0.
unsigned own_axes(const Use& use) {
  const Node* nest = use.statement;
  const Node* node = use.access.node;
  if (nest->op != Op::Nest || nest->rank() == 0 || ordered_axes(nest) ||
      passes::copies_an_operand(nest))
    return 0;
  if (node->op != Op::Fold &&
      (node->update() != Update::Assign || !is_constant(node->mask(), true)))
    return 0;
  const unsigned axes = passes::moving_axes(node);
  Nodes at;
  for (int axis = 0; axis < nest->rank(); ++axis) {
    if (axes >> axis & 1) at.push_back(nest_axis(*nest->graph, axis));
  }
  const Nodes shape = passes::long_extents(use.access.memory->shape);
  const bool is_own =
      at.size() == shape.size() && node->offset() == flatten(*nest->graph, at, shape);
  return is_own && (node->op != Op::Write || axes == all_axes(nest)) ? axes : 0;
}

/// How many registers the buffers take at each statement.
class Pressure {
 public:
  explicit Pressure(const Block& body) { number(body); }

  /// Adds a buffer, unless that would pass the limit somewhere.
  bool add(const Node* buffer, const std::vector<Use>& uses, int64_t registers, int64_t limit) {
    // What one iteration of a loop leaves in the buffer, the next may read.
    const auto outermost = [&](const Use& use) {
      const Node* found = use.statement;
      for (const Node* loop = loops_[found]; loop != loops_[buffer]; loop = loops_[loop])
        found = loop;
      return spans_[found];
    };
    const auto live = std::span(taken_)
                          .first(outermost(uses.back()).second)
                          .subspan(outermost(uses.front()).first);
    if (std::ranges::any_of(live, [&](int64_t taken) { return taken + registers > limit; }))
      return false;
    for (int64_t& taken : live) taken += registers;
    return true;
  }

 private:
  void number(const Block& block, const Node* loop = nullptr) {
    for (const Node* node : block.nodes) {
      const size_t first = taken_.size();
      taken_.push_back(0);
      loops_[node] = loop;
      for (const Block& inner : node->blocks) number(inner, is_loop(node->op) ? node : loop);
      spans_[node] = {first, taken_.size()};
    }
  }

  std::vector<int64_t> taken_;
  std::unordered_map<const Node*, std::pair<size_t, size_t>> spans_;
  std::unordered_map<const Node*, const Node*> loops_;  ///< The innermost around each statement.
};

class RegisterAllocator {
 public:
  RegisterAllocator(Stage& stage, const Nodes& buffers, const Uses& uses)
      : stage_(stage), uses_(uses) {
    walk(stage.body, [&](Node* node) {
      if (node->op != Op::Nest || node->rank() == 0) return;
      nests_.push_back(node);
      alike_[shape_key(node)].push_back(node);
    });
    // A row's value takes its layout from the rows, and not the other way round.
    std::ranges::stable_sort(nests_, std::greater(), &Node::rank);
    for (Node* buffer : buffers) {
      const auto has_own_layout = [&](const Use& use) {
        return own_axes(use) || product_layout(use);
      };
      if (uses.at(buffer).empty() || !std::ranges::all_of(uses.at(buffer), has_own_layout))
        continue;
      candidates_.push_back(buffer);
      for (const Use& use : uses.at(buffer)) candidates_in_[use.statement].push_back(use);
    }
    std::stable_partition(candidates_.begin(), candidates_.end(), [&](const Node* buffer) {
      return std::ranges::any_of(uses.at(buffer), [&](const Use& use) {
        return use.access.writes && product_layout(use);
      });
    });
  }

  /// A replicated nest must not update memory in place, since its threads would read each other's
  /// results. Which buffers are in memory is known only at the end, so it may take several tries.
  void run(const passes::Layout& layout) {
    constexpr int kMostTries = 3;
    for (int tries = 1;; ++tries) {
      spread_layouts();
      const Nodes chosen = choose_buffers();
      const size_t before = unreplicated_.size();
      for (const Node* nest : nests_) {
        const bool races = stage_.layout_of(nest).replicas && updates_memory(nest, chosen, layout);
        if (races) unreplicated_.insert(nest);
      }
      if (unreplicated_.size() == before) {
        for (const Node* buffer : chosen)
          stage_.places[buffer] = {MemorySpace::Registers, layouts_[buffer]->points()};
        return;
      }
      if (tries == kMostTries) unreplicated_.insert(nests_.begin(), nests_.end());
    }
  }

 private:
  /// Nests with one key share a layout, so that a point stays with its thread from nest to nest.
  static std::vector<int64_t> shape_key(const Node* nest) {
    std::vector<int64_t> key = {ordered_axes(nest)};
    for (const Node* extent : nest->shape)
      key.push_back(most_points(nest) <= passes::kMostInRegisters ? extent->range.high
                                                                  : -extent->id);
    return key;
  }

  const ThreadLayout* product_layout(const Use& use) {
    if (!is_tiled(use.statement)) return nullptr;
    const auto layout = stage_.tiled(use.statement).layout_of(use.access.node, stage_.thread);
    return layout ? intern(*layout) : nullptr;
  }

  const ThreadLayout* intern(const ThreadLayout& layout) {
    return &*stage_.layouts.insert(layout).first;
  }

  /// The layout that a use needs its buffer to have, or null if there is none.
  const ThreadLayout* needed_by(const Use& use) {
    if (use.statement->op == Op::MatMul) return product_layout(use);
    const ThreadLayout& layout = stage_.layout_of(use.statement);
    return layout.is_fixed() ? intern(layout.projected(own_axes(use))) : nullptr;
  }

  void spread_layouts() {
    layouts_.clear();
    stage_.nest_layouts.clear();
    for (const Node* buffer : candidates_) {
      for (const Use& use : uses_.at(buffer)) give_to_buffer(buffer, product_layout(use));
    }
    spread();
    std::map<std::vector<int64_t>, const ThreadLayout*> coalesced;
    for (const Node* nest : nests_) {
      if (stage_.nest_layouts.contains(nest)) continue;
      const ThreadLayout*& layout = coalesced[shape_key(nest)];
      if (!layout) layout = intern(coalesced_layout(alike_[shape_key(nest)], stage_.thread));
      give_to_nest(nest, layout);
      spread();
    }
  }

  void give_to_buffer(const Node* buffer, const ThreadLayout* layout) {
    if (layout && layouts_.emplace(buffer, layout).second) pending_.push_back(buffer);
  }

  void give_to_nest(const Node* nest, const ThreadLayout* layout) {
    if (!stage_.nest_layouts.emplace(nest, layout).second) return;
    for (const Use& use : candidates_in_[nest]) give_to_buffer(use.access.memory, needed_by(use));
  }

  void spread() {
    for (; !pending_.empty(); pending_.pop_front()) {
      const ThreadLayout* layout = layouts_[pending_.front()];
      for (const Use& use : uses_.at(pending_.front())) {
        const Node* nest = use.statement;
        if (nest->op == Op::Nest && own_axes(use) == all_axes(nest) &&
            layout->covers(nest->shape) && !(layout->replicas && unreplicated_.contains(nest)))
          give_to_nest(nest, layout);
      }
    }
  }

  Nodes choose_buffers() {
    const int64_t limit = contains(stage_.body, is_tiled)
                              ? kRegistersWithProducts
                              : std::min(kRegistersPerThread, kRegistersPerBlock / stage_.threads);
    Pressure pressure(stage_.body);
    Nodes chosen;
    for (Node* buffer : candidates_) {
      const ThreadLayout* layout = layouts_[buffer];
      const std::vector<Use>& uses = uses_.at(buffer);
      if (layout &&
          std::ranges::all_of(uses, [&](const Use& use) { return needed_by(use) == layout; }) &&
          pressure.add(buffer, uses, layout->points() * (size_of(buffer->dtype) == 8 ? 2 : 1),
                       limit))
        chosen.push_back(buffer);
    }
    return chosen;
  }

  static bool updates_memory(const Node* nest, const Nodes& in_registers,
                             const passes::Layout& layout) {
    const std::vector<Access> accesses = accesses_of(nest);
    return std::ranges::any_of(accesses, [&](const Access& write) {
      return write.writes && std::ranges::count(in_registers, write.memory) == 0 &&
             std::ranges::any_of(accesses, [&](const Access& read) {
               return !read.writes && layout.may_alias(read.memory, write.memory);
             });
    });
  }

  Stage& stage_;
  const Uses& uses_;
  Nodes nests_;
  std::map<std::vector<int64_t>, Nodes> alike_;
  Nodes candidates_;  ///< The results of products come first.
  std::unordered_map<const Node*, std::vector<Use>> candidates_in_;  ///< By statement.
  std::unordered_map<const Node*, const ThreadLayout*> layouts_;     ///< By buffer.
  std::deque<const Node*> pending_;
  std::unordered_set<const Node*> unreplicated_;
};

}  // namespace

void allocate_registers(Stage& stage, const Nodes& buffers, const Uses& uses,
                        const passes::Layout& layout) {
  RegisterAllocator(stage, buffers, uses).run(layout);
}

}  // namespace tilewright::cuda
