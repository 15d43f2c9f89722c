#pragma once

// The order of a GPU's work. A task runs as late as it can: only when the host waits for it, or for
// something that was ordered after it. So a missing event gives wrong data every time.

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace emulation {

using Work = std::function<void()>;

class Task {
 public:
  using Pointer = std::shared_ptr<Task>;

  Task(Work work, std::vector<Pointer> after) : work_(std::move(work)), after_(std::move(after)) {
    ++waiting;
  }

  bool done() const { return finished_at_ != 0; }

  /// Counts the tasks that have run, this one included.
  long finished_at() const { return finished_at_; }

  /// Runs it, after what it waits for, and nothing else. Null is a task that is done.
  static void finish(const Pointer& goal) {
    for (std::vector<Pointer> path = {goal}; !path.empty();) {
      const Pointer task = path.back();
      if (!task || task->done()) {
        path.pop_back();
      } else if (!task->after_.empty()) {
        path.push_back(std::move(task->after_.back()));
        task->after_.pop_back();
      } else {
        task->finished_at_ = ++clock_;
        --waiting;
        if (const Work work = std::exchange(task->work_, {})) work();
      }
    }
  }

  static inline long waiting = 0;

 private:
  static inline long clock_ = 0;

  Work work_;
  std::vector<Pointer> after_;
  long finished_at_ = 0;
};

}  // namespace emulation
