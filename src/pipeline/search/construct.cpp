// Tunes the dispatcher's policy: first at random, around the values that theory suggests, and then
// by small changes to the best so far.

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "pipeline/search/dispatch.h"
#include "pipeline/search/methods.h"

namespace tilewright::pipeline {
namespace {

/// From `-size` to `size`, and mostly near 0.
double nudge(Random& random, double size) {
  const double draw = random.between(-1, 1);
  return size * draw * draw * draw;
}

Policy random_policy(const Problem& problem, Random& random) {
  const std::vector<double> flight = natural_flight(problem);
  double affordable = INFINITY;
  double slowest_forward = 0;
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    double needed = 0;
    double forward = 0;
    for (const int stage : problem.stages_of[rank]) {
      needed += flight[stage] * problem.model.stages[stage].activations();
      forward += problem.model.stages[stage].time(Kind::Forward);
    }
    if (needed > 0) affordable = std::min(affordable, problem.room[rank] / needed);
    slowest_forward = std::max(slowest_forward, forward);
  }
  // The depth of a warm-up that runs forwards without a pause until the first gradient returns.
  const double seamless = problem.interval() / std::max(slowest_forward, problem.interval() / 8);
  const double depth = std::min(affordable, seamless);

  Policy policy;
  policy.depth = depth * (random.chance(0.85) ? 1 + nudge(random, 0.3) : random.between(0.5, 3));
  policy.extra = random.between(0, 2);
  policy.stretch = random.chance(0.8) ? (random.chance(0.3) ? seamless : std::max(depth, 1.0)) *
                                            (1 + nudge(random, 0.5))
                                      : random.between(0, 4);
  policy.backward_lead = random.between(-1, 2);
  policy.takes_turns = random.chance(0.35);
  policy.patience = std::clamp(random.between(-0.5, 1.7), 0.0, 1.0);
  policy.gap = std::min(random.between(0, 2), 1.0);
  policy.tolerance = std::max(random.between(-0.5, 0.7), 0.0);
  // The first stages gain least from a split backward.
  const int stages = problem.shape().stages();
  const int fused = random.chance(0.3) ? stages : random.below(stages + 1);
  for (int stage = 0; stage < stages; ++stage) {
    policy.stages.push_back({.fused = stage < fused && problem.may_fuse(stage)});
  }
  return policy;
}

Policy mutated(const Problem& problem, Policy policy, Random& random) {
  do {
    const int count = problem.shape().stages();
    const int first = random.below(count);
    const int length = random.chance(0.5) ? 1 : 1 + random.below(count - first);
    const auto some = std::span(policy.stages).subspan(first, length);
    const double change = nudge(random, 1);
    switch (random.below(problem.may_fuse(first) ? 11 : 10)) {
      case 0: policy.depth *= 1 + 0.3 * change; break;
      case 1: policy.extra += 2 * change; break;
      case 2: policy.stretch *= 1 + 0.4 * change; break;
      case 3: policy.backward_lead += 2 * change; break;
      case 4: policy.patience = std::clamp(policy.patience + change, 0.0, 1.0); break;
      case 5: policy.gap = std::clamp(policy.gap + change, 0.0, 1.0); break;
      case 6: policy.tolerance += change; break;
      case 7:
        for (Policy::Stage& stage : some) stage.lead += 2 * change;
        break;
      case 10:
        for (Policy::Stage& stage : some) stage.fused = change > 0;
        break;
      default:
        for (Policy::Stage& stage : some) stage.extra += change > 0 ? 1 : -1;
    }
  } while (random.chance(0.4));
  return policy;
}

/// The best of up to `tries` settings: the first third from `draw`, and the rest from `vary`.
auto tune(int64_t tries, double goal, auto draw, auto vary, auto score_of) {
  auto best = draw();
  double best_score = score_of(best);
  for (int64_t done = 1; done < tries && beats(goal, best_score); ++done) {
    auto setting = done < tries / 3 ? draw() : vary(best);
    const double score = score_of(setting);
    if (beats(best_score, score)) continue;
    best = std::move(setting);
    best_score = score;
  }
  return best;
}

/// The effort of one dispatch, which considers each of a rank's stages for every action.
int64_t dispatch_effort(const Problem& problem) {
  return problem.size() * (4 + problem.shape().stages() / problem.shape().ranks) / 3;
}

/// A long step only repeats its middle, so where tries are scarce a short one stands in for it.
Problem stand_in(Problem problem, int64_t tries) {
  constexpr int64_t kPlentyOfTries = 600;
  int& microbatches = problem.model.shape.microbatches;
  const int64_t fewest = std::max(3 * problem.shape().ranks, 24);
  const int64_t affordable = microbatches * tries / kPlentyOfTries;
  microbatches = static_cast<int>(std::min<int64_t>(microbatches, std::max(fewest, affordable)));
  return problem;
}

/// A policy for a problem with more room.
struct Gamble {
  double extra_room;  ///< In microbatches.
  Policy policy;
};

Problem with_extra_room(Problem problem, double microbatches) {
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    const double size = problem.activations(rank) * (1 + 1e-12);
    problem.room[rank] =
        std::max(problem.room[rank] + microbatches * size, size + problem.temporary(rank));
  }
  problem.bound = lower_bound(problem);
  return problem;
}

