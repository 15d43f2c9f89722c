#pragma once

// Between logits and arcs, for a few cells of one frame. The losses and the joint share this.

#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {

/// Where a row of numbers for each cell lies: at `tensor[outer..., rows, :]`.
struct Rows {
  Tensor tensor;
  Indices outer;
  Span rows;

  Indices at(const Index& row, const Index& column) const;
};

/// The cells (t, u) of a lattice, and their logits. These have one softmax, or head, for the tokens,
/// and in TDT a second for the durations. An arc uses one class of each.
class Cells {
 public:
  /// What is the same for all cells.
  struct Layer {
    Tensor labels;
    MaybeTensor durations;
    MaybeTensor big_blanks;
    Tile blank;
    MaybeTensor normalisers;  ///< Absent if the logits are log-probabilities already.
    MaybeTensor bias = {};    ///< Yet to be added to the logits.
  };

  Cells(Layer layer, Lattice lattice, Tile t, Span u, Rows logits);

  /// Writes the normalisers, and each arc's log-probability less `sigma`.
  void score(const Tile& sigma, const Tensor& weights) const;

  /// Writes `scale` times the cost's gradient to `out`, which may be the logits themselves.
  void differentiate(const Tensor& flows, const Tile& fastemit_lambda, const Tile& bound,
                     const Tile& scale, const Rows& out) const;

 private:
  /// Some arcs that use one class of a head: the same in all cells, or one for each.
  struct Use {
    Tile choice;
    std::vector<int> arcs;
  };

  struct Head {
    Span classes;
    std::vector<Use> uses;
  };

  std::vector<Head> heads() const;
  Tile logits_at(const Index& row, const Index& classes) const;
  Indices normaliser(size_t position) const { return {lattice_.sample, position, t_, u_}; }

  Layer layer_;
  Lattice lattice_;
  Tile t_;
  Span u_;
  Rows logits_;
  std::vector<Arc> arcs_;
};

}  // namespace tilewright::ops::transducer
