#pragma once

#include <span>
#include <vector>

#include "tilewright/offload.h"

namespace tilewright::offload {

/// The points at which a step does something with an activation, in order. The planner decides in
/// terms of their positions, so that no decision rests on comparing equal times.
struct Course {
  enum class Kind { kSave, kIdle, kLead, kNeed, kFree };

  struct Point {
    double time;
    Kind kind;
    int activation;
  };

  /// The positions of one activation's points; `end()` for one that it lacks.
  struct Life {
    int save, idle, lead, need, free;
  };

  /// Throws an ArgumentError that names an activation which makes no sense.
  explicit Course(std::span<const Activation> activations);

  int end() const { return static_cast<int>(points.size()); }

  std::span<const Activation> activations;
  std::vector<Point> points;
  std::vector<Life> lives;
};

/// For each activation, whether it is moved, and the position at which its reload starts.
struct Move {
  bool moved = false;
  int reload = 0;
};

/// Plays `moves` on a timeline of compute, writes and reads.
Plan rehearse(const Course& course, std::span<const Move> moves, const Limits& limits);

}  // namespace tilewright::offload
