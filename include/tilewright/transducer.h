#pragma once

// Transducer losses and forced alignment, on tensors in the CPU's memory. See docs/transducer.md.

#include <cstdint>
#include <optional>
#include <vector>

#include "tilewright/argument.h"

namespace tilewright::ops {

/// B samples, padded to T frames and U labels. Padding is never read.
struct TransducerBatch {
  TensorView logits;          ///< (B, T, U + 1, classes), of any float type
  TensorView targets;         ///< (B, U) integers
  TensorView logit_lengths;   ///< (B) integers
  TensorView target_lengths;  ///< (B) integers
};

/// The defaults give RNN-T. `durations` make it TDT, and `big_blank_durations` multi-blank.
struct TransducerOptions {
  int64_t blank = -1;                        ///< If negative, counts from the last token class.
  std::vector<int64_t> durations;            ///< The frames that each of the last classes means.
  std::vector<int64_t> big_blank_durations;  ///< The frames of classes blank - 1, blank - 2, ...
  double sigma = 0;                          ///< Subtracted from each step's log-probability.
  double fastemit_lambda = 0;     ///< The cost and the labels' gradient grow by this share.
  double clamp = -1;              ///< If positive, the bound on each token logit's gradient.
  bool fused_log_softmax = true;  ///< If not, the logits are log-probabilities already.
};

/// Writes each sample's cost to `costs` (B), and its gradient to `gradient`, shaped as the logits.
/// A sample with no path costs infinity and has zero gradient. Bad input is an ArgumentError.
void transducer_loss(const TransducerBatch& batch, const TensorView& costs,
                     const std::optional<TensorView>& gradient = {},
                     const TransducerOptions& options = {});

/// Writes the frame at which the best path emits each label to `frames` (int32 or int64), shaped as
/// the targets and padded with -1, and that path's log-probability to `scores` (B).
void transducer_align(const TransducerBatch& batch, const TensorView& frames,
                      const TensorView& scores, const TransducerOptions& options = {});

}  // namespace tilewright::ops
