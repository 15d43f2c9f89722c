#pragma once

#include "backends/cuda/points.h"

namespace tilewright::cuda {

/// A failed fatal check jumps to the label `stop`.
void write_nest(const Context& context, const ir::Node* nest);

}  // namespace tilewright::cuda
