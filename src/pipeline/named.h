#pragma once

// The published schedules, for any positive numbers of ranks and microbatches.

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// Whether `build` accepts this many chunks for this name.
bool has_chunks(std::string_view name, int chunks);

Rows v_min(int ranks, int microbatches);
Rows v_half(int ranks, int microbatches);

}  // namespace tilewright::pipeline
