#pragma once

#include <vector>

#include "ir/graph.h"

namespace tilewright::cpu {

/// A tensor for which a top-level statement keeps private sums. See prelude/accumulate.h.
struct Accumulator {
  ir::Node* target;
  bool of_a_tile;     ///< Each iteration adds float32 to the same tile.
  ir::Node* lowest;   ///< The least offset that may get a term.
  ir::Node* highest;  ///< The greatest. It is less than `lowest` if there is none.
};

std::vector<Accumulator> accumulators_of(ir::Node* statement);

}  // namespace tilewright::cpu
