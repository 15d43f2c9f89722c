#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int64_t kPastAnyEnd = int64_t{1} << 32;

Tile entry(const Tensor& table, const Indices& index, const Tile& most) {
  return clamp(load(table, index).to(DType::Int64), 0, most);
}

int length_of(const MaybeTensor& table) {
  return table ? static_cast<int>(specialize(table->shape(0))) : 0;
}

}  // namespace

std::vector<Arc> arcs_of(const MaybeTensor& durations, const MaybeTensor& big_blanks) {
  std::vector<Arc> blanks;
  std::vector<Arc> emissions;
  for (int i = 0; i < length_of(durations); ++i) {
    const Tile frames = entry(*durations, {i}, kPastAnyEnd);
    blanks.push_back({where(frames == 0, kPastAnyEnd, frames), 0, 0, i});  // a blank must move on
    emissions.push_back({frames, 1, 0, i});
  }
  if (!durations) {
    blanks.push_back({1, 0, 0});
    for (int i = 0; i < length_of(big_blanks); ++i)
      blanks.push_back({entry(*big_blanks, {i}, kPastAnyEnd), 0, i + 1});
    emissions.push_back({0, 1, 0});
  }
  blanks.insert(blanks.end(), emissions.begin(), emissions.end());
  return blanks;
}

Lattice::Lattice(const Tensor& sizes, const Tile& sample, const Tensor& stored)
    : sample(sample),
      frames(entry(sizes, {sample, 0}, stored.shape(-2) - 1)),
      labels(entry(sizes, {sample, 1}, stored.shape(-1) - 1)),
      rows_(stored.shape(-2)) {}

std::vector<Tile> Lattice::load_arcs(const Tensor& from, size_t arcs, const Tile& t,
                                     const Span& u) const {
  const Tile rows = row(t + u.index());
  std::vector<Tile> values;
  for (size_t i = 0; i < arcs; ++i) values.push_back(from(sample, i, rows, u.index()));
  return values;
}

void Lattice::store_arcs(const Tensor& to, const std::vector<Tile>& arcs, const Tile& t,
                         const Span& u) const {
  const Tile rows = row(t + u.index());
  for (size_t i = 0; i < arcs.size(); ++i) to(sample, i, rows, u.index()) = arcs[i];
}

Span Lattice::columns(const Tile& diagonal) const {
  return {clamp(diagonal - frames + 1, 0, labels), minimum(diagonal, labels) + 1};
}

Tile Lattice::admits(const Arc& arc, const Tile& diagonal, const Tile& u) const {
  const Tile starts_inside = (u >= 0) & (u <= diagonal);
  const Tile overshoot = diagonal + arc.frames - frames;  // t + frames - T, at u = 0
  if (arc.labels > 0) return starts_inside & (u > overshoot) & (u < labels);
  return starts_inside & (u > overshoot - (overshoot == labels));
}

Span head(const Span& span, const Tile& count) {
  return Span(0, minimum(count, span.size())) + span.start();
}

Tile cells_per_tile(const Tile& row) { return clamp(floor_divide(8192, maximum(row, 1)), 1, 64); }

}  // namespace tilewright::ops::transducer
