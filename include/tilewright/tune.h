#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace tilewright {

struct TuneOptions {
  /// The time limit. Only the first trial may start after it.
  double seconds = 10;
  /// Measure even if the cache holds an earlier result.
  bool again = false;
  /// Called after each trial, with the fraction of the search or of the time limit that is used up.
  std::function<void(double)> progress = {};
};

/// The result of `Kernel::tune`.
struct Tuning {
  size_t choice = 0;                ///< Which of the calls was fastest.
  std::vector<int64_t> tile_sizes;  ///< For each loop that gives no size, in program order.
  double seconds = 0;               ///< The time of one tuned call.
  double untuned_seconds = 0;       ///< The time of the first call that ran, with default sizes.
  int trials = 0;                   ///< Zero if the result came from the cache.
};

}  // namespace tilewright
