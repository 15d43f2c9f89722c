#pragma once

// A store whose points may all write to one place. Threads compute the points together, and take
// turns only where they collide. See `in_turn` in prelude/block.h.

#include "ir/graph.h"

namespace tilewright::cuda {

struct Context;

/// Whether a statement is such a nest, and large enough to repay the barriers.
bool scatters_in_turns(const ir::Node* statement);

void write_scatter(const Context& context, const ir::Node* nest);

}  // namespace tilewright::cuda
