#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "pipeline/cost_model.h"

namespace tilewright::pipeline {

/// The search problem for one placement of the stages. A schedule's *score* is its objective.
///
/// All microbatches cost the same, so the search loses nothing by having every stage take them in
/// order. Each microbatch follows one *chain* of *steps*: the forwards from the first stage to the
/// last, and then the input gradients from the last stage to the first.
struct Problem {
  /// `cap` is the most memory that each rank may use.
  Problem(CostModel model, const std::vector<double>& cap, Objective objective);

  const Shape& shape() const { return model.shape; }
  int steps() const { return 2 * shape().stages(); }
  int backward_step(int stage) const { return steps() - 1 - stage; }
  int step(Action action) const {
    return action.kind == Kind::Forward ? action.stage : backward_step(action.stage);
  }
  int stage_at(int step) const { return step < shape().stages() ? step : steps() - 1 - step; }
  int rank_at(int step) const { return shape().placement[stage_at(step)]; }

  /// From the finish of a step to the earliest start of the next.
  double delay_after(int step) const {
    return model.stages[stage_at(step)][step < shape().stages() ? Kind::Forward : Kind::Input]
        .delay;
  }

  /// Whether a whole backward can be better than a split one. If not, the search always splits.
  bool may_fuse(int stage) const;

  /// The number of actions, by which the search measures its effort.
  int64_t size() const { return 3 * static_cast<int64_t>(shape().passes()); }

  /// Whether a peak of memory on one rank, or the peak of every row, is within the cap.
  bool allows(int rank, double peak) const {
    return peak <= model.fixed_memory[rank] + capacity[rank];
  }
  bool fits(const Rows& rows) const;

  /// The score of any schedule, computed by the timeline.
  double score(const Rows& rows) const;

  CostModel model;

  // For each rank:
  std::vector<std::vector<int>> stages_of;
  std::vector<double> capacity;     ///< The memory for activations, plus a rounding margin.
  std::vector<double> work;         ///< The least time that a microbatch takes.
  std::vector<double> activations;  ///< The memory that a microbatch takes.
  std::vector<double> temporary;    ///< The largest `StageCosts::temporary`.

  /// The time between microbatches at full speed, or 1 if every action takes no time.
  double interval = 1;

  /// For each step, and then for the chain's end, the least time since the chain's start.
  std::vector<double> distance;

  /// The score is the maximum over the ranks of the last finish plus the rank's offset. For the
  /// makespan the offset is 0. For the span it is minus the rank's first start, which is the same
  /// in every schedule.
  std::vector<double> offset;

  /// For each step, the least amount by which the score exceeds the step's start time.
  std::vector<double> remainder;

  /// Whether a whole backward must not overtake a weight gradient of its stage that is waiting.
  bool in_order = false;

  /// A lower bound on the score. The methods stop when they reach it.
  double bound = 0;
};

/// A microbatch's progress along its chain: its next step, and when that step's input arrives.
struct Chain {
  int step = 0;
  double ready = 0;
};

struct Solution {
  Rows rows;
  double score = std::numeric_limits<double>::infinity();
};

/// Whether `score` is below `other` by more than rounding.
inline bool beats(double score, double other) { return score < other * (1 - 1e-11); }

/// SplitMix64. The standard library's distributions differ between compilers, and results must not.
class Random {
 public:
  /// A number from 0 up to, but not including, 1.
  double uniform() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53;
  }
  double between(double low, double high) { return low + (high - low) * uniform(); }
  int below(int count) { return static_cast<int>(uniform() * count); }
  bool chance(double probability) { return uniform() < probability; }

 private:
  uint64_t state_ = 0;
};

/// Gives each weight gradient the microbatch that has waited longest for one.
void number_weight_gradients(Rows& rows, int stages);

}  // namespace tilewright::pipeline
