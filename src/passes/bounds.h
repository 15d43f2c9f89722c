#pragma once

// How integer expressions vary over a loop.

#include <optional>

#include "ir/arith.h"

namespace tilewright::passes {

enum class End { First, Last };

/// Puts one iteration of a loop in place of its index and tile size.
ir::Substitution at_iteration(ir::Node* index, End end);

/// The end of the loop at which `node` is greatest, or nothing if that cannot be told.
std::optional<End> peak_of(ir::Node* node, ir::Node* index);

/// The greatest value of `node` over the loops of `indices`, which are outermost first, or null.
ir::Node* greatest(ir::Node* node, const ir::Nodes& indices);

/// `shape` without the extents that are known to be 1.
inline ir::Nodes long_extents(ir::Nodes shape) {
  std::erase_if(shape, [](const ir::Node* extent) { return is_constant(extent, 1); });
  return shape;
}

/// Whether a coordinate is a scalar or a Ramp, and so has no position twice.
inline bool is_regular(const ir::Node* coordinate) {
  return coordinate->rank() == 0 || coordinate->op == ir::Op::Ramp;
}

inline bool is_unit_ramp(const ir::Node* coordinate) {
  return coordinate && coordinate->op == ir::Op::Ramp &&
         coordinate->get<ir::attr::Ramp>().step == 1;
}

/// Whether a Load and a Store have the same regular coordinates.
bool same_elements(const ir::Node* load, const ir::Node* store);

/// Whether finding the source of each element would take a division in the innermost loop.
bool merges_last_axis(const ir::Node* reshape);

/// Whether a tile is a part of some memory, perhaps rearranged.
bool is_plain_view(const ir::Node* tile);

/// The lowest and the highest position that a scalar or Ramp coordinate reaches.
struct Reach {
  ir::Node* low;
  ir::Node* high;
  ir::Node* any;  ///< Whether it reaches anything at all.
};
std::optional<Reach> reach_of(ir::Node* coordinate);

/// A launch value that stands for `size` in estimates: its value in the first iteration of every
/// loop, or `otherwise` when it depends on data. A tile size not yet chosen counts as 1.
ir::Node* typical(ir::Node* size, int64_t otherwise);

/// A launch value that `size` never exceeds, or null if none can be told.
ir::Node* upper_bound(ir::Node* size);

/// A launch value: whether a product has so few rows that packing its right operand would not pay.
/// With Role::Left, the same for columns. It is false if the launch cannot tell.
ir::Node* is_thin(const ir::Node* dot, ir::Role packed);

/// The axes of its nest that an access's offset depends on, as bits.
unsigned moving_axes(const ir::Node* access);

/// Whether several points of a nest may write to one place, so that their order matters.
inline bool scatters(const ir::Node* sink) {
  return sink->op == ir::Op::Write && !sink->get<ir::attr::Write>().distinct &&
         !is_atomic(sink->update());
}

}  // namespace tilewright::passes
