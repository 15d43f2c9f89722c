#pragma once

// The planner's view of a step, and the simulation that tells what a candidate plan would cost.

#include <span>
#include <vector>

#include "tilewright/offload.h"

namespace tilewright::offload {

/// The events of all activations, sorted by time. The planner refers to an event by its position in
/// this list, so that no decision rests on comparing equal times.
struct StepEvents {
  /// One kind for each time in an `Activation`. `kLead` is a reload time that the user has forced.
  enum class Kind { kSave, kIdle, kLead, kNeed, kFree };

  struct Event {
    double time;
    Kind kind;
    int activation;
  };

  /// The positions of one activation's events. An event that never happens is at `end()`.
  struct Positions {
    int save, idle, lead, need, free;
  };

  /// Throws an ArgumentError that names an invalid activation.
  explicit StepEvents(std::span<const Activation> activations);

  int end() const { return static_cast<int>(events.size()); }

  std::span<const Activation> activations;
  std::vector<Event> events;
  std::vector<Positions> positions;  ///< By activation.
};

/// The planner's choice for one activation.
struct Move {
  bool moved = false;
  int reload = 0;  ///< The position of the event at which the reload starts.
};

/// Runs the step with `moves`, one for each activation, on a timeline of compute, writes and reads.
Plan simulate_plan(const StepEvents& step, std::span<const Move> moves, const Limits& limits);

}  // namespace tilewright::offload
