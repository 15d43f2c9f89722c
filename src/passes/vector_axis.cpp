// A nest is vectorised along the axis in which its memory is contiguous. The generator transposes
// what is read in another order, so the memory that is written decides.

#include <algorithm>

#include "ir/arith.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr int64_t kFewLanes = 4;

/// Whether a vector along an axis of this extent may be mostly empty, however large the tensors.
bool may_be_narrow(const Node* extent) {
  if (extent->op == Op::Size) return extent->index()->step()->range.low <= kFewLanes;
  return extent->range.high <= kFewLanes;
}

}  // namespace

int choose_vector_axis(const Nodes& extents, const Node& sink) {
  const int last = static_cast<int>(extents.size()) - 1;
  const bool writes = sink.op == Op::Write;
  // These are defined by the order of their points.
  if (last < 1 || sink.op == Op::Check || (writes && !sink.get<attr::Write>().distinct))
    return last;

  const Nodes axes = nest_axes(*extents[0]->graph, extents.size());
  std::vector<int> votes(axes.size());
  const auto vote = [&](const Node* access, int weight) {
    const auto moves = [&](const Node* axis) { return varies_with(access->offset(), axis); };
    if (std::ranges::count_if(axes, moves) < 2) return;  // any order suits a vector
    for (size_t i = 0; i < axes.size(); ++i)
      votes[i] += weight * has_slope(access->offset(), axes[i], 1);
  };
  for (Node* operand : sink.args)
    walk_uses(operand, Op::Read, [&](const Node* read) { vote(read, 1); });
  if (writes) vote(&sink, 1 << 16);

  // Only pairs can be interleaved as they are stored.
  const bool last_is_too_short = extents[last]->range.high <= (writes ? 2 : kFewLanes);
  int best = last;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (may_be_narrow(extents[axis])) continue;
    if (votes[axis] > votes[best] || (best == last && last_is_too_short)) best = axis;
  }
  return best;
}

}  // namespace tilewright::passes
