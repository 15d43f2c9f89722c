#include "backends/check/value.h"

#include <algorithm>
#include <new>

#include "ir/graph.h"
#include "support/text.h"

namespace tilewright::check {

int64_t volume(const Extents& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > ir::kMaxExtent)
      throw std::bad_alloc();
  }
  return count;
}

Extents dense_strides(const Extents& shape) {
  Extents strides(shape.size());
  uint64_t stride = 1;  // may wrap where another axis is empty
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis])
    strides[axis] = static_cast<int64_t>(stride);
  return strides;
}

Extents unflatten(int64_t flat, const Extents& shape) {
  Extents index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

std::string index_text(const Extents& index) {
  return "[" + (index.empty() ? "()" : join(index, ", ")) + "]";
}

}  // namespace tilewright::check
