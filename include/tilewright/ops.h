#pragma once

// The operators that are single kernels, and the matrix product that the larger ones ask for.

#include <functional>

#include "tilewright/kernel.h"

namespace tilewright::ops {

/// The caller's BLAS: sets the matrix `c` to `a b`, or with `accumulate` adds `a b` to it. `a` and
/// `b` may be transposed views, and the rows of all three may have gaps, so go by the strides.
using MatrixProduct = std::function<void(const TensorView& a, const TensorView& b,
                                         const TensorView& c, bool accumulate)>;

enum class GeluForm {
  Erf,   ///< x * Phi(x), where Phi is the normal distribution function
  Tanh,  ///< 0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))
};

// All tensors of a call have one shape. The kernels run fastest if the last axis is long and dense.

/// (x, y, form): y = gelu(x)
const Kernel& gelu();

/// (x, dy, dx, form): dx = dy * gelu'(x)
const Kernel& gelu_backward();

/// (x, dy, ddx, dx, ddy, form): the gradients of gelu_backward's inputs, given `ddx` on its output.
const Kernel& gelu_double_backward();

// These two take matrices and return one, so use `call`. `vjp()` is the backward of each.

/// (x, weight, eps): each row of x / sqrt(mean(x^2) + eps) * weight. The weight may be
/// std::nullopt.
const Kernel& rms_norm();

enum class GateActivation { Silu, Gelu, GeluTanh };

/// (gate, up, activation): activation(gate) * up
const Kernel& gated();

}  // namespace tilewright::ops
