#pragma once

// For kernels that move their data themselves. Arithmetic is ordered by the compiler; only copies
// need waiting for.

#include <functional>

#include "tilewright/memory.h"

namespace tilewright {

/// A parallel loop that gives each of at most `cores` cores one span of `length`. Each starts at a
/// multiple of `align`.
void split(const Tile& length, const Tile& align, const Tile& cores,
           const std::function<void(Span)>& body, const Location& where = Location::here());

/// Memory of one core, which lasts to the end of the enclosing loop body or branch. It carries its
/// valid extent, which is what `all` and `shape` mean: a copy or an assignment to the whole of it
/// sets that to the shape of what arrives.
Tensor scratch(const Shape& shape, DType dtype, const Location& where = Location::here());

/// A ring of scratch buffers. Each goes round by acquire, push, pop and release.
class Queue : public detail::Handle {
 public:
  Queue(const Shape& shape, DType dtype, int64_t depth = 2,
        const Location& where = Location::here());

  /// The next buffer of the ring, once its copies have ended. It must have been released.
  Tensor acquire(const Location& where = Location::here()) const;
  void push(const Tensor& buffer, const Location& where = Location::here()) const;

  /// The buffer that was pushed first, once its copies have ended.
  Tensor pop(const Location& where = Location::here()) const;
  void release(const Tensor& buffer, const Location& where = Location::here()) const;
};

/// A part of a tensor or a buffer, named but not loaded. It is indexed by spans, slices and
/// scalars.
struct View {
  View(Tensor memory, Indices index = {}) : memory(std::move(memory)), index(std::move(index)) {}

  Tensor memory;
  Indices index;
};

/// Starts a copy between a tensor and a buffer, of one type and shape. Until it has been waited
/// for, nothing may change its source or touch its target.
void copy_async(const View& target, const View& source, const Location& where = Location::here());

/// Waits for all of this core's copies, as the end of a parallel iteration does.
void barrier(const Location& where = Location::here());

}  // namespace tilewright
