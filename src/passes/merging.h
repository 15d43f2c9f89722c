#pragma once

// Several iterations of a loop can run as one, on a wider tile, if no result can show it.

#include "ir/graph.h"

namespace tilewright::passes {

/// Whether a parallel loop treats each position of the tile at `index` by itself. It then never
/// uses the tile's start or size as a number, and never combines or moves elements along it.
bool is_pointwise(const ir::Node* loop, ir::Node* index);

/// A copy of a loop's index with another step.
ir::Node* with_step(const ir::Node* index, ir::Node* step);

void replace_index(ir::Node* loop, ir::Node* index, ir::Node* wide);

/// In statements. Passes do not ask `only_sums_products` about a longer loop, to stay linear.
inline constexpr size_t kLongestProductLoop = 64;

/// Whether a sequential loop only adds products to buffers, and its tile is the axis that they sum.
bool only_sums_products(const ir::Node* loop, const std::vector<int>& users);

/// Has a parallel loop whose `index` takes one position at a time take `wide`'s tile of them, by
/// giving each value that depends on it a leading axis. It returns false, and changes nothing, if
/// the iterations differ in more than their data.
bool batch_iterations(ir::Node* loop, ir::Node* index, ir::Node* wide);

}  // namespace tilewright::passes
