#pragma once

// A language model's head fused with its loss, on tensors in the CPU's memory. See
// docs/language-models.md.

#include <cstdint>
#include <optional>

#include "tilewright/argument.h"
#include "tilewright/ops.h"

namespace tilewright::ops {

/// N rows of width H, and V classes. The logits are `input linear_weight^T + linear_bias`.
struct CrossEntropyBatch {
  TensorView input;                       ///< (N, H), of any float type
  TensorView linear_weight;               ///< (V, H), float32 or float64: the type of the products
  TensorView target;                      ///< (N) integers
  std::optional<TensorView> linear_bias;  ///< (V), of any float type
  std::optional<TensorView> weight;       ///< (V), of any float type: each class's weight
};

/// The gradients that are wanted. Each has its tensor's shape, and the type of `linear_weight`.
struct CrossEntropyGradients {
  std::optional<TensorView> input;
  std::optional<TensorView> linear_weight;
  std::optional<TensorView> linear_bias;
  std::optional<TensorView> upstream;  ///< (N), only read: a factor on each row's gradient
};

enum class Reduction { Mean, Sum, None };

struct CrossEntropyOptions {
  Reduction reduction = Reduction::Mean;
  int64_t ignore_index = -100;  ///< A row with this target has no loss, and costs no product.
  double label_smoothing = 0;
  double logit_scale = 1;
  std::optional<double> softcap;     ///< Turns each scaled logit z into softcap tanh(z / softcap).
  double z_loss = 0;                 ///< Each row adds this times its squared logsumexp.
  std::optional<int64_t> workspace;  ///< Bytes for a block's inputs and logits.
};

/// Writes the loss, which has no axes, or (N) with Reduction::None, and adds the gradient of its
/// sum to `gradients`. The logits are computed a block of rows at a time and never stored. Bad
/// input is an ArgumentError, and nothing is written.
void linear_cross_entropy(const CrossEntropyBatch& batch, const MatrixProduct& multiply,
                          const TensorView& loss, const CrossEntropyGradients& gradients = {},
                          const CrossEntropyOptions& options = {});

}  // namespace tilewright::ops
