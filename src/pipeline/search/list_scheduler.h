#pragma once

#include <limits>
#include <vector>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

/// The rules by which an idle rank chooses its next action. An *interval* is `Problem::interval`.
struct Policy {
  /// A stage may have `depth` times its `full_speed_in_flight` microbatches in flight, plus
  /// `extra`. 1F1B has a depth of 1, and ZB-H2 about 2.
  double depth = 1;
  double extra = 0.5;

  /// The ready action with the earliest due time goes first. Microbatches are due one interval
  /// apart, and each step is due `stretch` times its distance later, so a larger stretch favours
  /// forwards.
  double stretch = 1;
  double backward_lead = 0;  ///< Makes the backwards due this many intervals sooner.
  bool round_robin = false;  ///< Ignores due times, and prefers the step that ran longest ago.

  /// A rank waits up to this share of a ready action's duration for an action that is due sooner.
  double patience = 0;

  /// A weight gradient fills any idle gap of at least `gap` times its duration. It also fills a
  /// smaller gap if idling would make the rank finish more than `tolerance` intervals after both
  /// the lower bound and all other ranks.
  double gap = 1;
  double tolerance = 0;

  /// Pending weight gradients run at once while they hold more memory than this.
  double max_held = std::numeric_limits<double>::infinity();

  /// One stage's additions to `extra` and to its forwards' priority, and whether it uses B for I
  /// and W.
  struct Stage {
    int extra = 0;
    double lead = 0;
    bool fused = false;
  };
  std::vector<Stage> stages;
};

/// For each stage, the number of microbatches in flight at full speed if no microbatch ever waits.
std::vector<double> full_speed_in_flight(const Problem& problem);

/// Builds a schedule greedily under `policy`. The result fits in memory if one microbatch does.
Solution list_schedule(const Problem& problem, const Policy& policy);

}  // namespace tilewright::pipeline
