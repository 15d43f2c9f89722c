#pragma once

// The values that a kernel computes with. They exist only while a kernel is being defined.

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "tilewright/dtype.h"
#include "tilewright/error.h"

namespace tilewright {

namespace ir {
struct Node;
struct Access;
}  // namespace ir

// NOLINTBEGIN(bugprone-exception-escape): an assignment is refused by throwing

namespace detail {

/// Records how many loops and branches were open where a C++ variable was declared, and refuses an
/// assignment from a deeper one. Such an assignment would happen once, while the kernel is being
/// recorded, and not each time that it runs.
class Depth {
 public:
  Depth() noexcept;
  Depth(const Depth& /*other*/) noexcept : Depth() {}
  Depth& operator=(const Depth& other);

 private:
  int open_;
};

/// The base of every kernel value: a reference to a node of the IR.
class Handle {
 protected:
  friend struct ir::Access;
  Depth depth_;
  std::shared_ptr<ir::Node> node_;
  bool weak_ = false;
};

}  // namespace detail

class Tile;
class Extent;
class Index;
class FirstIndex;
using Shape = std::vector<Extent>;
using Indices = std::vector<Index>;

/// An immutable array of any size; a scalar is a tile with no axes. Every operation means what
/// NumPy would do. Literals, scalar arguments, sizes and loop indices are weak: like Python's
/// numbers, they take the type of the other operand.
class Tile : public detail::Handle {
 public:
  template <std::integral T>
  Tile(T value) : Tile(literal(value)) {}
  template <std::floating_point T>
  Tile(T value) : Tile(real_literal(value)) {}
  Tile(const Tile&) = default;

  /// Rebinds this C++ variable. Use a Variable to assign to part of a tile, or to assign inside a
  /// loop or a branch to a tile that was declared outside it.
  Tile& operator=(const Tile&) & = default;

  DType dtype() const;
  int rank() const;
  Tile shape(int axis) const;
  std::vector<Tile> shape() const;

  /// Floats round to nearest, ties to even. A float becomes an integer by dropping its fraction,
  /// saturating at the type's limits; NaN becomes 0. Integers wrap.
  Tile to(DType dtype) const;

  /// The same bits as another type of the same width. A NaN keeps its payload.
  Tile bitcast(DType dtype) const;

  /// One extent may be the literal -1.
  Tile reshape(const Shape& shape) const;
  Tile permute(const std::vector<int>& axes) const;

  /// The axes in reverse order.
  Tile T() const;

  template <class... Rest>
  Tile operator()(const FirstIndex& first, const Rest&... rest) const;
  Tile at(const Indices& index) const;

 private:
  friend struct ir::Access;
  Tile() = default;
  template <std::integral T>
  static Tile literal(T value) {
    return integer_literal(static_cast<int64_t>(value), std::same_as<T, bool>);
  }
  static Tile integer_literal(int64_t value, bool boolean);
  static Tile real_literal(double value);
};

/// A run of consecutive indices.
class Span {
 public:
  /// Empty when `stop` is not above `start`.
  Span(const Tile& start, const Tile& stop);

  Tile start() const { return start_; }
  Tile stop() const;
  Tile size() const { return size_; }

  /// The indices, as an int64 tile.
  Tile index() const;

  Span operator+(const Tile& offset) const;
  Span operator-(const Tile& offset) const;

 private:
  friend struct ir::Access;
  struct Sized {};
  Span(Sized, const Tile& start, const Tile& size) : start_(start), size_(size) {}
  Tile start_;
  Tile size_;
};

/// The length of an axis: a number, a scalar, or a span that stands for its size.
class Extent : public Tile {
 public:
  template <std::convertible_to<Tile> T>
  Extent(const T& value) : Tile(value) {}
  Extent(const Span& span) : Tile(span.size()) {}
};

/// Python's `start:stop:step`. It is not clipped to the axis: what lies outside is an error.
/// Only a constant bound counts from the end.
struct Slice {
  std::optional<Tile> start = std::nullopt;
  std::optional<Tile> stop = std::nullopt;
  int64_t step = 1;
};

struct NewAxis {};
struct Ellipsis {};

inline const Slice all{};             ///< Python's `:`
inline constexpr NewAxis new_axis{};  ///< Python's `None`
inline constexpr Ellipsis ellipsis{};

/// One entry of a subscript: an integer or a tile of them, a span, a slice, or a marker.
class Index : public std::variant<Slice, Tile, Span, NewAxis, Ellipsis> {
 public:
  using variant::variant;
};

// NOLINTEND(bugprone-exception-escape)

/// The first index of a subscript, which records its source line for error messages.
class FirstIndex : public Index {
 public:
  template <std::convertible_to<Index> T>
  FirstIndex(const T& index, const Location& where = Location::here()) : Index(index) {
    note(where);
  }

 private:
  static void note(const Location& where);
};

template <class... Rest>
Tile Tile::operator()(const FirstIndex& first, const Rest&... rest) const {
  return at({first, rest...});
}

}  // namespace tilewright
