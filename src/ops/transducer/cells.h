#pragma once

// Turns logits into arc weights, and arc posteriors into the logits' gradient, for a few cells of
// one frame. The losses and the joint share this code.

#include <vector>

#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {

/// The part of a tensor that has one row of classes for each cell: `tensor[outer..., rows, :]`.
struct CellRows {
  Tensor tensor;
  Indices outer;
  Span rows;

  Indices at(const Index& row, const Index& classes) const;
};

/// The cells (t, u) of a lattice, and their logits. The logits have one softmax, or head, for the
/// tokens, and in TDT a second for the durations. An arc uses one class of each head.
class Cells {
 public:
  /// The inputs that all cells share.
  struct Layer {
    Tensor labels;
    MaybeTensor durations;
    MaybeTensor big_blanks;
    MaybeTensor ranges;
    Tile blank;
    MaybeTensor normalisers;  ///< Absent if the logits are log-probabilities already.
    MaybeTensor bias = {};    ///< If present, it is added to the logits as they are read.
  };

  Cells(Layer layer, Lattice lattice, const Tile& t, Span u, CellRows logits);

  /// Writes the normalisers, and each arc's log-probability with the two penalties.
  void score(const Tile& sigma, const Tile& delay_penalty, const Tensor& weights) const;

  /// Writes `scale` times the cost's gradient to `out`, which may be the logits themselves.
  void differentiate(const Tensor& posteriors, const Tile& fastemit_lambda, const Tile& bound,
                     const Tile& scale, const CellRows& out) const;

 private:
  /// The classes of each softmax.
  std::vector<Span> heads() const;

  /// The blank's class, or a column with the big blanks' too.
  Tile blank_tokens() const;

  Tile logits_at(const Index& row, const Index& classes) const;
  Indices normaliser(int head, int part) const {
    return {lattice_.sample, 2 * head + part, t_, in_window_};
  }

  /// Each cell's `occupancy` times the probabilities of some classes of a head.
  Tile expected(int head, const Index& row, const Index& classes, const Tile& occupancy) const;

  Layer layer_;
  Lattice lattice_;
  Tile t_;
  Span u_;
  Span in_window_;  ///< The same cells, counted from the start of the frame's window.
  CellRows logits_;
  Topology topology_;
};

}  // namespace tilewright::ops::transducer
