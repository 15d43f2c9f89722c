#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace tilewright {

struct TuneOptions {
  /// No trial starts after this long, except the first.
  double seconds = 10;
  /// Measure even if the cache remembers a winner.
  bool again = false;
  /// Called after each trial, with the share of the search or of its time that has gone.
  std::function<void(double)> progress = {};
};

/// The winner of `Kernel::tune`.
struct Tuning {
  size_t choice = 0;                ///< Which of the calls was fastest.
  std::vector<int64_t> tile_sizes;  ///< Of the loops that leave theirs open, in the kernel's order.
  double seconds = 0;               ///< Of one call.
  double untuned_seconds = 0;       ///< Of the first call that runs, with the compiler's own sizes.
  int trials = 0;                   ///< None if the winner was remembered.
};

}  // namespace tilewright
