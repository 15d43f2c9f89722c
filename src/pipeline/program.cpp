// Adds sends and receives to a schedule.
//
// The computations are put in one order, that in which they finish, and each message enters the
// sender's and the receiver's programs at its producer's place in that order. All programs are then
// parts of a single sequence, whose first unfinished step can always run: hence no deadlock, even
// if every transfer blocks. And a receive is posted just before the computation during which its
// message arrives, which is early enough to overlap and too late to hold up other transfers.

#include "pipeline/program.h"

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

/// Gives every computation some time, so that each finishes after all that it waits for.
Model without_ties(Model model) {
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

Rows with_transfers(const Plan& plan, const Costs& costs) {
  const Shape& shape = plan.shape;
  const Tasks tasks(plan);
  const timeline::Schedule times =
      timeline::simulate(tasks.lay_out(without_ties(Model(shape, costs))));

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
    const auto [rank, index] = tasks.spot(task);
    const Action action = plan.rows[rank][index];
    const auto send = [&, rank = rank](Kind kind) {
      rows[rank].push_back(with_kind(action, kind));
      const Action receive = other_end(rows[rank].back());
      rows[shape.placement[receive.stage]].push_back(receive);
    };
    rows[rank].push_back(action);
    if (action.kind == Kind::Forward && shape.crosses(action.stage)) send(Kind::SendForward);
    if (propagates(action) && shape.crosses(action.stage - 1)) send(Kind::SendBackward);
  }
  return rows;
}

}  // namespace

Rows programs(const Plan& plan, const Costs& costs, bool training) {
  const Plan work = filtered(plan, [](Action action) { return !is_bookkeeping(action); });
  Rows rows = any_action(work.rows, is_transfer) ? work.rows : with_transfers(work, costs);
  for (Row& row : rows) {
    // Leaving steps out of one sequence cannot make it deadlock.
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
