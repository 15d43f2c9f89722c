// The search times schedules with simulators of its own, which must agree with the timeline.

#include <gtest/gtest.h>

#include <vector>

#include "pipeline/search/methods.h"
#include "pipeline/search/sweeper.h"

namespace tilewright::pipeline {
namespace {

/// Fills the cost table directly, so it also has terms that `Costs` cannot express: memory that an
/// action needs only as it runs, and a different time or delay for each direction.
Problem random_problem(Random& random, int max_ranks, int max_chunks, int max_microbatches) {
  const int ranks = 1 + random.below(max_ranks);
  const auto place = random.chance(0.5) ? looped_placement : zigzag_placement;
  CostModel model(
      {ranks, 1 + random.below(max_microbatches), place(ranks, 1 + random.below(max_chunks))}, {});
  const auto maybe = [&] { return random.chance(0.5) ? random.between(0, 1) : 0; };
  for (int index = 0; index < model.shape.stages(); ++index) {
    StageCosts& stage = model.stages[index];
    const double saved = random.between(0.2, 1);
    const double held = random.between(0, 1.5) * saved;
    const double back = model.shape.crosses(index - 1) ? maybe() : 0;
    const auto cost = [&](double delay, double net) {
      const double temporary = maybe();
      return ActionCost{random.between(0.1, 2), delay, temporary + std::max(net, 0.0),
                        temporary + std::max(-net, 0.0)};
    };
    stage[Kind::Forward] = cost(model.shape.crosses(index) ? maybe() : 0, saved);
    stage[Kind::Input] = cost(back, held - saved);
    stage[Kind::Backward] = cost(back, -saved);
    stage[Kind::Weight] = {.duration = random.between(0.1, 2), .freed = held};
    stage[Kind::Offload] = {.copy = random.between(0, 2)};
    stage[Kind::WaitOffload] = {.freed = saved};
    stage[Kind::Reload] = {.taken = saved, .copy = random.between(0, 2)};
  }
  const Objective objective = random.chance(0.5) ? Objective::Span : Objective::Makespan;
  Problem problem(model, std::vector<double>(ranks), objective);
  for (int rank = 0; rank < ranks; ++rank) {
    problem.capacity[rank] =
        problem.activations[rank] * random.between(1, 4) + problem.temporary[rank];
  }
  return problem;
}

void expect_as_on_the_timeline(const Problem& problem, const Solution& solution) {
  EXPECT_NEAR(solution.score, problem.score(solution.rows), 1e-9);
  EXPECT_TRUE(problem.fits(solution.rows));
}

TEST(PipelineSearch, ListSchedulingAndSweepsAgreeWithTheTimeline) {
  Random random;
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const Problem problem = random_problem(random, 4, 3, 8);
    Solution solution = construct(problem, 10 * problem.size(), random);
    expect_as_on_the_timeline(problem, solution);

    Sweeper sweeper(problem, solution.rows, random);
    for (int sweep = 0; sweep < 4; ++sweep) {
      solution.score = sweeper.sweep({.noise = 1, .ceiling = solution.score + 1});
      sweeper.save(solution.rows);
      number_weight_gradients(solution.rows, problem.shape().stages());
      expect_as_on_the_timeline(problem, solution);
      EXPECT_LE(lower_bound(problem), solution.score + 1e-9);
    }
  }
}

TEST(PipelineSearch, TheExactSearchAgreesWithTheTimelineAndIsNeverBeaten) {
  Random random;
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    const Problem problem = random_problem(random, 2, 2, 2);
    Solution exact;
    ASSERT_TRUE(search_exactly(problem, exact, 10'000'000));
    expect_as_on_the_timeline(problem, exact);
    EXPECT_LE(lower_bound(problem), exact.score + 1e-9);

    Solution heuristic = construct(problem, 30 * problem.size(), random);
    refine(problem, heuristic, 30 * problem.size(), random);
    EXPECT_LE(exact.score, heuristic.score + 1e-9);
  }
}

TEST(PipelineSearch, PlannedOffloadsFit) {
  Random random;
  int offloading = 0;
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    const Problem problem = random_problem(random, 4, 2, 8);
    const Solution solution = construct_with_offloads(problem, 0, 50 * problem.size(), random);
    if (solution.rows.empty()) continue;
    offloading += any_action(solution.rows, is_offloading);
    EXPECT_TRUE(problem.fits(solution.rows));
    EXPECT_LE(lower_bound(problem, true), solution.score + 1e-9);
  }
  EXPECT_GT(offloading, 10);
}

}  // namespace
}  // namespace tilewright::pipeline
