#include "support/text.h"
#include "tilewright/argument.h"
#include "tilewright/error.h"

namespace tilewright {

TensorView TensorView::dense(void* data, DType dtype, const std::vector<int64_t>& shape) {
  if (shape.size() > kMaxRank) {
    throw ArgumentError(cat("a tensor has at most ", kMaxRank, " axes, not ", shape.size()));
  }
  TensorView view = {.data = data, .rank = static_cast<int>(shape.size()), .dtype = dtype};
  uint64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = static_cast<int64_t>(stride);
    stride *= shape[axis];
  }
  return view;
}

TensorView TensorView::dense(const void* data, DType dtype, const std::vector<int64_t>& shape) {
  TensorView view = dense(const_cast<void*>(data), dtype, shape);
  view.writable = false;
  return view;
}

int64_t TensorView::size() const {
  int64_t count = 1;
  bool overflow = false;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 0) return 0;
    overflow |= __builtin_mul_overflow(count, shape[axis], &count);
  }
  return overflow ? INT64_MAX : count;
}

}  // namespace tilewright
