#pragma once

// The kernels that find the windows of pruned RNN-T (Kuang et al., arXiv:2206.13236). They come
// from the simple loss, whose logits in cell (t, u) are am[t] + lm[u]. Besides those of kernels.h:
//
//   am, lm        (B, T, V), (B, U + 1, V)
//   am_rows       (B, 2, T)      each row's largest logit, and its own log-sum less that
//   lm_rows       (B, 2, U + 1)  the same
//   unigram       (V)            the log of the sum of softmax(lm) over all rows, or None
//   log_totals    (B, U + 1, T)  each cell's log-sum, less the largest logits of its two rows
//   px, py        (B, U, T + 1), (B, U + 1, T)  the posteriors of the labels and of the blanks

#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {

/// An arc's weight is a weighted sum of three log-probabilities: by am + lm, by lm alone, and by
/// am + unigram.
template <class Array = Tensor, class Integer = Tile, class Real = Tile>
struct SimpleJoint {
  Array am, lm, am_rows, lm_rows;
  std::optional<Array> unigram;
  Real lm_only_scale, am_only_scale;
  Array sizes, labels;
  Integer blank;
  TILEWRIGHT_PARAMETERS(am, lm, am_rows, lm_rows, unigram, lm_only_scale, am_only_scale, sizes,
                        labels, blank)
};

/// From `lm` to `lm_rows`, or from `am` and the unigram to `am_rows`.
const Kernel& normalise_rows();

/// From `lm` and `lm_rows` to `unigram`.
const Kernel& sum_unigram();

/// Writes `log_totals` and `weights`.
const Kernel& score_simple();

/// From `posteriors` to `px` and `py`, whose padding is 0.
const Kernel& copy_occupancies();

/// Writes the gradient of `am` and of the unigram, or that of `lm` for a fixed unigram.
const Kernel& gradient_simple();

/// Adds what reaches `lm` through the unigram to its gradient.
const Kernel& gradient_unigram();

/// The size of windows that was `asked` for, raised until every sample has a path, and at most all
/// `columns`.
int64_t window_size(int64_t asked, const std::vector<int64_t>& frames,
                    const std::vector<int64_t>& labels, int64_t columns);

/// From `px`, `py` and `boundary` to `ranges`.
const Kernel& choose_windows();

/// From `ranges` to the numbers of those columns in the whole batch.
const Kernel& index_windows();

}  // namespace tilewright::ops::transducer
