#pragma once

// The graph that RNN-T, TDT and multi-blank share. In cell (t, u), t frames have been read and u
// labels emitted. A path leads from (0, 0) to (T, U); the losses differ only in their arcs.

#include <array>
#include <limits>
#include <optional>

#include "tilewright/tilewright.h"

namespace tilewright::ops::transducer {

using MaybeTensor = std::optional<Tensor>;

inline constexpr double kImpossible = -std::numeric_limits<double>::infinity();

/// The arcs that leave a cell by emitting a blank, or those that emit the next label. `slots` and
/// `frames` are scalars if there is one such arc, and otherwise vectors. Values computed from them
/// then have a first axis for the arcs, so a kernel's size does not depend on their number.
struct Arcs {
  Tile slots;   ///< Each arc's index along the second axis of `weights`.
  Tile frames;  ///< How many frames each arc advances.
  int labels;   ///< 0 for blanks, or 1.

  Tile diagonals() const { return frames + labels; }
  bool several() const { return slots.rank() > 0; }
};

/// The arcs that emit a blank, and then the arcs that emit a label.
using Topology = std::array<Arcs, 2>;
Topology topology_of(const MaybeTensor& durations, const MaybeTensor& big_blanks);

/// Turns a vector into a column, so that it broadcasts along rows. A scalar stays a scalar.
inline Tile column(const Tile& x) { return x.rank() == 0 ? x : x(all, new_axis); }

/// Sums a tile of (arcs, cells) over the arcs. With a single arc, the tile is only (cells).
inline Tile sum_of_arcs(const Tile& x) { return x.rank() == 1 ? x : sum(x, 0); }

/// exp(x), or 0 where products with it would be subnormal, which is very slow on some processors.
/// It is capped at 1, since rounding can leave x far above 0 when a cost is huge.
Tile probability(const Tile& x);

/// One sample's cells. The cells of a diagonal, where t + u is the same, are independent.
class Lattice {
 public:
  /// `stored` is any tensor that is stored by diagonals; only its shape is used.
  Lattice(const Tensor& sizes, const Tile& sample, const Tensor& stored);

  /// The row in which a diagonal is stored. Diagonals that share a row never share a column, so no
  /// memory is wasted, however U compares with T.
  Tile row(const Tile& diagonal) const { return diagonal % rows_; }

  /// The index of the cells `u` of a diagonal, or of several. A row has a spare column at each end,
  /// so that neighbours can be loaded without a mask.
  Indices at(const Tile& diagonal, const Span& u) const { return {sample, row(diagonal), u + 1}; }
  Indices at(const Arcs& arcs, const Tile& diagonal, const Span& u) const {
    return {sample, arcs.slots, row(diagonal), u + 1};
  }

  /// The index of the arcs that leave the cells (t, u), where the two broadcast together.
  Indices leaving(const Arcs& arcs, const Tile& t, const Tile& u) const {
    return {sample, column(arcs.slots), row(t + u), u + 1};
  }
  Indices in_frame(const Arcs& arcs, const Tile& t, const Span& u) const {
    return leaving(arcs, t, u.index());
  }

  /// The probability that the path visits each of the cells `u` of frame `t`.
  Tile occupancy(const Tensor& posteriors, const Topology& topology, const Tile& t,
                 const Span& u) const;

  /// The index of the end, (T, U).
  Indices end() const { return {sample, row(last_diagonal()), labels + 1}; }
  Tile last_diagonal() const { return frames + labels; }

  /// How many cells frame `t` has: none if it is padding.
  Tile width(const Tile& t) const { return where(t < frames, labels + 1, 0); }

  /// The column at which the window of frame `t` starts. Without `ranges`, it is the whole frame.
  Tile window_start(const MaybeTensor& ranges, const Tile& t) const;

  /// What a label gains at frame `t` for each unit of the delay penalty.
  Tile earliness(const Tile& t) const { return (frames - 1) / 2 - t; }

  /// The columns that a diagonal crosses.
  Span columns(const Tile& diagonal) const;

  /// Whether each arc starts inside the lattice, and either stays inside or is a blank that lands
  /// exactly on the end.
  Tile admits(const Arcs& arcs, const Tile& diagonal, const Span& u) const;

  const Tile sample;
  const Tile frames;
  const Tile labels;

 private:
  Tile rows_;
};

/// The first `count` indices of `span`, or as many as it has.
Span head(const Span& span, const Tile& count);

/// `span` without the indices at its ends where `unwanted` holds.
Span trimmed(const Span& span, const Tile& unwanted);

/// How many cells of `row` numbers each make a tile that fits the first-level cache.
Tile cells_per_tile(const Tile& row);

}  // namespace tilewright::ops::transducer
