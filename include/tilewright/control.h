#pragma once

// Loops, branches and checks. Each body is called once, to record what it does.

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tilewright/tile.h"

namespace tilewright {

/// What a loop runs over, and in tiles of what size. Without a size the compiler picks one.
struct Tiling {
  template <std::convertible_to<Tile> T>
  Tiling(const T& length, std::optional<Tile> size = {}, int unroll = 1)
      : Tiling(Span(0, length), std::move(size), unroll) {}
  Tiling(Span over, std::optional<Tile> size = {}, int unroll = 1)
      : over(std::move(over)), size(std::move(size)), unroll(unroll) {}

  Span over;
  std::optional<Tile> size;
  int unroll;
};

/// A parallel loop over spans. It stands at a kernel's top level, and ends before the next
/// statement begins. Or it is the last statement of another, on which its extent may depend. The
/// two then count as one loop, and each iteration repeats the statements between them.
void tiles(const Tiling& tiling, const std::function<void(Span)>& body,
           const Location& where = Location::here());

/// A parallel loop over blocks of a matrix.
void tiles(const Tiling& rows, const Tiling& columns, const std::function<void(Span, Span)>& body,
           const Location& where = Location::here());

/// A parallel loop over the integers below `length`.
void grid(const Tile& length, const std::function<void(Tile)>& body,
          const Location& where = Location::here());

void grid(const Tile& rows, const Tile& columns, const std::function<void(Tile, Tile)>& body,
          const Location& where = Location::here());

/// A sequential loop over spans.
void steps(const Tiling& tiling, const std::function<void(Span)>& body,
           const Location& where = Location::here());

/// A sequential loop over Python's `range(start, stop, step)`.
void range(const Tile& start, const Tile& stop, const Tile& step,
           const std::function<void(Tile)>& body, const Location& where = Location::here());
void range(const Tile& stop, const std::function<void(Tile)>& body,
           const Location& where = Location::here());

/// Python's `while condition(): body()`.
void repeat_while(const std::function<Tile()>& condition, const std::function<void()>& body,
                  const Location& where = Location::here());

/// Python's `if`, on a scalar.
void when(const Tile& condition, const std::function<void()>& then,
          const std::function<void()>& otherwise = {}, const Location& where = Location::here());

/// Leaves the innermost loop, which must be sequential.
void break_loop();

/// Ends this iteration of the innermost loop.
void continue_loop();

/// A part of a message: text, or a tile whose run-time value is printed.
using Piece = std::variant<std::string, Tile>;

/// Stops the kernel with an ArgumentError unless every element of `condition` holds. A condition
/// on shapes and scalar arguments is checked before anything is written.
void require(const Tile& condition, const std::vector<Piece>& message,
             const Location& where = Location::here());

/// Prints one line.
void print(const std::vector<Piece>& line);

/// The value of a size, an integer argument or a condition on those. The kernel is compiled again
/// for each new value.
int64_t specialize(const Tile& n);

/// Returns `n`, and lets the compiler assume n <= limit. A launch that breaks this is refused.
Tile at_most(const Tile& n, int64_t limit);

}  // namespace tilewright
