#include "pipeline/search/problem.h"

#include <algorithm>
#include <queue>
#include <utility>

#include "pipeline/tasks.h"

namespace tilewright::pipeline {

Problem::Problem(CostModel of_costs, const std::vector<double>& cap, Objective objective)
    : model(std::move(of_costs)), stages_of(shape().stages_by_rank()), distance{0} {
  for (int step = 0; step < steps(); ++step) {
    const StageCosts& stage = model.stages[stage_at(step)];
    const double time =
        step < shape().stages() ? stage.time(Kind::Forward) : stage.quickest_input();
    distance.push_back(distance.back() + time + delay_after(step));
  }
  for (int rank = 0; rank < shape().ranks; ++rank) {
    capacity.push_back(cap[rank] * (1 + 1e-12) - model.fixed_memory[rank]);
    offset.push_back(objective == Objective::Span ? -distance[stages_of[rank].front()] : 0);
  }
  work = activations = temporary = std::vector<double>(shape().ranks);
  for (int stage = 0; stage < shape().stages(); ++stage) {
    const StageCosts& costs = model.stages[stage];
    const int rank = shape().placement[stage];
    work[rank] += costs.time(Kind::Forward) + costs.quickest_backward();
    activations[rank] += costs.activations();
    temporary[rank] = std::max(temporary[rank], costs.temporary());
  }
  if (const double longest = std::ranges::max(work); longest > 0) interval = longest;
  remainder.assign(steps() + 1, -std::numeric_limits<double>::infinity());
  for (int step = steps(); step-- > 0;) {
    remainder[step] = distance[step + 1] - distance[step] + remainder[step + 1];
    if (step < shape().stages()) continue;
    const double here = model.stages[stage_at(step)].quickest_backward() + offset[rank_at(step)];
    remainder[step] = std::max(remainder[step], here);
  }
}

bool Problem::may_fuse(int stage) const {
  const StageCosts& costs = model.stages[stage];
  return beats(costs.time(Kind::Backward), costs.time(Kind::Input) + costs.time(Kind::Weight)) ||
         costs[Kind::Input].taken > 0;
}

bool Problem::fits(const Rows& rows) const {
  for (int rank = 0; rank < shape().ranks; ++rank) {
    if (!allows(rank, model.peak(rank, rows[rank]))) return false;
  }
  return true;
}

double Problem::score(const Rows& rows) const {
  const TaskGraph tasks(rows, model);
  const timeline::Schedule& times = tasks.times();
  if (times.deadlocked()) throw InternalError(timeline::explain_deadlock(times));
  double worst = 0;
  for (int rank = 0; rank < shape().ranks; ++rank) {
    worst = std::max(worst, times.finish(tasks.task({rank, rows[rank].size() - 1})) + offset[rank]);
  }
  return worst;
}

void number_weight_gradients(Rows& rows, int stages) {
  std::vector<std::queue<int>> waiting(stages);
  for (Row& row : rows) {
    for (Action& action : row) {
      if (action.kind == Kind::Input) waiting[action.stage].push(action.microbatch);
      if (action.kind != Kind::Weight) continue;
      action.microbatch = waiting[action.stage].front();
      waiting[action.stage].pop();
    }
  }
}

}  // namespace tilewright::pipeline
