// Builds the nests that schedule.h asks for.

#include "autodiff/sweep.h"
#include "ir/builder/typing.h"

namespace tilewright::autodiff {
namespace {

using namespace ir;

/// A whole number of tiles that is at least `halo`. Both colours read what lies where two chunks
/// meet, so chunks are longer than that if enough of them remain.
Node* chunk_length(const Node& index, Node* halo) {
  constexpr int64_t kHalosPerChunk = 8;
  constexpr int64_t kFewestChunks = 8;
  Node* share = ceildiv(sub(index.stop(), index.start()), kFewestChunks);
  Node* least = min(max(min(mul(halo, kHalosPerChunk), share), halo), kMaxExtent);
  return min(max(mul(ceildiv(least, index.step()), index.step()), index.step()), int64_t{1} << 60);
}

}  // namespace

void Sweep::reverse_parallel_loop(Node* loop, const Record& record) {
  const std::vector<Schedule> nests = schedule_reverse(forward_, loop, repeatable_);
  for (const Schedule& nest : nests) {
    schedule_ = &nest;
    adjoints_.shares = &nest == &nests[0];
    for (int colour = 0; colour < (nest.coloured ? 2 : 1); ++colour) {
      builder().where = loop->where;
      replay_.scoped([&] { build_nest(loop, record, colour); });
    }
  }
  schedule_ = nullptr;
  adjoints_.collect_shared();
}

void Sweep::build_nest(const Node* loop, const Record& record, int colour) {
  const Schedule& nest = *schedule_;
  Graph& graph = builder().graph;
  std::vector<Node> indices;
  for (const Node* index : nest.parallel) {
    Node& own = indices.emplace_back(replay_.index_like(index));
    if (forward_.has_free_size(index))
      own.set(Role::Step, graph.add({.op = Op::TileSize, .dtype = DType::Int64}, 0));
  }
  if (nest.hoisted) {
    const Node own = replay_.index_like(nest.hoisted->index());
    indices.push_back(index_over(own.start(), own.stop(), own.step()));
  }
  std::optional<Node> tiles;
  Node* chunk = nullptr;
  if (nest.coloured) {
    tiles = replay_.index_like(nest.coloured);
    chunk = chunk_length(*tiles, replay_(nest.halo));
    indices.push_back(
        index_over(add(tiles->start(), mul(chunk, colour)), tiles->stop(), mul(chunk, 2)));
  }
  if (indices.empty())
    indices.push_back(index_over(graph.integer(0), graph.integer(1), graph.integer(1)));

  build_loop(Op::Parallel, indices, [&](const Nodes& bound) {
    for (size_t i = 0; i < nest.parallel.size(); ++i) replay_.bind(nest.parallel[i], bound[i]);
    hoisted_index_ = bound.back();
    adjoints_.in_block(nullptr, [&] {
      if (!tiles) return build_serial_loops(loop, record, 0);
      Node* stop = min(add(bound.back(), chunk), tiles->stop());
      build_loop(Op::For, {index_over(bound.back(), stop, tiles->step())}, [&](const Nodes& tile) {
        replay_.bind(nest.coloured, tile[0]);
        adjoints_.in_block(graph.boolean(true), [&] { build_serial_loops(loop, record, 0); });
      });
    });
  });
}

void Sweep::build_serial_loops(const Node* loop, const Record& record, size_t first) {
  if (first == schedule_->serial.size()) return reverse_iteration(loop, record, nullptr);
  const Node index = replay_.index_like(schedule_->serial[first]);
  build_loop(Op::For, {index}, [&](const Nodes& bound) {
    replay_.bind(schedule_->serial[first], bound[0]);
    adjoints_.in_block(less(index.start(), index.stop()),
                       [&] { build_serial_loops(loop, record, first + 1); });
  });
}

}  // namespace tilewright::autodiff
