#include "backends/cuda/thread_layout.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/accesses.h"
#include "passes/bounds.h"

namespace tilewright::cuda {
namespace {

using namespace ir;

constexpr int kWarpBits = std::countr_zero(unsigned{kWarp});
constexpr int kAccessBytes = 16;
constexpr int kLongestPack = 8;
constexpr int64_t kMostFixedPoints = 32;  // for each thread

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
Node* bits_for(Node* work, int thread_bits) {
  Node* bits = work->graph->integer(0);
  for (int bit = 0; bit < thread_bits; ++bit)
    bits = add(bits, cast(less(work->graph->integer(1 << bit), work), DType::Int64));
  return bits;
}

/// The last axis gets up to a warp of threads, the other axes as many as they can use, and the last
/// axis any that remain. So a row that fits in a warp is reduced without shared memory. If columns
/// are reduced, the last axis is served in full first.
Nodes bits_per_axis(const Nodes& work, int thread_bits, bool reduces_columns) {
  Graph& graph = *work[0]->graph;
  Nodes bits(work.size());
  Node* wanted = bits_for(work.back(), thread_bits);
  bits.back() = reduces_columns ? wanted : min(wanted, kWarpBits);
  Node* spare = sub(graph.integer(thread_bits), bits.back());
  for (size_t axis = work.size() - 1; axis-- > 0;) {
    bits[axis] = min(bits_for(work[axis], thread_bits), spare);
    spare = sub(spare, bits[axis]);
  }
  bits.back() = min(wanted, add(bits.back(), spare));
  return bits;
}

}  // namespace

int64_t ThreadLayout::points() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.steps * axis.pack;
  return count;
}

bool ThreadLayout::covers(const Nodes& shape) const {
  return is_fixed() && std::ranges::equal(axes, shape, [](const Axis& axis, const Node* extent) {
           return extent->range.high <= axis.reach;
         });
}

ThreadLayout ThreadLayout::projected(unsigned kept) const {
  ThreadLayout part = {{}, active, replicas};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (kept >> axis & 1) {
      part.axes.push_back(axes[axis]);
    } else {
      part.replicas |= static_cast<int>(axes[axis].bits->value().integer);
    }
  }
  return part;
}

unsigned ordered_axes(const Node* nest) {
  const Node* sink = nest->blocks[0].nodes[0];  // a scatter is alone in its nest
  if (!passes::scatters(sink)) return 0;
  unsigned axes = all_axes(nest);
  for (const int axis : sink->get<attr::Write>().separating_axes) axes &= ~(1U << axis);
  return axes;
}

double most_points(const Node* nest) {
  double volume = 1;
  for (const Node* extent : nest->shape) volume *= std::max<double>(extent->range.high, 1);
  return volume;
}

ThreadLayout coalesced_layout(const Nodes& nests, Node* thread) {
  Graph& graph = *thread->graph;
  const int64_t threads = thread->stop()->value().integer;
  const Nodes& shape = nests[0]->shape;
  const int rank = nests[0]->rank();
  const unsigned ordered = ordered_axes(nests[0]);
  const bool bounded = most_points(nests[0]) <= static_cast<double>(kMostFixedPoints * threads);
  ThreadLayout layout = {std::vector<ThreadLayout::Axis>(rank)};
  layout.axes.back().pack = pack_for(nests);

  // The layout follows from launch values, so the host works it out, and every iteration has the
  // same.
  Nodes work;
  for (int axis = 0; axis < rank; ++axis) {
    Node* extent = shape[axis];
    Node* most = bounded ? graph.integer(extent->range.high) : passes::upper_bound(extent);
    if (!most) most = graph.integer(std::min(extent->range.high, kMaxExtent));
    work.push_back(ordered >> axis & 1 ? graph.integer(1) : ceildiv(most, layout.axes[axis].pack));
  }
  const bool reduces_columns = std::ranges::any_of(nests, [&](const Node* nest) {
    return any_fold(nest) && passes::moving_axes(any_fold(nest)) >> (rank - 1);
  });
  const Nodes bits = bits_per_axis(work, std::countr_zero<uint64_t>(threads), reduces_columns);

  Node* shift = graph.integer(0);
  for (int axis = rank; axis-- > 0;) {
    ThreadLayout::Axis& along = layout.axes[axis];
    Node* lanes = compute(Op::Shl, {graph.integer(1), bits[axis]});
    along.first =
        mul(compute(Op::And, {compute(Op::Shr, {thread, shift}), add(lanes, -1)}), along.pack);
    along.stride = mul(lanes, along.pack);
    along.bits = compute(Op::Shl, {add(lanes, -1), shift});
    shift = add(shift, bits[axis]);
    if (!bounded) continue;
    along.steps =
        std::max<int64_t>(shape[axis]->range.high - 1, 0) / along.stride->value().integer + 1;
    along.reach = along.steps * along.stride->value().integer;
  }
  layout.active = less(thread, compute(Op::Shl, {graph.integer(1), shift}));
  if (layout.points() > kMostFixedPoints) {
    for (ThreadLayout::Axis& along : layout.axes) along.steps = along.reach = 0;
  }
  return layout;
}

}  // namespace tilewright::cuda
