#pragma once

// The order in which tuning tries settings. Kernels and clocks are hidden behind callbacks.

#include <functional>
#include <optional>

#include "passes/passes.h"

namespace tilewright::runtime {

/// One choice of constants, and for each open tile size the power of two that scales it.
struct Setting {
  size_t choice = 0;
  passes::TileScales scales;
};

struct SearchSpace {
  size_t choices = 0;
  /// How many tile sizes the kernel of a choice leaves to the compiler.
  std::function<int(size_t choice)> open_sizes;
  /// The time of a call, or nothing if the setting cannot run or repeats an earlier one.
  std::function<std::optional<double>(const Setting&)> measure;
  /// The fraction of the time limit that has passed.
  std::function<double()> spent;
  std::function<void(double)> progress;
};

struct BestSetting {
  Setting setting;
  double seconds = 0;
  double untuned_seconds = 0;
};

/// Tries the choices in order, and then doubles or halves each tile size of the best for as long as
/// that helps. Gives nothing if no choice runs.
std::optional<BestSetting> search(const SearchSpace& space);

}  // namespace tilewright::runtime
