#pragma once

// The bodies of the kernels whose backward the compiler writes. Python's kernels call them too.

#include <optional>

#include "tilewright/ops.h"

namespace tilewright::ops {

Tensor record_rms_norm(const Tensor& x, const std::optional<Tensor>& weight, const Tile& eps);

Tensor record_gated(const Tensor& gate, const Tensor& up, GateActivation activation);

}  // namespace tilewright::ops
