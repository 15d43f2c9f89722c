#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// What one action costs. The timeline, the search's own simulators and its lower bound read times
/// and memory only from here, and only the constructor of `CostModel` fills it in. So a new cost
/// term is one edit there.
struct ActionCost {
  double duration = 0;  ///< How long the action occupies its rank.
  double delay = 0;     ///< From the action's finish until the stage that needs its result has it.
  double taken = 0;     ///< Memory allocated as the action starts.
  double freed = 0;     ///< Memory released as the action ends.
  double copy = 0;      ///< The time of the copy that it starts; infinite without a bandwidth.

  double net() const { return taken - freed; }
};

/// The cost of each kind of action on one stage. The search assumes that the two forms of a
/// backward have the same delay, and that a weight gradient allocates nothing.
struct StageCosts {
  std::array<ActionCost, kActionKinds> by_kind;

  ActionCost& operator[](Kind kind) { return by_kind[static_cast<size_t>(kind)]; }
  const ActionCost& operator[](Kind kind) const { return by_kind[static_cast<size_t>(kind)]; }
  double time(Kind kind) const { return (*this)[kind].duration; }

  /// The least time until the input's gradient exists, and until both gradients do.
  double quickest_input() const { return std::min(time(Kind::Input), time(Kind::Backward)); }
  double quickest_backward() const {
    return std::min(time(Kind::Input) + time(Kind::Weight), time(Kind::Backward));
  }

  /// The memory that a microbatch keeps after its forward, and between its two gradients.
  double activations() const { return (*this)[Kind::Forward].net(); }
  double held() const { return (*this)[Kind::Weight].freed; }

  /// The most memory beyond the activations that a forward or a whole backward needs as it runs.
  double temporary() const {
    return std::max((*this)[Kind::Forward].freed, (*this)[Kind::Backward].taken);
  }
};

/// The user's `Costs` as a cost for each action, given the placement of the stages.
struct CostModel {
  CostModel(Shape shape, const Costs& costs);

  const ActionCost& cost(Action action) const { return stages[action.stage][action.kind]; }

  /// Memory depends only on the order of a rank's own actions, so its peak needs no simulation.
  double peak(int rank, const Row& row) const;

  Shape shape;
  std::vector<StageCosts> stages;
  std::vector<double> fixed_memory;  ///< For each rank, what is in use throughout the step.
};

/// The one number or the list that `figure` holds.
std::span<const double> numbers(const Figure& figure);

/// Expands `figure` to `count` numbers, one for each `noun` (a rank or a stage).
std::vector<double> expand(std::string_view name, const Figure& figure, int count,
                           std::string_view noun);

/// Refuses an empty list, and numbers that are negative or not finite.
void require_quantities(std::string_view name, const Figure& figure);

/// The cap on each rank's memory, which is infinite if there is none.
std::vector<double> caps(const std::optional<Figure>& memory, int ranks);

/// Prints enough digits that the user can pass the figure back and get the same value.
std::string exact_text(const Figure& figure);

/// Removes the rounding error of a sum of fractions, so that three thirds are exactly 1.
double without_rounding_error(double value);

}  // namespace tilewright::pipeline
