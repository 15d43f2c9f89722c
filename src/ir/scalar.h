#pragma once

// Evaluates element-wise operations, for constant folding, launch checks and the checker.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "ir/op.h"
#include "tilewright/dtype.h"

namespace tilewright::ir {

inline bool is_half(DType dtype) { return arithmetic_type(dtype) != dtype; }

/// One element. A float of any type is held as the bits of the equal double, and others as int64.
/// A NaN keeps its sign and its fraction, from the highest bit down.
struct Scalar {
  int64_t integer = 0;

  static Scalar of(double real) { return {std::bit_cast<int64_t>(real)}; }
  double real() const { return std::bit_cast<double>(integer); }
};

/// Elements `stride` apart; a stride of 0 repeats one.
struct Operand {
  const Scalar* data = nullptr;
  int64_t stride = 0;

  Scalar operator[](int64_t i) const { return data[i * stride]; }
};

/// Applies an element-wise `op` to `count` elements. `from` is the type of its last operand.
void evaluate(Op op, DType from, DType to, const Operand* operands, int64_t count, Scalar* results);

Scalar convert(Scalar value, DType from, DType to);

/// The result of reducing no elements with `combiner`, which is Add, Min or Max.
Scalar identity(Op combiner, DType dtype);

Scalar read_element(const void* address, DType dtype);

/// `value` must be one that `dtype` holds exactly.
void write_element(void* address, DType dtype, Scalar value);

/// The shortest text that reads back as the same value, spelled as in Python.
std::string to_text(Scalar value, DType dtype);

/// The values that an integer can take, both ends included.
struct Range {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool unbounded() const { return low == INT64_MIN && high == INT64_MAX; }
  bool contains(Range other) const { return low <= other.low && other.high <= high; }
  void narrow_to(Range other) { *this = {std::max(low, other.low), std::min(high, other.high)}; }
};

Range range_of(DType dtype);

}  // namespace tilewright::ir
