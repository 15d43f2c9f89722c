#pragma once

// The RMS norm that a source goes through before it is scored, and the optional norm of the output.

#include "tokens.h"

namespace tilewright::ops::residuals {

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

  /// Returns the gradient of `x`, given the result's gradient `dy`. Adds the gain's to `dgain`.
  Tile backward(const Tile& x, const Tile& dy, Variable& dgain) const {
    if (!gain_) return dy;
    const Tile scale = inverse_rms(x, eps_);
    const Tile scaled_dy = dy * (*gain_)(columns_);
    const Tile norm_term = mean(scaled_dy * x) * scale * scale;
    dgain += dy * x * scale;
    return scale * (scaled_dy - norm_term * x);
  }

 private:
  Span columns_;
  std::optional<Tensor> gain_;
  Tile eps_;
};

}  // namespace tilewright::ops::residuals
