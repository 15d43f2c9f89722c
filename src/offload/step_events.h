#pragma once

#include <vector>

#include "offload/planner.h"

namespace tilewright::offload {

/// What the planner is asked. The constructor throws an ArgumentError that names what is invalid.
struct PlanningProblem {
  PlanningProblem(std::span<const Activation> activations, const Limits& limits,
                  std::span<const Room> rooms);

  std::span<const Activation> activations;
  Limits limits;
  std::span<const Room> rooms;
  std::vector<int> sources_first;  ///< The activations, each after those that it is made from.
};

/// The events of all activations, sorted by time, for one choice of those to recompute. The planner
/// refers to an event by its position in this list, so that no decision rests on equal times.
struct StepEvents {
  /// One kind for each time in an `Activation`. `kLead` is a reload time that the user has forced.
  enum class Kind { kSave, kIdle, kLead, kNeed, kFree };

  struct Event {
    double time;
    Kind kind;
    int activation;
    int64_t room = 0;  ///< The budget until the next event.
  };

  /// The positions of one activation's events. An event that never happens is at `end()`.
  struct Positions {
    int save, idle, lead, need, free;
  };

  StepEvents(const PlanningProblem& problem, std::vector<bool> recomputed);

  int end() const { return static_cast<int>(events.size()); }

  /// When an event happens, or `kNever`.
  double time_at(int position) const { return position == end() ? kNever : events[position].time; }

  /// The memory that an event needs only for a moment, to recompute its activation.
  int64_t workspace(const Event& event) const {
    const bool recomputes = event.kind == Kind::kNeed && recomputed[event.activation];
    return recomputes ? activations[event.activation].workspace : 0;
  }

  std::span<const Activation> activations;
  std::vector<bool> recomputed;  ///< By activation.
  std::vector<Event> events;
  std::vector<Positions> positions;  ///< By activation.
};

}  // namespace tilewright::offload
