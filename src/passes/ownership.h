#pragma once

#include <functional>

#include "ir/graph.h"

namespace tilewright::passes {

/// Whether the parameters that `shared` picks may all be one tensor: in each parallel loop that
/// writes it, every iteration provably touches only a part of its own.
bool iterations_own_their_parts(const ir::Graph& graph, const std::function<bool(int64_t)>& shared);

}  // namespace tilewright::passes
