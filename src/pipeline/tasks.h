#pragma once

#include <vector>

#include "pipeline/cost_model.h"
#include "timeline/schedule.h"

namespace tilewright::pipeline {

/// Where an action is in a schedule's rows.
struct Position {
  int rank;
  size_t index;
};

/// A schedule's rows, simulated on a timeline. Each action is a task on its rank, and only
/// computations take time. If there are sends and receives, each blocks until its partner is ready.
/// An offload or a reload also starts a second task, the copy, on the rank's link to the store.
class TaskGraph {
 public:
  enum class Memory { kLeftOut, kInPools };

  /// `rows` and `model` must outlive this.
  TaskGraph(const Rows& rows, const CostModel& model, Memory memory = Memory::kLeftOut);

  const timeline::Schedule& times() const { return times_; }

  timeline::TaskId task(Position position) const {
    return {first_[position.rank] + static_cast<uint32_t>(position.index)};
  }

  /// The position of a task's action. For a copy, that is the action that started the copy.
  Position position(timeline::TaskId task) const;
  Action action(timeline::TaskId task) const;
  bool is_copy(timeline::TaskId task) const { return task.index >= first_.back(); }

  /// Calls `visit(task, position)` for each copy.
  void for_each_copy(auto visit) const {
    for (uint32_t at = 0; at < copies_.size(); ++at) {
      visit(timeline::TaskId{first_.back() + at}, copies_[at]);
    }
  }

 private:
  void add_tasks(timeline::Timeline& work) const;
  void add_dependencies(timeline::Timeline& work) const;
  void add_rendezvous(timeline::Timeline& work) const;
  void add_memory(timeline::Timeline& work) const;
  void for_each_action(auto visit) const;

  const Rows& rows_;
  const CostModel& model_;
  const Shape& shape_ = model_.shape;
  std::vector<uint32_t> first_ = {0};  ///< Each rank's first task, and then the first copy.
  std::vector<Position> copies_;
  timeline::Schedule times_;
};

}  // namespace tilewright::pipeline
