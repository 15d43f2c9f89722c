#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "runtime/files.h"
#include "tilewright/tilewright.h"

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

namespace tilewright {

/// Tests neither read nor fill the user's own cache.
inline const runtime::TemporaryFolder kTestCache(::testing::TempDir());
inline const int kCacheIsSet = setenv("TILEWRIGHT_CACHE_DIR", kTestCache.path().c_str(), 0);

/// `values` as a tensor; by default, a vector.
template <class T>
TensorView view_of(std::vector<T>& values, std::vector<int64_t> shape = {}) {
  constexpr DType kType = std::same_as<T, float>     ? DType::Float32
                          : std::same_as<T, double>  ? DType::Float64
                          : std::same_as<T, int32_t> ? DType::Int32
                                                     : DType::Int64;
  static_assert(size_of(kType) == sizeof(T));
  if (shape.empty()) shape = {std::ssize(values)};
  return TensorView::dense(values.data(), kType, shape);
}

/// The message of the `Thrown` that `action` must throw.
template <class Thrown, class Action>
std::string message_of(Action action) {
  try {
    action();
  } catch (const Thrown& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

}  // namespace tilewright
