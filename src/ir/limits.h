#pragma once

// How large a kernel may be. The builder refuses more, and docs/language.md states the figures.

#include <cstddef>

namespace tilewright::ir {

/// The most operations, once loops over constants are unrolled and functions inlined.
inline constexpr int kMostOperations = 30'000;

/// The deepest nesting of loops and branches.
inline constexpr int kMostNesting = 1000;

/// Enough stack for a pass or a generator to recurse through that many blocks.
inline constexpr size_t kStackForNesting = size_t{kMostNesting} << 12;

}  // namespace tilewright::ir
