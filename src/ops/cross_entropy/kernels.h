#pragma once

// The kernels of the fused head, which driver.h launches. A row is *kept* unless its target is
// ignored. The kept rows, in order, go through in blocks. The kernels pass on these tensors:
//
//   rows      (N) int64              the kept rows' indices, followed by unused entries
//   summary   (3) int64              how many are kept; the first bad row, or N; and its target
//   divisors  (2) float64            of a row's cross-entropy, and of its z-loss
//   partials  (4, chunks, block)     what each chunk of classes adds to a row's softmax
//   terms     (4, block)             what the logits' gradient needs to know of a row
//
// A kernel uses the structs below with their default types, and a driver with the host's types.

#include <optional>

#include "ops/parameter_structs.h"

namespace tilewright::ops::cross_entropy {

inline constexpr int64_t kPartials = 4;
inline constexpr int64_t kTerms = 4;

template <class Array = Tensor>
struct Targets {
  Array target;
  std::optional<Array> class_weights;
  TILEWRIGHT_PARAMETERS(target, class_weights)
};

/// A block's row i is the batch's row `rows[first_row + i]`.
template <class Array = Tensor, class Integer = Tile>
struct KeptRows {
  Array rows;
  Integer first_row;
  TILEWRIGHT_PARAMETERS(rows, first_row)
};

/// Defines a block's logits from its `products`. A `softcap` of 0 is none.
template <class Array = Tensor, class Real = Tile>
struct Logits {
  Array products;
  std::optional<Array> bias;
  Real scale, softcap;
  TILEWRIGHT_PARAMETERS(products, bias, scale, softcap)
};

template <class Array = Tensor, class Real = Tile>
struct Objective {
  Array divisors;
  Real smoothing, z_loss;
  TILEWRIGHT_PARAMETERS(divisors, smoothing, z_loss)
};

/// The rows and classes of one parallel iteration.
struct Chunking {
  int64_t tile_rows, chunk;
  TILEWRIGHT_PARAMETERS(tile_rows, chunk)
};

/// Writes `rows`, `summary` and `divisors`.
const Kernel& select_rows();

/// Zeroes the rows' losses.
const Kernel& clear();

/// Copies a block's rows out of the input.
const Kernel& gather_rows();

/// Writes the losses of a block's rows, and `terms`.
const Kernel& score();

/// Overwrites a block's products with their gradient.
const Kernel& differentiate();

/// Adds a block to its rows of the input's gradient.
const Kernel& scatter_rows();

/// Adds up the rows' losses.
const Kernel& total();

}  // namespace tilewright::ops::cross_entropy
