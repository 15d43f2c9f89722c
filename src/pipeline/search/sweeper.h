#pragma once

// Local search that evaluates each move exactly, in constant time.
//
// A *sweep* simulates the schedule from its start. The *front* of a rank is its next action to be
// timed. Actions before the front have exact start times. Actions after it are unchanged since the
// previous sweep, which ran from the other end and recorded each action's longest path to the
// finish. So the longest path through the few actions at a front is known for any order of them. A
// *move* postpones the action at the front behind the next few, and is kept if it shortens that
// path, give or take some noise. The next sweep runs with time reversed, which gives a problem of
// the same form, so the same code serves both directions.

#include <limits>
#include <vector>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

/// How much the moves of one sweep may worsen the schedule. By default they only improve it.
struct Perturbation {
  double noise = 0;    ///< Any move may lengthen its path by up to this, at random.
  double ceiling = 0;  ///< No move may lengthen its path beyond this.

  /// A move that postpones an action of `kind` in these stages may lengthen its path by `bias`
  /// more. This shifts whole regions of a schedule together, which noise alone would not.
  double bias = 0;
  Kind kind = Kind::Forward;
  int first_stage = 0;
  int last_stage = 0;
};

/// A schedule under local search. Copy the object to save a state that can be restored later.
class Sweeper {
 public:
  /// Each stage must take its microbatches in order. `problem` and `random` must outlive this.
  Sweeper(const Problem& problem, const Rows& rows, Random& random);

  /// Returns the new score.
  double sweep(const Perturbation& perturbation);

  /// Writes the current schedule. Its weight gradients still need `number_weight_gradients`.
  void save(Rows& rows) const;

 private:
  static constexpr double kNoPath = -std::numeric_limits<double>::infinity();

  /// An `ActionCost` in one direction of time, with the action's place in its microbatch's chain.
  struct Operation {
    double duration;
    double delay;  ///< Until the next step of the chain can start.
    double taken;
    double net;
    int step;       ///< -1 for a weight gradient, which is on no chain.
    int next_rank;  ///< The rank of the chain's next step.
    int opens;      ///< 1 for the half of a split backward that comes first, and -1 for the other.
    bool may_fuse;
  };

  /// The problem with time running forwards, or with time reversed.
  struct Direction {
    Direction(const Problem& problem, bool reversed);

    std::vector<Operation> operations;  ///< By stage, and then by kind.
    std::vector<double> distance;       ///< Like `Problem::distance`, up to a constant.
  };

  struct Node {
    Action action;
    double chain_path = kNoPath;  ///< The longest path from the finish via the chain's next step.
    double rest = 0;              ///< The longest path from the action's start.
  };

  /// One rank's actions, divided at the front. `free` and `level` are its time and memory there.
  struct RankState {
    std::vector<Node> behind;
    std::vector<Node> ahead;  ///< In reverse order, so the front is the last element.
    double free = 0;
    double level = 0;
    double capacity = 0;
    double offset = 0;
    double noise_share = 0;  ///< The share of the noise that the next move gets.
    bool blocked = false;
    bool undecided = false;  ///< The front is ready, but a move depends on an input not yet timed.

    const Node& next(size_t skipped = 0) const { return ahead[ahead.size() - 1 - skipped]; }
    double rest(size_t skipped) const {
      return skipped < ahead.size() ? next(skipped).rest : offset;
    }
  };

  struct Segment;

  const Operation& operation(const Node& node) const;
  bool has_input(const Node& node) const;
  double arrival(const Node& node) const;
  void extend(Segment& segment, const Node& node) const;
  double gain(const RankState& state, const Segment& kept, const Segment& changed,
              size_t length) const;
  bool may_overtake(const Node& later, const Node& first, int& open) const;
  size_t choose_postponement(RankState& state, bool forced) const;
  void split_or_fuse(RankState& state);
  void time_front(RankState& state);
  void advance(RankState& state, bool forced);
  void reverse_time();

  const Problem* problem_;
  Random* random_;
  Direction direction_;
  Direction opposite_;
  bool reversed_ = true;
  bool makes_moves_ = false;
  Perturbation perturbation_;
  std::vector<RankState> ranks_;
  std::vector<Chain> chains_;
  std::vector<int> open_;  ///< For each stage, the split backwards that are half done.
  std::vector<int> ready_ranks_;
};

}  // namespace tilewright::pipeline
