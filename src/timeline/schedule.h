#pragma once

#include <limits>
#include <string>
#include <vector>

#include "timeline/timeline.h"

namespace tilewright::timeline {

/// The start and the finish of a task that a deadlock kept from running.
inline constexpr double kNever = std::numeric_limits<double>::infinity();

/// All but `idle` are 0 for a resource that ran nothing.
struct ResourceUse {
  double busy = 0;
  double idle = 0;  ///< The rest of the makespan.
  double first_start = 0;
  double last_finish = 0;
};

struct PoolUse {
  struct Step {
    double time;
    double level;
  };

  double peak = 0;
  double left = 0;          ///< Still allocated at the end.
  std::vector<Step> curve;  ///< The level after each change, in order; several may share a time.
};

/// Why one task cannot start.
struct Wait {
  enum class Reason {
    kTurn,        ///< `on` is the next task of the same resource.
    kDependency,  ///< It depends on `on`.
    kMeeting,     ///< It must meet `on`.
    kMemory,      ///< `amount` does not fit in `pool`, some of which `on` would release.
  };

  TaskId task;
  Reason reason;
  TaskId on;  ///< Unset for memory that no other task could supply.
  PoolId pool = {};
  double amount = 0;
};

/// When everything happens. After a deadlock the figures cover the tasks that did run.
struct Schedule {
  Timeline timeline;
  Table<Task, double> start;
  Table<Resource, ResourceUse> resources;
  Table<Pool, PoolUse> pools;
  double makespan = 0;

  /// A chain from time 0 to the makespan, in which each task's finish is what let the next start.
  std::vector<TaskId> critical_path;

  /// Empty if every task ran. Otherwise a cycle: each waits on the next, and the last on the first.
  /// The exception is memory that can never be had, which is a single wait on no task.
  std::vector<Wait> deadlock;

  bool deadlocked() const { return !deadlock.empty(); }
  bool ran(TaskId task) const { return start[task] != kNever; }
  double finish(TaskId task) const { return start[task] + timeline.tasks()[task].duration; }
};

/// Starts each task as early as it can, in O(n log n) and always with the same result. A deadlock
/// is an answer, not an error. Releasing more than a pool holds is an `ArgumentError`.
Schedule simulate(Timeline timeline);

/// The deadlock in words, a wait to a line; empty if there is none.
std::string explain_deadlock(const Schedule& schedule);

}  // namespace tilewright::timeline
