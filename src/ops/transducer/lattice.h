#pragma once

// The one graph behind RNN-T, TDT and multi-blank. In cell (t, u), t frames are used up and u labels
// are emitted. A path leads from (0, 0) to (T, U); the losses differ only in their arcs.

#include <limits>
#include <optional>
#include <vector>

#include "tilewright/tilewright.h"

namespace tilewright::ops::transducer {

using MaybeTensor = std::optional<Tensor>;

inline constexpr double kImpossible = -std::numeric_limits<double>::infinity();

/// One way to leave a cell.
struct Arc {
  Tile frames;
  int labels;        ///< 1 if it emits the next label, and 0 if a blank.
  int below_blank;   ///< For a blank, how far below the ordinary one its class is.
  int duration = 0;  ///< In TDT, which duration logit it uses.

  Tile diagonals() const { return frames + labels; }
};

/// Blanks come first.
std::vector<Arc> arcs_of(const MaybeTensor& durations, const MaybeTensor& big_blanks);

/// One sample's cells. Those of a diagonal, where t + u is the same, do not depend on each other.
class Lattice {
 public:
  /// `stored` is any of the tensors that are stored by diagonals.
  Lattice(const Tensor& sizes, const Tile& sample, const Tensor& stored);

  /// Where a diagonal is stored; a cell keeps its column u. Diagonals that share a row never share
  /// a column, so no room is wasted, however U compares with T.
  Tile row(const Tile& diagonal) const { return diagonal % rows_; }

  /// For the cells (t, u), one tile for each arc.
  std::vector<Tile> load_arcs(const Tensor& from, size_t arcs, const Tile& t, const Span& u) const;
  void store_arcs(const Tensor& to, const std::vector<Tile>& arcs, const Tile& t,
                  const Span& u) const;

  /// The index of the end, (T, U).
  Indices end() const { return {sample, row(last_diagonal()), labels}; }
  Tile last_diagonal() const { return frames + labels; }

  /// How many cells frame `t` has.
  Tile width(const Tile& t) const { return where(t < frames, labels + 1, 0); }

  /// The columns that a diagonal crosses.
  Span columns(const Tile& diagonal) const;

  /// Whether `arc` leads from a cell to another, or is a blank that lands on the end.
  Tile admits(const Arc& arc, const Tile& diagonal, const Tile& u) const;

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
