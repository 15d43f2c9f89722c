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

double Problem::work(int rank) const {
  double total = 0;
  for (const int stage : stages_of[rank]) {
    total += model.stages[stage].time(Kind::Forward) + model.stages[stage].quickest_backward();
  }
  return total;
}

double Problem::interval() const {
  double longest = 0;
  for (int rank = 0; rank < shape().ranks; ++rank) longest = std::max(longest, work(rank));
  return longest > 0 ? longest : 1;
}

double Problem::activations(int rank) const {
  double total = 0;
  for (const int stage : stages_of[rank]) total += model.stages[stage].activations();
  return total;
}

double Problem::temporary(int rank) const {
  double largest = 0;
  for (const int stage : stages_of[rank])
    largest = std::max(largest, model.stages[stage].temporary());
  return largest;
}

bool Problem::fits(const Rows& rows) const {
  for (int rank = 0; rank < shape().ranks; ++rank) {
    if (!allows(rank, model.peak(rank, rows[rank]))) return false;
  }
  return true;
}

double Problem::score(const Rows& rows) const {
  const Plan plan{.shape = shape(), .rows = rows};
  const TaskGraph tasks(plan);
  const timeline::Schedule times = timeline::simulate(tasks.to_timeline(model));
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
