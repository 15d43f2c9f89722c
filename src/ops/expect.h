#pragma once

// Checks of the tensors that the operators' C++ functions are given.

#include <algorithm>
#include <string_view>
#include <vector>

#include "runtime/arguments.h"
#include "runtime/overlap.h"
#include "support/text.h"
#include "tilewright/argument.h"
#include "tilewright/error.h"

namespace tilewright::ops {

using Sizes = std::vector<int64_t>;

inline constexpr int64_t kAnySize = -1;

inline Sizes shape_of(const TensorView& view) { return {view.shape, view.shape + view.rank}; }

/// `type` is "floats", "integers" or the name of one type.
inline void expect(const char* name, const TensorView& view, const Sizes& shape,
                   std::string_view type) {
  // Launches check this too, but a layer's weight and its gradient go only to the caller's BLAS.
  runtime::check_argument(name, view);
  if (view.device != kCpu) throw ArgumentError(cat(name, " is on a GPU, but must be on the CPU"));
  const Sizes given = shape_of(view);
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted == kAnySize ? size >= 0 : size == wanted;
  };
  const bool has_type = type == "floats"     ? is_float(view.dtype)
                        : type == "integers" ? is_integer(view.dtype)
                                             : type == name_of(view.dtype);
  if (has_type && std::equal(given.begin(), given.end(), shape.begin(), shape.end(), fits)) return;
  const auto text = [](int64_t size) { return size == kAnySize ? "any" : cat(size); };
  throw ArgumentError(cat(name, " is ", name_of(view.dtype), " ", tuple_text(given),
                          ", but must be ", type, " of shape (", join(shape, ", ", text), ")"));
}

/// Checks that `view` can take the gradient of the tensor `of`.
inline void expect_gradient(const char* name, const TensorView& view, const TensorView& of,
                            std::string_view type) {
  expect(name, view, shape_of(of), type);
  if (!view.writable) throw ArgumentError(cat(name, " is read-only"));
  if (view.size() > 0 && runtime::overlap(view, of))
    throw ArgumentError(cat(name, " overlaps the tensor whose gradient it is"));
}

}  // namespace tilewright::ops
