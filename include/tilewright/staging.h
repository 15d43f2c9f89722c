#pragma once

// For staged kernels, which copy data to and from a core's local memory themselves. Only copies are
// asynchronous; the compiler orders all arithmetic.

#include <functional>

#include "tilewright/memory.h"

namespace tilewright {

/// A parallel loop that gives each of at most `cores` cores one span of `length`. Each span starts
/// at a multiple of `align`.
void split(const Tile& length, const Tile& align, const Tile& cores,
           const std::function<void(Span)>& body, const Location& where = Location::here());

/// A buffer in one core's local memory, which lasts to the end of the enclosing loop body or
/// branch. On a buffer, `all` and `shape` refer to its valid extent: the shape of the data that was
/// last copied or assigned to the whole buffer.
Tensor scratch(const Shape& shape, DType dtype, const Location& where = Location::here());

/// A ring of scratch buffers. Each buffer is acquired, pushed, popped and released, in that order.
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

/// Starts a copy between a tensor and a buffer, of one type and shape. Until the kernel has
/// waited for the copy, nothing may change the source or access the target.
void copy_async(const View& target, const View& source, const Location& where = Location::here());

/// Waits for all of this core's copies, as the end of a parallel iteration does.
void barrier(const Location& where = Location::here());

}  // namespace tilewright
