#include <algorithm>

#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// A few float32 tiles of this many elements fit a first-level cache together.
constexpr int64_t kElements = 4096;
constexpr int64_t kBlock = 64;  // of a matrix product or a transposition
constexpr int64_t kUnknownExtent = 256;
constexpr int64_t kLongRun = 256;
constexpr int64_t kFewestTiles = 4;
constexpr int64_t kTilesToShare = 64;

/// How the tiles of a loop's body use one of its indices.
struct Usage {
  Node* weight;  ///< The most elements that one step of the index adds to a tile.
  bool blocked = false;
  bool innermost = true;

  Usage(const Block& body, Node* index) : weight(index->graph->integer(1)) {
    const auto spans = [&](Node* extent) { return varies_with(extent, index); };
    int64_t highest_rank = 0;
    std::unordered_set<Node*> volumes;
    walk(body, [&](Node* node) {
      Nodes shape = long_extents(node->shape);
      if (node->op == Op::Dot) blocked |= spans(node->left()->shape.back());
      if (std::none_of(shape.begin(), shape.end(), spans)) return;
      if (node->op == Op::Dot) blocked |= spans(node->shape.back()) || spans(node->shape.end()[-2]);
      if (node->op == Op::Permute)
        blocked |= spans(node->shape.back()) != spans(node->input()->shape.back());
      if (std::ssize(shape) > highest_rank) {
        highest_rank = std::ssize(shape);
        innermost = spans(shape.back());
      }
      for (Node*& extent : shape) extent = typical(extent, kUnknownExtent);
      Node* volume = product(*index->graph, shape);
      if (volumes.insert(volume).second) weight = max(weight, volume);
    });
  }
};

Node* choose(const Node* loop, Node* index) {
  Graph& graph = *index->graph;
  const Usage usage(loop->blocks[0], index);
  if (usage.blocked) return graph.integer(loop->op == Op::For ? 2 * kBlock : kBlock);
  Node* length = typical(sub(index->stop(), index->start()), kElements);
  const auto share = [&](int64_t tiles) { return floordiv(length, graph.integer(tiles)); };
  Node* size = floordiv(graph.integer(kElements), usage.weight);
  // Along the innermost axis, long runs of whole cache lines matter more than the budget.
  if (usage.innermost) size = max(size, min(share(kFewestTiles), kLongRun));
  if (loop->op == Op::Parallel &&
      contains(loop->blocks[0], [](const Node* node) { return is_loop(node->op); })) {
    // Even a short axis is much work then, which the threads should share.
    size = min(size, share(kTilesToShare));
  }
  const int64_t multiple = usage.innermost ? kBlock : 1;
  return max(mul(floordiv(size, graph.integer(multiple)), multiple), multiple);
}

Node* scaled(Node* size, int scale) {
  if (scale == 0) return size;
  Node* factor = size->graph->integer(int64_t{1} << std::min(std::abs(scale), 16));
  return min(max(scale > 0 ? mul(size, factor) : floordiv(size, factor), 1), kMaxChosenTileSize);
}

// Inner axes are served first, and outer ones get what is left of the budget.
void choose_within(const Block& block, const std::map<const Node*, int>& scales) {
  for (const Node* node : block.nodes) {
    for (const Block& inner : node->blocks) choose_within(inner, scales);
    if (!is_loop(node->op)) continue;
    const auto indices = node->indices();
    for (auto index = indices.rbegin(); index != indices.rend(); ++index) {
      Node* size = (*index)->step();
      if (size->op != Op::TileSize) continue;
      size->args = {scaled(choose(node, *index), scales.at(size))};
      size->graph->memos.clear();  // `typical` has taken this size for 1
    }
  }
}

}  // namespace

Nodes open_tile_sizes(const Graph& graph) {
  Nodes sizes;
  walk(graph.body, [&](const Node* node) {
    if (!is_loop(node->op)) return;
    for (const Node* index : node->indices()) {
      if (index->step()->op == Op::TileSize) sizes.push_back(index->step());
    }
  });
  return sizes;
}

void choose_tile_sizes(Graph& graph, const TileScales& scales) {
  std::map<const Node*, int> scale_of;
  for (const Node* size : open_tile_sizes(graph)) {
    const size_t position = scale_of.size();
    scale_of[size] = position < scales.size() ? scales[position] : 0;
  }
  choose_within(graph.body, scale_of);
}

}  // namespace tilewright::passes
