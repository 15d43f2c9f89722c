// Iterated local search: sweep until nothing improves, disturb the result, and go back to it if
// what follows is worse.

#include <algorithm>
#include <tuple>
#include <utility>

#include "pipeline/search/methods.h"
#include "pipeline/search/sweeper.h"

namespace tilewright::pipeline {
namespace {

/// Times are in units of an average action's.
Licence disturbance(const Problem& problem, double score, double unit, Random& random) {
  Licence licence{.noise = 1e-6 * unit,
                  .ceiling = score + std::max(0.0, random.between(-2, 2)) * unit};
  if (random.chance(0.4)) {
    licence.noise = random.between(0, 3) * unit;
    return licence;
  }
  const int stages = problem.shape().stages();
  licence.push = random.between(0, 4) * unit;
  licence.kind = static_cast<Kind>(random.below(3));
  licence.first_stage = std::max(0, random.below(2 * stages) - stages);
  licence.last_stage = licence.first_stage + random.below(2 * stages);
  return licence;
}

}  // namespace

void refine(const Problem& problem, Solution& best, int64_t effort, Random& random) {
  int64_t sweeps = effort / problem.size();
  if (sweeps < 2 || !beats(problem.bound, best.score)) return;
  double unit = 0;
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    unit += problem.work(rank) / (3 * problem.shape().stages());
  }
  const Licence ties_only{.noise = 1e-6 * unit};

  Sweeper sweeper(problem, best.rows, random);
  double score = best.score;
  const auto sweep = [&](const Licence& licence) {
    --sweeps;
    const double before = std::exchange(score, sweeper.sweep(licence));
    if (beats(score, best.score)) {
      best.score = score;
      sweeper.save(best.rows);
    }
    return beats(score, before);
  };
  const auto unfinished = [&] { return sweeps > 0 && beats(problem.bound, best.score); };

  auto kept = std::pair(sweeper, score);
  while (unfinished()) {
    for (int in_vain = 0; in_vain < 2 && unfinished();)
      in_vain = sweep(ties_only) ? 0 : in_vain + 1;
    if (!beats(kept.second, score) || score < best.score + random.uniform() * unit) {
      kept.first = sweeper;
      kept.second = score;
    } else {
      std::tie(sweeper, score) = kept;
    }
    if (random.chance(0.5)) sweep(ties_only);  // so that disturbances come from both ends
    sweep(disturbance(problem, score, unit, random));
  }
  number_weight_gradients(best.rows, problem.shape().stages());
}

}  // namespace tilewright::pipeline
