#pragma once

#include "ir/graph.h"

namespace tilewright::ir {

inline constexpr int64_t kMaxChosenTileSize = int64_t{1} << 16;

/// Bounds on an integer node, from those of its operands. Arithmetic that might wrap gets its
/// type's whole range, so a narrower range proves that it does not.
Range infer_range(const Node& node);

}  // namespace tilewright::ir
