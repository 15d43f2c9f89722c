#pragma once

#include <cstdint>

#include "tilewright/argument.h"

namespace tilewright::runtime {

/// The addresses from a view's lowest byte to just past its highest. Empty for an empty view.
struct Bytes {
  intptr_t begin = 0;
  intptr_t end = 0;

  explicit Bytes(const TensorView& view);
  int64_t size() const { return end - begin; }
};

// Both answers are exact, except that strides too tangled to settle quickly count as overlapping.

bool overlap(const TensorView& a, const TensorView& b);
bool overlaps_itself(const TensorView& view);

/// Whether equal indices mean equal bytes.
bool same_elements(const TensorView& a, const TensorView& b);

}  // namespace tilewright::runtime
