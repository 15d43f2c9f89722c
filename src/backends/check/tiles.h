#pragma once

// Tiles at run time, and the operations that make a tile from others.

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/scalar.h"
#include "support/interrupt.h"

namespace tilewright::check {

using ir::Operand;
using ir::Scalar;
using Extents = std::vector<int64_t>;

/// How many elements a shape holds. Throws std::bad_alloc if no memory could.
int64_t volume(const Extents& shape);

Extents dense_strides(const Extents& shape);

/// The index of the element that is `flat` places from the start.
Extents unflatten(int64_t flat, const Extents& shape);

/// "[3, 17]"
std::string index_text(const Extents& index);

/// A tile at run time, in row-major order.
struct Value {
  Extents shape;
  std::vector<Scalar> data;

  void resize(const Extents& extents) {
    shape = extents;
    data.resize(volume(shape));
  }
};

/// Walks a shape one innermost row at a time: `for (Rows row(shape); row; ++row)`.
class Rows {
 public:
  explicit Rows(const Extents& shape)
      : length(shape.empty() ? 1 : shape.back()),
        at(shape.size()),
        shape_(shape),
        end_(volume(shape)) {}

  explicit operator bool() const { return first < end_; }

  void operator++() {
    constexpr int64_t kElementsBetweenPolls = 1 << 16;
    first += length;
    if (first % kElementsBetweenPolls < length) poll_interrupt();
    for (int axis = static_cast<int>(at.size()) - 2; axis >= 0 && ++at[axis] == shape_[axis];
         --axis)
      at[axis] = 0;
  }

  /// This row of a value that broadcasts to the shape.
  Operand of(const Value& value) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < value.shape.size(); ++axis)
      offset = offset * value.shape[axis] + (value.shape[axis] == 1 ? 0 : at[axis]);
    return {value.data.data() + offset, value.shape.empty() || value.shape.back() == 1 ? 0 : 1};
  }

  const int64_t length;
  int64_t first = 0;  ///< How many elements come before this row.
  Extents at;         ///< The index of its first element.

 private:
  const Extents& shape_;
  int64_t end_;
};

using Inputs = std::span<const Value* const>;

/// Fills `result`, which already has the node's shape. Returns how many operations that took.
/// Sums are taken in float64 and rounded once, so a back end's order of summation is judged against
/// the best answer rather than against another order.
int64_t compute_tile(const ir::Node* node, Inputs inputs, Value& result);

/// The first element of `result` that is NaN or infinite although its inputs give no cause, as
/// "log(-1.0) is nan". Empty if there is none.
std::string find_new_nonfinite(const ir::Node* node, Inputs inputs, const Value& result);

}  // namespace tilewright::check