Solution play(const Problem& problem, const Gamble& gamble) {
  const Solution roomy = dispatch(with_extra_room(problem, gamble.extra_room), gamble.policy);
  std::optional<Rows> rows = add_offloads(problem, roomy.rows);
  if (!rows) return {};
  const double score = problem.score(*rows);
  return {std::move(*rows), score};
}

}  // namespace

Solution construct(const Problem& problem, int64_t effort, Random& random) {
  Problem sample = stand_in(problem, effort / dispatch_effort(problem));
  sample.bound = lower_bound(sample);
  const Policy policy = tune(
      effort / dispatch_effort(sample), sample.bound, [&] { return random_policy(sample, random); },
      [&](const Policy& best) { return mutated(sample, best, random); },
      [&](const Policy& tried) { return dispatch(sample, tried).score; });
  return dispatch(problem, policy);
}

Solution construct_with_offloads(const Problem& problem, double goal, int64_t effort,
                                 Random& random) {
  constexpr int64_t kDispatchesAPlay = 5;
  const Problem sample = stand_in(problem, effort / dispatch_effort(problem) / kDispatchesAPlay);
  const double most_room = 2.5 * std::ranges::max(natural_flight(problem)) + 2;
  const auto draw = [&] {
    const double share = random.uniform();
    const double extra_room = share * share * most_room;
    Gamble gamble{extra_room, random_policy(with_extra_room(sample, extra_room), random)};
    gamble.policy.most_held = random.uniform() * std::ranges::min(problem.room);
    return gamble;
  };
  const auto vary = [&](Gamble gamble) {
    switch (random.below(4)) {
      case 0:
        gamble.extra_room = std::abs(gamble.extra_room + nudge(random, 2 + gamble.extra_room));
        break;
      case 1: gamble.policy.most_held *= 1 + nudge(random, 1); break;
      default: gamble.policy = mutated(sample, std::move(gamble.policy), random);
    }
    return gamble;
  };
  const bool whole = sample.size() == problem.size();
  Gamble best = tune(effort / dispatch_effort(sample) / kDispatchesAPlay, whole ? goal : 0, draw,
                     vary, [&](const Gamble& tried) { return play(sample, tried).score; });
  if (Solution found = play(problem, best); !found.rows.empty()) return found;

  // What waits for a weight gradient cannot be offloaded, and with whole backwards nothing does.
  for (Policy::Stage& stage : best.policy.stages) stage.fused = true;
  return play(problem, best);
}

}  // namespace tilewright::pipeline
