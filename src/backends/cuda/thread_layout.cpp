#include "backends/cuda/thread_layout.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/accesses.h"
#include "backends/cuda/codegen.h"
#include "passes/bounds.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

constexpr int kThreadBits = std::countr_zero(unsigned{abi::kThreads});
constexpr int kWarpBits = 5;
constexpr int kAccessBytes = 16;
constexpr int kLongestPack = 8;
constexpr int64_t kMostFixedPoints = 32;  // for each thread

/// The axes along which points of a nest may write to one place.
int ordered_axes(const Node* nest) {
  int ordered = 0;
  for (const Node* sink : nest->blocks[0].nodes) {
    if (!passes::scatters(sink)) continue;
    int axes = (1 << nest->rank()) - 1;
    for (const int axis : sink->get<attr::Write>().separating_axes) axes &= ~(1 << axis);
    ordered |= axes;
  }
  return ordered;
}

/// Enough points that the narrowest tensor moves 16 bytes at a time.
int pack_for(const Nodes& nests) {
  int pack = 1;
  for (const Node* nest : nests) {
    for (const Access& access : accesses_of(nest)) {
      if (access.memory->op == Op::Tensor && is_contiguous(access, nest))
        pack = std::max<int>(pack, kAccessBytes / size_of(access.memory->dtype));
    }
  }
  const auto longest = std::clamp<int64_t>(nests[0]->shape.back()->range.high, 1, kLongestPack);
  return std::min<int>(pack, std::bit_floor(static_cast<unsigned>(longest)));
}

/// How many bits it takes to number `work` threads, or a whole block if that has fewer.
Node* bits_for(Node* work) {
  Node* bits = work->graph->integer(0);
  for (int bit = 0; bit < kThreadBits; ++bit)
    bits = add(bits, cast(less(work->graph->integer(1 << bit), work), DType::Int64));
  return bits;
}

/// The last axis gets up to a warp of threads, the other axes as many as they can use, and the last
/// axis any that remain. So a row that fits in a warp is reduced without shared memory. If columns
/// are reduced, the last axis is served in full first.
Nodes bits_per_axis(const Nodes& work, bool reduces_columns) {
  Graph& graph = *work[0]->graph;
  Nodes bits(work.size());
  Node* wanted = bits_for(work.back());
  bits.back() = reduces_columns ? wanted : min(wanted, kWarpBits);
  Node* spare = sub(graph.integer(kThreadBits), bits.back());
  for (size_t axis = work.size() - 1; axis-- > 0;) {
    bits[axis] = min(bits_for(work[axis]), spare);
    spare = sub(spare, bits[axis]);
  }
  bits.back() = min(wanted, add(bits.back(), spare));
  return bits;
}

ThreadLayout layout_for(const Nodes& nests, Node* thread) {
  Graph& graph = *thread->graph;
  const int rank = nests[0]->rank();
  const int ordered = ordered_axes(nests[0]);
  ThreadLayout threads = {.shape = nests[0]->shape, .pack = pack_for(nests)};
  const auto pack_along = [&](int axis) { return axis == rank - 1 ? threads.pack : 1; };

  double volume = 1;
  for (const Node* extent : threads.shape) volume *= std::max<double>(extent->range.high, 1);
  const bool bounded = volume <= kMostFixedPoints * abi::kThreads;

  // The layout follows from launch values, so the host works it out, and every iteration has the
  // same.
  Nodes work;
  for (int axis = 0; axis < rank; ++axis) {
    Node* extent = threads.shape[axis];
    Node* most = bounded ? graph.integer(extent->range.high) : passes::upper_bound(extent);
    if (!most) most = graph.integer(std::min(extent->range.high, kMaxExtent));
    work.push_back(ordered >> axis & 1 ? graph.integer(1)
                                       : ceildiv(most, graph.integer(pack_along(axis))));
  }
  const Nodes bits =
      bits_per_axis(work, std::any_of(nests.begin(), nests.end(), [&](const Node* nest) {
                      return any_fold(nest) && passes::moving_axes(any_fold(nest)) >> (rank - 1);
                    }));

  threads.axes.resize(rank);
  Node* shift = graph.integer(0);
  int64_t points = bounded ? threads.pack : 0;
  for (int axis = rank; axis-- > 0;) {
    Node* lanes = compute(Op::Shl, {graph.integer(1), bits[axis]});
    Node* lane = compute(Op::And, {compute(Op::Shr, {thread, shift}), add(lanes, -1)});
    Node* stride = mul(lanes, pack_along(axis));
    const int64_t steps = bounded ? std::max<int64_t>(threads.shape[axis]->range.high - 1, 0) /
                                            stride->value().integer +
                                        1
                                  : 0;
    threads.axes[axis] = {mul(lane, pack_along(axis)), stride,
                          compute(Op::Shl, {add(lanes, -1), shift}), steps};
    shift = add(shift, bits[axis]);
    points *= steps;
  }
  threads.active = less(thread, compute(Op::Shl, {graph.integer(1), shift}));
  threads.points = points <= kMostFixedPoints ? points : 0;
  return threads;
}

}  // namespace

ThreadLayouts::ThreadLayouts(const Block& body, Node* thread) {
  std::map<Key, Nodes> groups;
  walk(body, [&](Node* node) {
    if (node->op == Op::Nest && node->rank() > 0) groups[key_of(node)].push_back(node);
  });
  for (const auto& group : groups) layouts_.emplace(group.first, layout_for(group.second, thread));
}

const ThreadLayout& ThreadLayouts::of(const Node* nest) const { return layouts_.at(key_of(nest)); }

ThreadLayouts::Key ThreadLayouts::key_of(const Node* nest) {
  Key key;
  for (const Node* extent : nest->shape) key.push_back(extent->id);
  key.push_back(ordered_axes(nest));
  return key;
}

}  // namespace tilewright::cuda
