// A GPU keeps a tile in registers only if its extents have small bounds when it is compiled. So
// each extent that follows from the arguments gets the range of its size class, and becomes a
// constant if it is the largest of the class. A loop whose tiles are all whole loses its tests.

#include <algorithm>
#include <bit>
#include <set>

#include "ir/arith.h"
#include "passes/assumptions.h"
#include "passes/merging.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// The classes end at powers of two up to 16, at multiples of 16 up to 256, and then twice in each
/// doubling.
Range size_class(int64_t size) {
  if (size <= 0) return {INT64_MIN, 0};
  if (size > kMostInRegisters) return {kMostInRegisters + 1, INT64_MAX};
  const auto below = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  const int64_t unit = size <= 256 ? std::min<int64_t>(below, 16) : below / 2;
  const int64_t start = size / unit * unit;
  return start == size ? Range{size, size} : Range{start + 1, start + unit - 1};
}

Range doubling_of(int64_t size) {
  const auto low = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  return {low, 2 * low - 1};
}

class SizeSpecialiser {
 public:
  SizeSpecialiser(Graph& graph, Assumptions& assumptions)
      : graph_(graph), assumptions_(assumptions) {}

  void run() {
    if (assumptions_.is_narrow())
      graph_.longest_axis = graph_.longest_stride = Assumptions::kNarrow;
    std::set<const Node*> seen;
    walk(graph_.body, [&](Node* node) {
      if (node->op == Op::Parallel) note_free_steps(node);
      for (Node* extent : node->shape) {
        if (seen.insert(extent).second && !extent->uses(Op::TileSize)) classify(extent);
        if (extent->op == Op::Size) tiled_.insert(extent->index());
      }
    });
    graph_.narrow_ranges();
    walk(graph_.body, [&](Node* node) {
      for (Node* index : node->blocks.empty() ? NodeSpan{} : node->indices()) replace(index);
      node->args = simplified_(node->args);
      node->shape = simplified_(node->shape);
    });
  }

 private:
  void note_free_steps(const Node* loop) {
    for (Node* index : loop->indices()) {
      if (index->step()->op == Op::TileSize && is_pointwise(loop, index)) free_.insert(index);
    }
  }

  Node* classify(Node* size) {
    const Range range = assumptions_.class_of(size, size_class);
    if (!size->uniform || size->op == Op::Const) return size;
    size->range.narrow_to(range);
    if (range.low != range.high) return size;
    simplified_.bind(size, graph_.integer(range.low));
    return simplified_(size);
  }

  void replace(Node* index) {
    Node copy = *index;
    copy.args = simplified_(index->args);
    Node* step = copy.step();
    if (free_.contains(index)) {
      // Powers of two divide evenly among threads.
      const Range sizes = assumptions_.class_of(step, doubling_of);
      if (sizes.high < 2 * sizes.low) step = graph_.integer(doubling_of(sizes.low).low);
    } else if (tiled_.contains(index)) {
      step = classify(step);
    }
    copy.set(Role::Step, step);
    simplified_.bind(index, graph_.add(std::move(copy), index->scope));
  }

  Node* simplify(Node* node) {
    if (node->op == Op::TileSize) return simplified_(node->input());
    if (node->op == Op::Size) return assumptions_.tile_extent(simplified_(node->index()));
    if (!node->floats || !is_elementwise(node->op) || node->find<attr::ClosedSum>()) return nullptr;
    Node* simpler = compute_like(node, simplified_(node->args));
    if (node->uniform && !is_float(node->dtype)) simpler->range.narrow_to(node->range);
    return simpler;
  }

  Graph& graph_;
  Assumptions& assumptions_;
  std::set<const Node*> tiled_;  ///< Indices whose tile is an extent.
  std::set<const Node*> free_;   ///< Indices whose step no result depends on.
  Substitution simplified_{[this](Node* node) { return simplify(node); }};
};

}  // namespace

void specialise_sizes(Graph& graph, Assumptions& assumptions) {
  SizeSpecialiser(graph, assumptions).run();
}

}  // namespace tilewright::passes
