#pragma once

// The rules for types and shapes.

#include "ir/builder/builder.h"

namespace tilewright::ir {

/// A weak type belongs to a Python-like number, which adapts to the type of the other operand.
struct Type {
  DType dtype;
  bool weak;

  bool operator==(const Type&) const = default;
};

inline Type type_of(const Tile& x) { return {x.dtype(), Access::weak(x)}; }

/// The type in which two values are combined, by PyTorch's rules. It is never a 16-bit float.
Type promote(Type a, Type b);

/// The type that a weak value takes when it becomes a tile: float32 for a Python float.
DType settled(Type type);

Node* convert(Node* x, DType dtype);

/// Requires a Python integer to lie within `dtype`, where wrapping would change its meaning.
void require_fits(const Tile& x, DType dtype);

/// An element-wise operation on operands whose types already agree.
Node* elementwise(Op op, Nodes args);

/// Brings the tiles among `args` to one rank, and returns the shape that they broadcast to.
Nodes broadcast_together(Nodes& args);

/// Returns `x` with a rank and extents that broadcast to `shape`. An extent of `shape` is replaced
/// where `x` has an equal one about which more is known. `role` names `x` in errors.
Node* fit(Node* x, Nodes& shape, const std::string& role);

/// Requires two extents to be equal, and returns the one about which more is known.
Node* equate(Node* a, Node* b, const std::string& problem);

/// Reshapes `x` without a check. The caller knows that the number of elements is the same.
Node* reshaped(Node* x, const Nodes& shape);

/// `x`, which must be an integer scalar, as int64. `role` names it in errors.
Node* integer_scalar(const Tile& x, const std::string& role);

/// `x`, which must be a scalar, as a boolean.
Node* truth(const Tile& x);

Nodes extents_of(const Shape& shape);
std::vector<Tile> sizes_of(Node* node);

/// Counts a negative axis from the end.
int checked_axis(int axis, int rank);

/// The `size` integers start, start + step and so on, along one axis of a tile of `rank` axes.
Node* ramp(Node* start, Node* size, int64_t step, int axis, int rank);

/// A Load of all of a buffer or a tile, or a Store that still lacks its value.
Node whole_access(Op op, Node* memory, const Nodes& shape, const Location& where);

/// How many integers Python's `range(start, stop, step)` holds.
Node* range_length(Node* start, Node* stop, int64_t step);

}  // namespace tilewright::ir
