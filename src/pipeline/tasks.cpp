#include "pipeline/tasks.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "support/interrupt.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

using timeline::TaskId;

/// The name in pictures, where every second stage of a rank is in lower case.
std::string_view label(Action action, bool lower_case) {
  if (is_offloading(action)) return action.kind == Kind::Reload ? "reload" : "offload";
  if (!computes(action) || !lower_case) return action.kind_text();
  return std::string_view("fiwb").substr(static_cast<size_t>(action.kind), 1);
}

}  // namespace

TaskGraph::TaskGraph(const Rows& rows, const CostModel& model, Memory memory)
    : rows_(rows), model_(model) {
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    const Row& row = rows[rank];
    first_.push_back(first_.back() + static_cast<uint32_t>(row.size()));
    for (size_t index = 0; index < row.size(); ++index) {
      const Kind kind = row[index].kind;
      if (kind == Kind::Offload || kind == Kind::Reload) copies_.push_back({rank, index});
    }
  }
  timeline::Timeline work;
  work.reserve(first_.back() + copies_.size(), 2 * (shape_.passes() + copies_.size()));
  add_tasks(work);
  add_dependencies(work);
  add_rendezvous(work);
  if (memory == Memory::kInPools) add_memory(work);
  times_ = timeline::simulate(std::move(work));
}

Position TaskGraph::position(TaskId task) const {
  if (is_copy(task)) return copies_[task.index - first_.back()];
  const int rank =
      static_cast<int>(std::ranges::upper_bound(first_, task.index) - first_.begin()) - 1;
  return {rank, task.index - first_[rank]};
}

Action TaskGraph::action(TaskId task) const {
  const auto [rank, index] = position(task);
  return without_overlap(rows_[rank][index]);
}

void TaskGraph::for_each_action(auto visit) const {
  TaskId task{0};
  for (const Row& row : rows_) {
    for (const Action action : row) {
      poll_interrupt(task.index);
      visit(task, action);
      ++task.index;
    }
  }
}

void TaskGraph::add_tasks(timeline::Timeline& work) const {
  std::vector<timeline::ResourceId> ranks, links;
  std::vector<bool> lower_case(shape_.stages());
  for (const std::vector<int>& stages : shape_.stages_by_rank()) {
    const std::string name = cat("rank ", ranks.size());
    const bool copies = std::ranges::any_of(rows_[ranks.size()], is_offloading);
    ranks.push_back(work.add_resource(name));
    links.push_back(copies ? work.add_resource(name + " link") : timeline::ResourceId{});
    for (size_t chunk = 1; chunk < stages.size(); chunk += 2) lower_case[stages[chunk]] = true;
  }
  for_each_action([&](TaskId, Action action) {
    work.add_task(ranks[shape_.placement[action.stage]], model_.cost(action).duration,
                  label(action, lower_case[action.stage]), action.microbatch);
  });
  for (const auto& [rank, index] : copies_) {
    const Action action = rows_[rank][index];
    const double duration = model_.cost(action).copy;
    if (std::isinf(duration)) {
      throw ScheduleError("the schedule offloads, so its costs need an offload_bandwidth");
    }
    work.add_task(links[rank], duration, label(action, false), action.microbatch);
  }
}

void TaskGraph::add_dependencies(timeline::Timeline& work) const {
  std::vector<TaskId> forwards(shape_.passes()), backwards(shape_.passes());
  for_each_action([&](TaskId task, Action action) {
    if (action.kind == Kind::Forward) forwards[shape_.pass(action)] = task;
    if (computes_input_gradient(action)) backwards[shape_.pass(action)] = task;
  });
  for (int stage = 0; stage + 1 < shape_.stages(); ++stage) {
    for (int microbatch = 0; microbatch < shape_.microbatches; ++microbatch) {
      const size_t here = shape_.pass(stage, microbatch);
      const size_t next = shape_.pass(stage + 1, microbatch);
      work.depend(forwards[next], forwards[here], model_.stages[stage][Kind::Forward].delay);
      work.depend(backwards[here], backwards[next], model_.stages[stage + 1][Kind::Input].delay);
    }
  }
  if (copies_.empty()) return;

  std::unordered_map<size_t, TaskId> copies_out;
  for_each_copy([&](TaskId copy, Position position) {
    const Action action = rows_[position.rank][position.index];
    work.depend(copy, task(position));
    if (action.kind == Kind::Offload) copies_out[shape_.pass(action)] = copy;
    if (action.kind == Kind::Reload) work.depend(backwards[shape_.pass(action)], copy);
  });
  for_each_action([&](TaskId task, Action action) {
    if (action.kind == Kind::WaitOffload) work.depend(task, copies_out.at(shape_.pass(action)));
  });
}

void TaskGraph::add_rendezvous(timeline::Timeline& work) const {
  const auto key = [&](Action transfer) {
    return shape_.pass(transfer) << 8 | static_cast<size_t>(transfer.kind);
  };
  std::unordered_map<size_t, TaskId> unmatched;
  for_each_action([&](TaskId task, Action action) {
    if (!is_transfer(action)) return;
    if (const auto partner = unmatched.extract(key(matching_transfer(action)))) {
      work.rendezvous(task, partner.mapped());
    } else {
      unmatched[key(action)] = task;
    }
  });
}

void TaskGraph::add_memory(timeline::Timeline& work) const {
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    const timeline::PoolId pool = work.add_pool(cat("rank ", rank, " memory"));
    work.allocate(task({rank, 0}), pool, model_.fixed_memory[rank]);
    for (size_t index = 0; index < rows_[rank].size(); ++index) {
      const ActionCost& cost = model_.cost(rows_[rank][index]);
      work.allocate(task({rank, index}), pool, cost.taken);
      work.release(task({rank, index}), pool, cost.freed);
    }
  }
}

}  // namespace tilewright::pipeline
