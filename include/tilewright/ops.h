#pragma once

// GELU and its derivatives, as kernels. The caller passes the outputs in.

#include "tilewright/kernel.h"

namespace tilewright::ops {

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

}  // namespace tilewright::ops
