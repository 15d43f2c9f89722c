#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "tilewright/dtype.h"

namespace tilewright {

inline constexpr int kMaxRank = 8;

/// The device of memory that is not on a GPU.
inline constexpr int kCpu = -1;

/// Memory that the caller owns, seen as a strided array. Strides count elements.
struct TensorView {
  void* data = nullptr;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
  int rank = 0;
  DType dtype = DType::Float32;
  bool writable = true;
  int16_t device = kCpu;  ///< Or the number of a GPU, as in "cuda:0".

  /// A row-major view of `data`.
  static TensorView dense(void* data, DType dtype, const std::vector<int64_t>& shape);

  /// A row-major view that kernels may only read.
  static TensorView dense(const void* data, DType dtype, const std::vector<int64_t>& shape);

  int64_t size() const;
};

/// A row-major tensor that a kernel has returned. Its copies share its memory, which the last one
/// frees: on a GPU, in the order of the stream that made it.
struct Array : TensorView {
  std::shared_ptr<void> memory;
};

/// What a kernel is called with: nothing (Python's None), a scalar, a tensor or a list of tensors.
using Argument =
    std::variant<std::monostate, bool, int64_t, double, TensorView, std::vector<TensorView>>;

}  // namespace tilewright
