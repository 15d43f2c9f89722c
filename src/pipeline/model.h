#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

struct StageCosts {
  double forward;
  double input;
  double weight;
  double backward;
  double send_forward;   ///< 0 where the next stage is on the same rank, or there is none.
  double send_backward;  ///< Likewise for the stage before.
  double activations;
  double held;  ///< An amount of memory, not a share.
  double copy;  ///< The time to offload or reload; infinite without a bandwidth.

  double quickest_input() const { return std::min(input, backward); }
  double quickest_backward() const { return std::min(input + weight, backward); }
};

/// What an action does to its rank's memory.
struct Footprint {
  double taken = 0;  ///< As it starts.
  double freed = 0;  ///< As it ends.

  double net() const { return taken - freed; }
};

/// `Costs`, worked out for each stage of one shape.
struct Model {
  Model(Shape shape, const Costs& costs);

  /// The time for which `action` occupies its rank.
  double duration(Action action) const {
    const StageCosts& stage = stages[action.stage];
    switch (action.kind) {
      case Kind::Forward: return stage.forward;
      case Kind::Input: return stage.input;
      case Kind::Weight: return stage.weight;
      case Kind::Backward: return stage.backward;
      default: return 0;
    }
  }

  /// Memory follows from the order of a rank's own actions, so it holds whatever the timing.
  Footprint footprint(Action action) const;
  double peak(int rank, const Row& row) const;

  Shape shape;
  std::vector<StageCosts> stages;
  std::vector<double> fixed_memory;  ///< For each rank.
};

/// Refuses anything but finite numbers from 0 up.
void require_quantities(std::string_view name, const Figure& figure);

/// The `count` numbers that `figure` stands for, one for each `noun`.
std::vector<double> spread(std::string_view name, const Figure& figure, int count,
                           std::string_view noun);

/// `value` without the crumbs that summing fractions leaves: 3 thirds are 1.
double tidied(double value);

}  // namespace tilewright::pipeline
