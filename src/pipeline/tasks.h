#pragma once

#include <vector>

#include "pipeline/model.h"
#include "timeline/schedule.h"

namespace tilewright::pipeline {

/// Where an action is in a plan.
struct Spot {
  int rank;
  size_t index;
};

/// A plan as work for the timeline. Each action is a task on its rank, where only computations take
/// time. Sends and receives, if the plan has them, block until they meet. An offload or a reload
/// also sets off a second task, the copy, on the rank's link.
class Tasks {
 public:
  enum class Memory { kLeftOut, kInPools };

  /// `plan` must outlive this.
  explicit Tasks(const Plan& plan);

  timeline::Timeline lay_out(const Model& model, Memory memory = Memory::kLeftOut) const;

  timeline::TaskId task(Spot spot) const {
    return {first_[spot.rank] + static_cast<uint32_t>(spot.index)};
  }

  /// For a copy, the action that set it off.
  Spot spot(timeline::TaskId task) const;
  bool is_copy(timeline::TaskId task) const { return task.index >= first_.back(); }

  /// Calls `visit(task, spot)` for each copy.
  void for_each_copy(auto visit) const {
    for (uint32_t at = 0; at < copies_.size(); ++at) {
      visit(timeline::TaskId{first_.back() + at}, copies_[at]);
    }
  }

 private:
  void add_tasks(timeline::Timeline& work, const Model& model) const;
  void add_dependencies(timeline::Timeline& work, const Model& model) const;
  void add_meetings(timeline::Timeline& work) const;
  void add_memory(timeline::Timeline& work, const Model& model) const;
  void for_each_action(auto visit) const;

  const Plan& plan_;
  std::vector<uint32_t> first_;  ///< Each rank's first task, and then the first copy.
  std::vector<Spot> copies_;
};

/// `plan` with only the actions that pass `keep`.
Plan filtered(const Plan& plan, bool (*keep)(Action));

}  // namespace tilewright::pipeline
