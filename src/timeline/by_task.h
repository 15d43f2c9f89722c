#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "support/interrupt.h"
#include "timeline/timeline.h"

namespace tilewright::timeline {

/// An index from each task to the rows of a table that name it, in compressed sparse row form. A
/// vector for each task would take more memory than the rest of the simulation.
template <class Row>
class ByTask {
 public:
  ByTask(const IdTable<Row>& rows, size_t task_count)
      : rows_(rows), first_(rows.empty() ? 0 : task_count + 1), order_(rows.size()) {
    for (const Row& row : rows) ++first_[row.task.index];
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    // Filling backwards turns each task's end into its beginning, and keeps its rows in order.
    for (uint32_t index = rows.size(); index-- > 0;) {
      poll_interrupt(index);
      order_[--first_[rows[{index}].task.index]] = {index};
    }
  }

  template <class Visit>
  void for_each(TaskId task, Visit visit) const {
    if (first_.empty()) return;
    for (uint32_t at = first_[task.index]; at < first_[task.index + 1]; ++at) {
      visit(rows_[order_[at]]);
    }
  }

 private:
  const IdTable<Row>& rows_;
  std::vector<uint32_t> first_;
  std::vector<Id<Row>> order_;
};

}  // namespace tilewright::timeline
