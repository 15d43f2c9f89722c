#pragma once

// Local search that judges each move exactly, in constant time.
//
// A sweep times the schedule from its start. All that lies behind its front has exact start times,
// and all that lies ahead is unchanged since the last sweep, which ran from the other end and left
// each action's distance to the finish. So the longest path through the few actions at a rank's
// front is known for any order of them. The sweep tries putting the first behind the others, and
// keeps the order with the shorter path, give or take some noise. Then it turns round: with time
// reversed the problem is of the same kind, so one routine serves both ways.

#include <limits>
#include <vector>

#include "pipeline/search/problem.h"

namespace tilewright::pipeline {

/// The harm that the moves of one sweep may do. With none, it only descends.
struct Licence {
  double noise = 0;    ///< Any move may lengthen its path by up to this, at random.
  double ceiling = 0;  ///< But none may lengthen it past this.

  /// Moves that postpone actions of one kind in a range of stages may lengthen it by `push` more.
  /// This shifts whole stretches of a schedule together, which chance alone would not.
  double push = 0;
  Kind kind = Kind::Forward;
  int first_stage = 0;
  int last_stage = 0;
};

/// A schedule under local search. A copy can be gone back to.
class Sweeper {
 public:
  /// Each stage must take its microbatches in order. `problem` and `random` must outlive this.
  Sweeper(const Problem& problem, const Rows& rows, Random& random);

  /// Returns the new score.
  double sweep(const Licence& licence);

  /// The schedule as it stands, except that weight gradients are not numbered.
  void save(Rows& rows) const;

 private:
  static constexpr double kNoPath = -std::numeric_limits<double>::infinity();

  /// What the actions of one stage and kind have in common, in one direction of time.
  struct Operation {
    double duration;
    double delay;  ///< Until the next step of the chain can start.
    double taken;
    double net;
    int step;       ///< -1 for a weight gradient, which is on no chain.
    int next_rank;  ///< That of the next step.
    int opens;      ///< 1 for the half of a split backward that comes first, and -1 for the other.
    bool may_fuse;
  };

  /// The problem as it is, or with time reversed.
  struct Direction {
    Direction(const Problem& problem, bool reversed);

    std::vector<Operation> operations;  ///< By stage, and then by kind.
    std::vector<double> distance;       ///< Of each step. Only differences count.
  };

  struct Node {
    Action action;
    double beyond = kNoPath;  ///< The longest path from its finish that follows its chain first.
    double rest = 0;          ///< The longest path from its start.
  };

  struct Lane {
    std::vector<Node> behind;
    std::vector<Node> ahead;  ///< The next is at the back.
    double free = 0;
    double level = 0;
    double room = 0;
    double credit = 0;
    double luck = 0;  ///< The share of the noise that the next move gets.
    bool asleep = false;
    bool undecided = false;  ///< It could go on, but a move depends on an input not yet timed.

    const Node& next(size_t skipped = 0) const { return ahead[ahead.size() - 1 - skipped]; }
    double rest(size_t skipped) const {
      return skipped < ahead.size() ? next(skipped).rest : credit;
    }
  };

  struct Run;

  const Operation& operation(const Node& node) const;
  bool has_input(const Node& node) const;
  double arrival(const Node& node) const;
  void extend(Run& run, const Node& node) const;
  double gain(const Lane& lane, const Run& kept, const Run& changed, size_t length) const;
  bool may_overtake(const Node& later, const Node& first, int& open) const;
  size_t choose_postponement(Lane& lane, bool forced) const;
  void split_or_fuse(Lane& lane);
  void pass(Lane& lane);
  void advance(Lane& lane, bool forced);
  void turn_round();

  const Problem* problem_;
  Random* random_;
  Direction direction_;
  Direction opposite_;
  bool reversed_ = true;
  bool moving_ = false;
  Licence licence_;
  std::vector<Lane> lanes_;
  std::vector<Chain> chains_;
  std::vector<int> open_;  ///< For each stage, the split backwards that are half done.
  std::vector<int> woken_;
};

}  // namespace tilewright::pipeline
