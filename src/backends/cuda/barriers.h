#pragma once

#include <unordered_set>

#include "backends/cuda/stage.h"
#include "passes/passes.h"

namespace tilewright::cuda {

/// The statements that need a barrier before them. Such a statement may access an element that
/// another thread has accessed since the last barrier, and one of the two accesses is a write.
std::unordered_set<const ir::Node*> place_barriers(const Stage& stage,
                                                   const passes::Layout& layout);

/// Whether thread 0 alone runs a statement.
bool runs_on_one_thread(const ir::Node* statement, const Stage& stage);

}  // namespace tilewright::cuda
