#pragma once

// Cuts by dynamic programming, over formulas that judge each stage by its own layers alone.

#include <optional>

#include "pipeline/partition/layers.h"

namespace tilewright::pipeline {

/// No cut, with any recomputation and any schedule that fits, has a shorter makespan.
double bound_on_all_cuts(const Layers& layers);

/// The cut with the least estimated makespan, if any fits. The estimate takes a microbatch's round
/// trip to be `congestion` times its least, so a larger one leaves room for more in flight.
std::optional<Cut> balanced_cut(const Layers& layers, double congestion);

/// The least cap, the same for every rank, that some cut fits.
double least_cap(const Layers& layers);

}  // namespace tilewright::pipeline
