// Iterated local search: sweep until nothing improves, and perturb the result. If the next local
// optimum is much worse, return to the one before it.

#include <algorithm>
#include <tuple>
#include <utility>

#include "pipeline/search/methods.h"
#include "pipeline/search/sweeper.h"

namespace tilewright::pipeline {
namespace {

/// `unit` is the duration of an average action.
Perturbation random_perturbation(const Problem& problem, double score, double unit,
                                 Random& random) {
  Perturbation perturbation{.noise = 1e-6 * unit,
                            .ceiling = score + std::max(0.0, random.between(-2, 2)) * unit};
  if (random.chance(0.4)) {
    perturbation.noise = random.between(0, 3) * unit;
    return perturbation;
  }
  const int stages = problem.shape().stages();
  perturbation.bias = random.between(0, 4) * unit;
  perturbation.kind = static_cast<Kind>(random.below(3));
  perturbation.first_stage = std::max(0, random.below(2 * stages) - stages);
  perturbation.last_stage = perturbation.first_stage + random.below(2 * stages);
  return perturbation;
}

}  // namespace

void refine(const Problem& problem, Solution& best, int64_t effort, Random& random) {
  int64_t sweeps = effort / problem.size();
  if (sweeps < 2 || !beats(problem.bound, best.score)) return;
  double unit = 0;
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    unit += problem.work[rank] / (3 * problem.shape().stages());
  }
  const Perturbation ties_only{.noise = 1e-6 * unit};

  Sweeper sweeper(problem, best.rows, random);
  double score = best.score;
  const auto sweep = [&](const Perturbation& perturbation) {
    --sweeps;
    const double before = std::exchange(score, sweeper.sweep(perturbation));
    if (beats(score, best.score)) {
      best.score = score;
      sweeper.save(best.rows);
    }
    return beats(score, before);
  };
  const auto unfinished = [&] { return sweeps > 0 && beats(problem.bound, best.score); };

  auto kept = std::pair(sweeper, score);
  while (unfinished()) {
    for (int failures = 0; failures < 2 && unfinished();)
      failures = sweep(ties_only) ? 0 : failures + 1;
    if (!beats(kept.second, score) || score < best.score + random.uniform() * unit) {
      kept.first = sweeper;
      kept.second = score;
    } else {
      std::tie(sweeper, score) = kept;
    }
    if (random.chance(0.5)) sweep(ties_only);  // so that perturbations run in both directions
    sweep(random_perturbation(problem, score, unit, random));
  }
  number_weight_gradients(best.rows, problem.shape().stages());
}

}  // namespace tilewright::pipeline
