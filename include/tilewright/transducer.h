#pragma once

// Transducer losses, forced alignment and the fused joint, on tensors in the CPU's memory. See
// docs/transducer.md.

#include <cstdint>
#include <optional>
#include <vector>

#include "tilewright/argument.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

/// B samples, padded to T frames and U labels. Padding is never read.
struct TransducerBatch {
  TensorView logits;          ///< (B, T, U + 1, classes), of any float type
  TensorView targets;         ///< (B, U) integers
  TensorView logit_lengths;   ///< (B) integers
  TensorView target_lengths;  ///< (B) integers
  /// (B, T, S) integers: the S consecutive columns that a path may use in each frame. With them,
  /// the logits are (B, T, S, classes).
  std::optional<TensorView> ranges = {};
};

/// The defaults give RNN-T. `durations` make it TDT, and `big_blank_durations` multi-blank.
struct TransducerOptions {
  int64_t blank = -1;                        ///< If negative, counts from the last token class.
  std::vector<int64_t> durations;            ///< The frames that each duration class advances.
  std::vector<int64_t> big_blank_durations;  ///< The frames that class blank - 1 - i advances.
  double sigma = 0;                          ///< Subtracted from each step's log-probability.
  double fastemit_lambda = 0;     ///< Scales the cost and the labels' gradient by 1 + lambda.
  double clamp = -1;              ///< If positive, the bound on each token logit's gradient.
  bool fused_log_softmax = true;  ///< If not, the logits are log-probabilities already.
  double delay_penalty = 0;       ///< A label at frame t gains this times (T - 1) / 2 - t.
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

/// The inputs of a joint network, or their gradients: all float32, or all float64. Its logits are
/// linear(dropout(activation(encoder[b, t] + predictor[b, u])), weight, bias).
struct JointTensors {
  TensorView encoder;    ///< (B, T, H)
  TensorView predictor;  ///< (B, U + 1, H)
  TensorView weight;     ///< (classes, H)
  TensorView bias;       ///< (classes)
};

/// As TransducerBatch, with a joint network in place of the logits.
struct JointBatch {
  JointTensors network;
  TensorView targets;
  TensorView logit_lengths;
  TensorView target_lengths;
  std::optional<TensorView> ranges = {};
};

/// `Gelu` is the exact form, and `LeakyRelu` has a slope of 0.01 below zero.
enum class JointActivation { Relu, Tanh, Sigmoid, Gelu, Silu, LeakyRelu };

struct JointOptions {
  TransducerOptions loss;  ///< It needs `fused_log_softmax`.
  JointActivation activation = JointActivation::Relu;
  double dropout = 0;
  int64_t seed = 0;                  ///< Chooses the dropout mask.
  double skip_below = 1e-8;          ///< Gradients may skip cells that are less probable than this.
  std::optional<int64_t> workspace;  ///< Bytes for a block's hidden values and logits.
};

/// As `transducer_loss`, but the logits are computed a block of cells at a time and never stored.
/// Writes each sample's cost to `costs` (B), and adds the gradient of their sum to `gradients`.
void transducer_joint_loss(const JointBatch& batch, const MatrixProduct& multiply,
                           const TensorView& costs,
                           const std::optional<JointTensors>& gradients = {},
                           const JointOptions& options = {});

}  // namespace tilewright::ops
