#pragma once

#include <limits>
#include <vector>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

/// The rules by which a rank that falls free chooses its next action.
struct Policy {
  /// Microbatches in flight at a stage, for each that its round trip needs at full speed, and then
  /// some more. 1F1B has a depth of 1, and ZB-H2 about 2.
  double depth = 1;
  double extra = 0.5;

  /// Of several actions, the one that is due first goes first. Microbatches are due at even
  /// intervals, and each step `stretch` times its distance later: more favours forwards.
  double stretch = 1;
  double backward_lead = 0;  ///< Makes the backwards due this many intervals sooner.
  bool takes_turns = false;  ///< Instead, the step that the rank did longest ago is due first.

  /// The share of a ready action's time that the rank would rather wait for one that is due sooner.
  double patience = 0;

  /// A weight gradient goes into any gap of this share of its time, and into any smaller one that
  /// would make the rank finish `tolerance` intervals after the lower bound and all other ranks.
  double gap = 1;
  double tolerance = 0;

  /// Weight gradients do not wait while they hold more memory than this.
  double most_held = std::numeric_limits<double>::infinity();

  /// Departures of each stage from the above.
  struct Stage {
    int extra = 0;
    double lead = 0;
    bool fused = false;
  };
  std::vector<Stage> stages;
};

/// The microbatches that each stage has in flight at full speed, if none ever waits.
std::vector<double> natural_flight(const Problem& problem);

/// Plays one step through under `policy`. The result always fits, if one microbatch does.
Solution dispatch(const Problem& problem, const Policy& policy);

}  // namespace tilewright::pipeline
