// Tunes the list scheduler's policy: first by random draws around the values that theory suggests,
// and then by small changes to the best policy so far.

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "pipeline/search/list_scheduler.h"
#include "pipeline/search/methods.h"

namespace tilewright::pipeline {
namespace {

/// A random number from `-size` to `size`, mostly near 0.
double random_change(Random& random, double size) {
  const double draw = random.between(-1, 1);
  return size * draw * draw * draw;
}

Policy random_policy(const Problem& problem, Random& random) {
  const std::vector<double> in_flight = full_speed_in_flight(problem);
  double affordable = INFINITY;
  double slowest_forward = 0;
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    double needed = 0;
    double forward = 0;
    for (const int stage : problem.stages_of[rank]) {
      needed += in_flight[stage] * problem.model.stages[stage].activations();
      forward += problem.model.stages[stage].time(Kind::Forward);
    }
    if (needed > 0) affordable = std::min(affordable, problem.capacity[rank] / needed);
    slowest_forward = std::max(slowest_forward, forward);
  }
  // The depth of a warm-up that runs forwards without a pause until the first gradient returns.
  const double full_warm_up = problem.interval / std::max(slowest_forward, problem.interval / 8);
  const double depth = std::min(affordable, full_warm_up);

  Policy policy;
  policy.depth =
      depth * (random.chance(0.85) ? 1 + random_change(random, 0.3) : random.between(0.5, 3));
  policy.extra = random.between(0, 2);
  policy.stretch = random.chance(0.8) ? (random.chance(0.3) ? full_warm_up : std::max(depth, 1.0)) *
                                            (1 + random_change(random, 0.5))
                                      : random.between(0, 4);
  policy.backward_lead = random.between(-1, 2);
  policy.round_robin = random.chance(0.35);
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
    const double change = random_change(random, 1);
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

/// The best of up to `tries` settings, of which `draw` makes the first third and `vary` the rest.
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

/// The effort of one run of the list scheduler, which scans a rank's stages for every action.
int64_t run_effort(const Problem& problem) {
  return problem.size() * (4 + problem.shape().stages() / problem.shape().ranks) / 3;
}

/// The problem with fewer microbatches, if the effort allows only a few `tries` at full size. More
/// microbatches only repeat the steady state, so a policy tuned on the short problem carries over.
Problem shortened(Problem problem, int64_t tries) {
  constexpr int64_t kPlentyOfTries = 600;
  int& microbatches = problem.model.shape.microbatches;
  const int64_t fewest = std::max(3 * problem.shape().ranks, 24);
  const int64_t affordable = microbatches * tries / kPlentyOfTries;
  microbatches = static_cast<int>(std::min<int64_t>(microbatches, std::max(fewest, affordable)));
  return problem;
}

/// A policy for scheduling as if the ranks had more memory. The excess is offloaded afterwards.
struct OffloadPolicy {
  double extra_capacity;  ///< In microbatches.
  Policy policy;
};

Problem with_extra_capacity(Problem problem, double microbatches) {
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    const double size = problem.activations[rank] * (1 + 1e-12);
    problem.capacity[rank] =
        std::max(problem.capacity[rank] + microbatches * size, size + problem.temporary[rank]);
  }
  problem.bound = lower_bound(problem);
  return problem;
}

Solution schedule_with_offloads(const Problem& problem, const OffloadPolicy& setting) {
  const Solution relaxed =
      list_schedule(with_extra_capacity(problem, setting.extra_capacity), setting.policy);
  std::optional<Rows> rows = add_offloads(problem, relaxed.rows);
  if (!rows) return {};
  const double score = problem.score(*rows);
  return {std::move(*rows), score};
}

}  // namespace

Solution construct(const Problem& problem, int64_t effort, Random& random) {
  Problem sample = shortened(problem, effort / run_effort(problem));
  sample.bound = lower_bound(sample);
  const Policy policy = tune(
      effort / run_effort(sample), sample.bound, [&] { return random_policy(sample, random); },
      [&](const Policy& best) { return mutated(sample, best, random); },
      [&](const Policy& tried) { return list_schedule(sample, tried).score; });
  return list_schedule(problem, policy);
}

Solution construct_with_offloads(const Problem& problem, double goal, int64_t effort,
                                 Random& random) {
  constexpr int64_t kRunsPerTry = 5;
  const Problem sample = shortened(problem, effort / run_effort(problem) / kRunsPerTry);
  const double max_extra = 2.5 * std::ranges::max(full_speed_in_flight(problem)) + 2;
  const auto draw = [&] {
    const double share = random.uniform();
    const double extra_capacity = share * share * max_extra;
    OffloadPolicy setting{extra_capacity,
                          random_policy(with_extra_capacity(sample, extra_capacity), random)};
    setting.policy.max_held = random.uniform() * std::ranges::min(problem.capacity);
    return setting;
  };
  const auto vary = [&](OffloadPolicy setting) {
    switch (random.below(4)) {
      case 0:
        setting.extra_capacity =
            std::abs(setting.extra_capacity + random_change(random, 2 + setting.extra_capacity));
        break;
      case 1: setting.policy.max_held *= 1 + random_change(random, 1); break;
      default: setting.policy = mutated(sample, std::move(setting.policy), random);
    }
    return setting;
  };
  const bool whole = sample.size() == problem.size();
  OffloadPolicy best =
      tune(effort / run_effort(sample) / kRunsPerTry, whole ? goal : 0, draw, vary,
           [&](const OffloadPolicy& tried) { return schedule_with_offloads(sample, tried).score; });
  if (Solution found = schedule_with_offloads(problem, best); !found.rows.empty()) return found;

  // Memory held for a weight gradient cannot be offloaded, so try again without split backwards.
  for (Policy::Stage& stage : best.policy.stages) stage.fused = true;
  return schedule_with_offloads(problem, best);
}

}  // namespace tilewright::pipeline
