#pragma once

// The steps of a transducer loss. Its costs are screen, score and sweep_forward; its gradient is
// sweep_backward and gradient. For B samples padded to T frames and U labels, they hand on:
//
//   sizes        (B, 2) int32            each sample's T and U; both 0 if it is bad
//   labels       (B, U + 1) int32        the label that leaves each column of the lattice
//   normalisers  (B, 2 heads, T, U + 1)  each softmax's largest logit and its sum
//   weights      (B, arcs, T + 1, U + 3) each arc's log-probability
//   alpha, beta  (B, T + 1, U + 3)       float64 log-probabilities from the start, and to the end
//   flows        as weights              the probability that the path takes each arc
//   scales       (B)                     each cost's gradient; 0 if there is no path
//
// The tensors of T + 1 rows are stored by diagonals: see Lattice::at. `durations` (TDT) and
// `big_blanks` (multi-blank) are integer vectors, or None.

#include "tilewright/kernel.h"
#include "tilewright/transducer.h"

namespace tilewright::ops::transducer {

/// The class of the blank, once the options are found to make sense with this many classes.
int64_t checked_blank(const TransducerOptions& options, int64_t classes);

/// How many kinds of arc leave a cell, given how many durations and big blanks there are.
constexpr int64_t arc_count(int64_t durations, int64_t big_blanks) {
  return durations > 0 ? 2 * durations : 2 + big_blanks;
}

/// Writes `sizes` and `labels`. It never fails, so that a device need not be waited for.
const Kernel& screen();

/// Fails with the reason if `screen` finds a sample bad.
const Kernel& refuse_bad_samples();

/// From logits to `normalisers` and `weights`. Without normalisers, logits are log-probabilities.
const Kernel& score();

/// From `weights` to `alpha` and the costs.
const Kernel& sweep_forward();

/// From `weights`, `alpha` and the costs' gradients to `beta`, `flows` and `scales`.
const Kernel& sweep_backward();

/// From `flows` to the gradient of the logits.
const Kernel& gradient();

/// From `weights` to the best path's frames and log-probability.
const Kernel& align();

// The joint works on one run of cells in each frame. Laid end to end, the runs are the rows of a
// matrix that is too large to make, so each of these kernels gets one block of its rows.
//
//   firsts   (B T)      the column at which each frame's run starts
//   offsets  (B T + 1)  the row at which it starts

enum class Activation { Relu, Tanh, Sigmoid };

/// Writes `firsts` and the runs' lengths: all real cells, or those that `flows` and `scales` need.
const Kernel& choose_runs();

/// The output layer's input: dropout(activation(encoder + predictor)).
const Kernel& activate();

/// As `score`, for a block of logits that lacks the bias.
const Kernel& score_block();

/// As `gradient`, in place.
const Kernel& gradient_block();

/// Adds to the encoder's and the predictor's gradients, from `activate`'s, which it overwrites.
const Kernel& activate_backward();

}  // namespace tilewright::ops::transducer
