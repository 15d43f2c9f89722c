#pragma once

#include <unordered_set>

#include "backends/cuda/stage.h"
#include "passes/passes.h"

namespace tilewright::cuda {

/// The statements that a barrier must precede, because they may touch what another thread has
/// touched since the last one, and one of the two writes.
std::unordered_set<const ir::Node*> place_barriers(const Stage& stage,
                                                   const passes::Layout& layout);

/// Whether thread 0 alone runs a statement.
bool runs_on_one_thread(const ir::Node* statement, const Stage& stage);

}  // namespace tilewright::cuda
