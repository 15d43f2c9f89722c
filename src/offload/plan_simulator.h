#pragma once

#include "offload/step_events.h"

namespace tilewright::offload {

/// Whether an activation that is not recomputed leaves memory, and when it returns.
struct Move {
  bool moved = false;
  int reload = 0;  ///< The position of the event at which the reload starts.
};

/// Runs a step with one `Move` for each activation, on a timeline of compute, writes and reads.
Plan simulate_plan(const StepEvents& step, std::span<const Move> moves, const Limits& limits);

}  // namespace tilewright::offload
