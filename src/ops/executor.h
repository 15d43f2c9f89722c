#pragma once

// An operator that takes several launches has a driver, which decides what is allocated and in
// which order the work runs. A driver is a template over an executor, which owns the tensors and
// does the work. CpuExecutor serves C++ callers and defines the interface;
// python/bindings/executor.h implements the same members with PyTorch's tensors, allocator, stream
// and matrix products.

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "ops/parameter_structs.h"
#include "runtime/threads.h"
#include "tilewright/tilewright.h"

namespace tilewright::ops {

class CpuExecutor {
 public:
  using Array = TensorView;
  using Size = int64_t;

  explicit CpuExecutor(MatrixProduct product = {}) : multiply(std::move(product)) {}

  static bool on_gpu() { return false; }
  static int threads() { return runtime::thread_count(); }

  static DType dtype(const Array& array) { return array.dtype; }
  static int64_t size(const Array& array, int axis) { return array.shape[axis]; }

  /// A view of the first `count` indices of an axis.
  static Array narrow(Array array, int axis, int64_t count) {
    array.shape[axis] = count;
    return array;
  }

  static Array transposed(Array matrix) {
    std::swap(matrix.shape[0], matrix.shape[1]);
    std::swap(matrix.strides[0], matrix.strides[1]);
    return matrix;
  }

  /// Uninitialised memory, which lives as long as the executor.
  Array empty(DType dtype, const std::vector<Size>& shape) {
    Array array = TensorView::dense(static_cast<void*>(nullptr), dtype, shape);
    array.data = memory_.emplace_back(new std::byte[array.size() * size_of(dtype)]).get();
    return array;
  }

  Array empty_like(const Array& array) {
    return empty(array.dtype, {array.shape, array.shape + array.rank});
  }

  /// An int64 vector of a few `values`.
  Array from_values(const std::vector<int64_t>& values) {
    const Array array = empty(DType::Int64, {std::ssize(values)});
    std::copy(values.begin(), values.end(), static_cast<int64_t*>(array.data));
    return array;
  }

  /// The values of a dense int64 vector. On a GPU, only this member waits for the device.
  static std::vector<int64_t> to_values(const Array& array) {
    const auto* values = static_cast<const int64_t*>(array.data);
    return {values, values + array.size()};
  }

  /// Zero, followed by the running totals of a dense int64 vector.
  Array prefix_sums(const Array& array) {
    std::vector<int64_t> sums = to_values(array);
    sums.push_back(0);
    std::exclusive_scan(sums.begin(), sums.end(), sums.begin(), int64_t{0});
    return from_values(sums);
  }

  /// Adds every row of `matrix` to the vector `total`.
  static void add_rows(const Array& matrix, const Array& total) {
    static const Kernel kernel("add_rows", {"matrix", "total"}, [](Tensor rows, Tensor sums) {
      tiles(sums.shape(0), [&](Span j) { sums(j) = sums(j) + sum(rows(all, j), 0); });
    });
    kernel(matrix, total);
  }

  /// `arguments` may include optional arrays and structs of parameters.
  template <class... Arguments>
  static void launch(const Kernel& kernel, const Arguments&... arguments) {
    std::apply([&](const auto&... flat) { kernel(argument(flat)...); }, flatten(arguments...));
  }

  MatrixProduct multiply;

 private:
  static Argument argument(const std::optional<Array>& array) {
    return array ? Argument(*array) : Argument();
  }
  static auto argument(const auto& value) { return value; }

  std::vector<std::unique_ptr<std::byte[]>> memory_;
};

}  // namespace tilewright::ops
