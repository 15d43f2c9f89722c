// Adds sends and receives to a schedule.
//
// The computations of all ranks are sorted by their finish times. Each message is added to both the
// sender's and the receiver's program right after its producer in that order. Every program is then
// a subsequence of one global sequence, whose first unfinished step can always run, so nothing
// deadlocks even if every transfer blocks. A receive is posted just before the computation during
// which its message arrives, so it overlaps that computation and delays no earlier transfer.

#include <algorithm>
#include <cmath>

#include "pipeline/tasks.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

bool is_forward(Action action) {
  return action.kind == Kind::Forward || action.kind == Kind::SendForward ||
         action.kind == Kind::ReceiveForward;
}

/// Gives every computation a positive duration, so that it ends strictly after its dependencies.
CostModel with_positive_durations(CostModel model) {
  double longest = 0;
  for (const StageCosts& stage : model.stages) {
    for (const ActionCost& cost : stage.by_kind) {
      longest = std::max({longest, cost.duration, cost.delay});
    }
  }
  for (StageCosts& stage : model.stages) {
    for (const Kind kind : kComputations) {
      stage[kind].duration =
          std::isnormal(longest) ? std::max(stage.time(kind), longest * 1e-6) : 1;
    }
    for (ActionCost& cost : stage.by_kind) cost.copy = 0;
  }
  return model;
}

Rows with_transfers(const Shape& shape, const Rows& computations, const Costs& costs) {
  const CostModel model = with_positive_durations(CostModel(shape, costs));
  const TaskGraph tasks(computations, model);
  const timeline::Schedule& times = tasks.times();

  std::vector<timeline::TaskId> order;
  times.timeline.tasks().for_each([&](timeline::TaskId task, const timeline::Task&) {
    if (!tasks.is_copy(task)) order.push_back(task);
  });
  uint64_t steps = 0;
  std::ranges::stable_sort(order, {}, [&](timeline::TaskId task) {
    poll_interrupt(++steps);
    return times.finish(task);
  });

  Rows rows(shape.ranks);
  for (const timeline::TaskId task : order) {
    poll_interrupt(++steps);
    const Action action = tasks.action(task);
    const int rank = shape.placement[action.stage];
    const auto send = [&](Kind kind) {
      rows[rank].push_back(with_kind(action, kind));
      const Action receive = matching_transfer(rows[rank].back());
      rows[shape.placement[receive.stage]].push_back(receive);
    };
    rows[rank].push_back(action);
    if (action.kind == Kind::Forward && shape.crosses(action.stage)) send(Kind::SendForward);
    if (computes_input_gradient(action) && shape.crosses(action.stage - 1))
      send(Kind::SendBackward);
  }
  return rows;
}

}  // namespace

Rows programs(const Plan& plan, const Costs& costs, bool training) {
  Rows rows = plan.rows;
  for (Row& row : rows) std::erase_if(row, is_bookkeeping);
  if (!any_action(rows, is_transfer)) rows = with_transfers(plan.shape, rows, costs);
  for (Row& row : rows) {
    // Removing steps from the global sequence cannot make it deadlock.
    if (!training) std::erase_if(row, [](Action action) { return !is_forward(action); });
    for (Action& action : row) action.joined = false;
  }
  return rows;
}

Row Schedule::program(int64_t rank, const Costs& costs, bool training) const {
  require_rank(plan_->shape, rank);
  return programs(*plan_, costs, training)[rank];
}

}  // namespace tilewright::pipeline
