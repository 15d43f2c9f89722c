#pragma once

// The RMS norms on either side of the mix: the one that scores a source, and the layer's own.

#include "tokens.h"

namespace tilewright::ops::depth {

inline Tile inverse_rms(const Tile& x, const Tile& eps) { return rsqrt(mean(x * x) + eps); }

/// The norm that follows the mix. Without a gain it changes nothing.
class OutputNorm {
 public:
  OutputNorm(const Tokens& tokens, std::optional<Tensor> gain, const Tile& eps)
      : columns_(tokens.columns()), gain_(std::move(gain)), eps_(eps) {
    tokens.expect_vector("gain", gain_);
  }

  Tile operator()(const Tile& x) const {
    return gain_ ? x * inverse_rms(x, eps_) * (*gain_)(columns_) : x;
  }

  /// The gradient of `x`, from that of the result. The gain's is added to `dgain`.
  Tile backward(const Tile& x, const Tile& dy, Variable& dgain) const {
    if (!gain_) return dy;
    const Tile scale = inverse_rms(x, eps_);
    const Tile pull = dy * (*gain_)(columns_);
    const Tile shrink = mean(pull * x) * scale * scale;
    dgain += dy * x * scale;
    return scale * (pull - shrink * x);
  }

 private:
  Span columns_;
  std::optional<Tensor> gain_;
  Tile eps_;
};

}  // namespace tilewright::ops::depth
