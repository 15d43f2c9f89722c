#pragma once

// The kernels of the transducer losses. lattice_driver.h and joint_driver.h launch them.
// For B samples padded to T frames and U labels, they pass these tensors to each other:
//
//   sizes        (B, 2) int32                each sample's T and U; both 0 if the sample is invalid
//   labels       (B, U + 1) int32            the label that leaves each column of the lattice
//   normalisers  (B, 2 softmaxes, T, S)      each softmax's largest logit and its sum
//   weights      (B, arcs, T + 1, U + 3)     each arc's log-probability
//   alpha, beta  (B, T + 1, U + 3) float64   log-probabilities from the start, and to the end
//   posteriors   as weights                  the probability that the path takes each arc
//   scales       (B)                         each cost's gradient; 0 if the sample has no path
//
// The tensors of T + 1 rows are stored by diagonals: see Lattice::at. `durations` (TDT) and
// `big_blanks` (multi-blank) are integer vectors, or None. `ranges` (B, T, S) holds the columns of
// each frame's window, outside which arcs are impossible. If it is None, S is U + 1.
//
// A kernel uses the structs below with their default types, and a driver with the host's types.

#include "ops/parameter_structs.h"
#include "tilewright/memory.h"
#include "tilewright/transducer.h"

namespace tilewright::ops::transducer {

/// Checks the options against the number of classes, and returns the blank's class.
int64_t checked_blank(const TransducerOptions& options, int64_t classes);

/// A batch's labels and lengths, and the sizes that they must fit.
template <class Array = Tensor, class Integer = Tile>
struct Samples {
  Array targets, logit_lengths, target_lengths;
  std::optional<Array> ranges;
  std::optional<Array> boundary;  ///< (B, 4), if the lengths are two columns of k2's `boundary`.
  Integer frames, columns, tokens, blank, big_blanks;
  TILEWRIGHT_PARAMETERS(targets, logit_lengths, target_lengths, ranges, boundary, frames, columns,
                        tokens, blank, big_blanks)
};

/// Writes `sizes` and `labels`. It never fails, so the host need not wait for a GPU.
const Kernel& load_samples();

/// Fails, with the reason, if `load_samples` would find a sample invalid.
const Kernel& refuse_bad_samples();

/// Fails unless every row of `boundary` fits `frames` and `columns`. It is part of a kernel.
void require_boundary(const Tensor& boundary, const Tile& frames, const Tile& columns);

/// Makes every arc of `weights` impossible.
const Kernel& forbid_arcs();

/// From logits to `normalisers` and `weights`. Without normalisers, logits are log-probabilities.
const Kernel& score();

/// From `weights` to `alpha` and the costs.
const Kernel& sweep_forward();

/// From `weights`, `alpha` and the costs' gradients, which are 1 if absent, to `beta`, `posteriors`
/// and `scales`.
const Kernel& sweep_backward();

/// From `posteriors` to the gradient of the logits.
const Kernel& gradient();

/// From `weights` to the best path's frames and log-probability.
const Kernel& align();

/// Takes one step of greedy decoding in some samples: see greedy.cpp.
const Kernel& greedy_step();

// The joint computes one run of consecutive cells in each frame. The cells of all runs, in order,
// are the rows of a matrix that is too large to store, so each kernel gets one block of its rows.

/// Which cells the rows of a block belong to. Frames are numbered through the whole padded batch.
template <class Array = Tensor, class Integer = Tile>
struct BlockPosition {
  Array firsts;   ///< (B T): the column at which each frame's run starts.
  Array offsets;  ///< (B T + 1): the row at which each frame's run starts.
  Integer first_row, first_frame, stop_frame;
  TILEWRIGHT_PARAMETERS(firsts, offsets, first_row, first_frame, stop_frame)
};

/// Defines the hidden values: dropout(activation(encoder + predictor)).
template <class Array = Tensor, class Integer = Tile, class Real = Tile>
struct HiddenLayer {
  Array encoder, predictor;
  JointActivation activation;
  Real dropout;
  Integer seed;
  TILEWRIGHT_PARAMETERS(encoder, predictor, activation, dropout, seed)
};

/// A block of logits to which `bias` has yet to be added, and which arcs its classes stand for.
template <class Array = Tensor, class Integer = Tile>
struct BlockLogits {
  Array logits, bias, sizes, labels;
  std::optional<Array> durations, big_blanks, ranges;
  Integer blank;
  TILEWRIGHT_PARAMETERS(logits, bias, sizes, labels, durations, big_blanks, ranges, blank)
};

/// Writes `firsts` and the runs' lengths. The runs cover all cells of the windows that are not
/// padding or, given `scales`, the cells that need a gradient.
const Kernel& choose_runs();

/// Writes a block of hidden values.
const Kernel& activate();

/// As `score`, for a block.
const Kernel& score_block();

/// As `gradient`, for a block, whose logits it overwrites.
const Kernel& gradient_block();

/// Adds to the encoder's and the predictor's gradients, and overwrites that of the hidden values.
const Kernel& activate_backward();

}  // namespace tilewright::ops::transducer
