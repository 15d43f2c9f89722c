#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int64_t kPastAnyEnd = int64_t{1} << 32;

Tile entry(const Tensor& table, const Indices& index, const Tile& most) {
  return clamp(load(table, index).to(DType::Int64), 0, most);
}

}  // namespace

Topology topology_of(const MaybeTensor& durations, const MaybeTensor& big_blanks) {
  if (durations) {
    const Span slots(0, durations->shape(0));
    const Tile frames = entry(*durations, {all}, kPastAnyEnd);
    // A blank must advance, so a blank of 0 frames is given a duration that no sample can hold.
    return {{{slots.index(), where(frames == 0, kPastAnyEnd, frames), 0},
             {(slots + slots.size()).index(), frames, 1}}};
  }
  if (!big_blanks) return {{{0, 1, 0}, {1, 0, 1}}};
  const Tile slots = arange(big_blanks->shape(0) + 1);
  const Tile frames =
      where(slots == 0, 1, entry(*big_blanks, {maximum(slots - 1, 0)}, kPastAnyEnd));
  return {{{slots, frames, 0}, {slots.shape(0), 0, 1}}};
}

Tile probability(const Tile& x) {
  const double least = x.dtype() == DType::Float64 ? -600 : -70;
  return where(x < least, 0, exp(clamp(x, least, 0)));
}

Lattice::Lattice(const Tensor& sizes, const Tile& sample, const Tensor& stored)
    : sample(sample),
      frames(entry(sizes, {sample, 0}, stored.shape(-2) - 1)),
      labels(entry(sizes, {sample, 1}, maximum(stored.shape(-1) - 3, 0))),
      rows_(stored.shape(-2)) {}

Tile Lattice::window_start(const MaybeTensor& ranges, const Tile& t) const {
  return ranges ? entry(*ranges, {sample, t, 0}, labels + 1) : 0;
}

Tile Lattice::occupancy(const Tensor& posteriors, const Topology& topology, const Tile& t,
                        const Span& u) const {
  return sum_of_arcs(load(posteriors, in_frame(topology[0], t, u))) +
         sum_of_arcs(load(posteriors, in_frame(topology[1], t, u)));
}

Span Lattice::columns(const Tile& diagonal) const {
  return {clamp(diagonal - frames + 1, 0, labels), minimum(diagonal, labels) + 1};
}

Tile Lattice::admits(const Arcs& arcs, const Tile& diagonal, const Span& u) const {
  const Tile landing = diagonal + arcs.frames - frames;  // the column whose arc reaches frame T
  const Tile first = arcs.labels > 0 ? landing + 1 : landing + (landing != labels);
  const Tile last = minimum(diagonal, labels - arcs.labels);
  return (u.index() >= column(maximum(first, 0))) & (u.index() <= column(last));
}

Span head(const Span& span, const Tile& count) {
  return Span(0, minimum(count, span.size())) + span.start();
}

Span trimmed(const Span& span, const Tile& unwanted) {
  const Tile i = arange(span.size());
  const Tile stop = clamp(max(where(unwanted, 0, i + 1)), 0, span.size());
  const Tile first = clamp(min(where(unwanted, span.size(), i)), 0, stop);
  return head(span + first, stop - first);
}

Tile cells_per_tile(const Tile& row) { return clamp(floor_divide(8192, maximum(row, 1)), 1, 64); }

}  // namespace tilewright::ops::transducer
