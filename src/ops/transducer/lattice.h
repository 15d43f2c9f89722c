#pragma once

// The one graph behind RNN-T, TDT and multi-blank. In cell (t, u), t frames are used up and u
// labels are emitted. A path leads from (0, 0) to (T, U); the losses differ only in their arcs.

#include <array>
#include <limits>
#include <optional>

#include "tilewright/tilewright.h"

namespace tilewright::ops::transducer {

using MaybeTensor = std::optional<Tensor>;

inline constexpr double kImpossible = -std::numeric_limits<double>::infinity();

/// Ways to leave a cell that all emit a blank, or all the next label. What is said of them is a
/// scalar if there is only one, and otherwise has a first axis for the arcs: so the size of a
/// kernel does not depend on their number.
struct Arcs {
  Tile slots;   ///< Where their weights are stored.
  Tile frames;  ///< How far they advance.
  int labels;   ///< 0 for blanks, or 1.

  Tile diagonals() const { return frames + labels; }
  bool several() const { return slots.rank() > 0; }
};

/// The blanks, and then the arcs that emit a label.
using Topology = std::array<Arcs, 2>;
Topology topology_of(const MaybeTensor& durations, const MaybeTensor& big_blanks);

/// A vector as a column, which broadcasts along rows. A scalar already does.
inline Tile column(const Tile& x) { return x.rank() == 0 ? x : x(all, new_axis); }

/// The sum over arcs of a value for each arc and cell.
inline Tile sum_of_arcs(const Tile& x) { return x.rank() == 1 ? x : sum(x, 0); }

/// One sample's cells. Those of a diagonal, where t + u is the same, do not depend on each other.
class Lattice {
 public:
  /// `stored` is any of the tensors that are stored by diagonals.
  Lattice(const Tensor& sizes, const Tile& sample, const Tensor& stored);

  /// Where a diagonal is stored. Those that share a row never share a column, so no room is wasted,
  /// however U compares with T.
  Tile row(const Tile& diagonal) const { return diagonal % rows_; }

  /// The index of the cells `u` of a diagonal, or of several. A row has a spare column at each end,
  /// so that neighbours can be loaded without a mask.
  Indices at(const Tile& diagonal, const Span& u) const { return {sample, row(diagonal), u + 1}; }
  Indices at(const Arcs& arcs, const Tile& diagonal, const Span& u) const {
    return {sample, arcs.slots, row(diagonal), u + 1};
  }

  /// The index of the arcs that leave the cells `u` of frame `t`.
  Indices in_frame(const Arcs& arcs, const Tile& t, const Span& u) const {
    return {sample, column(arcs.slots), row(t + u.index()), (u + 1).index()};
  }

  /// The index of the end, (T, U).
  Indices end() const { return {sample, row(last_diagonal()), labels + 1}; }
  Tile last_diagonal() const { return frames + labels; }

  /// How many cells frame `t` has.
  Tile width(const Tile& t) const { return where(t < frames, labels + 1, 0); }

  /// The columns that a diagonal crosses.
  Span columns(const Tile& diagonal) const;

  /// Whether each arc leads from one of these cells to another, or is a blank that lands on the
  /// end.
  Tile admits(const Arcs& arcs, const Tile& diagonal, const Span& u) const;

  const Tile sample;
  const Tile frames;
  const Tile labels;

 private:
  Tile rows_;
};

/// The first `count` indices of `span`, or as many as it has.
Span head(const Span& span, const Tile& count);

/// How many cells make a tile that stays in the nearest cache, at `row` numbers a cell.
Tile cells_per_tile(const Tile& row);

}  // namespace tilewright::ops::transducer
