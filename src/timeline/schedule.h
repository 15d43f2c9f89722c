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
    kQueued,      ///< `on` is the next task of the same resource.
    kDependency,  ///< The task depends on `on`.
    kRendezvous,  ///< The task must start together with `on`.
  };

  TaskId task;
  Reason reason;
  TaskId on;
};

/// The result of simulating a timeline. After a deadlock the figures cover the tasks that did run.
struct Schedule {
  Timeline timeline;
  IdTable<Task, double> start;
  IdTable<Resource, ResourceUse> resources;
  IdTable<Pool, PoolUse> pools;
  double makespan = 0;

  /// A chain from time 0 to the makespan, in which each task's finish is what let the next start.
  std::vector<TaskId> critical_path;

  /// Empty if every task ran. Otherwise a cycle: each task waits for the next, and the last for the
  /// first.
  std::vector<Wait> deadlock;

  bool deadlocked() const { return !deadlock.empty(); }
  bool ran(TaskId task) const { return start[task] != kNever; }
  double finish(TaskId task) const { return start[task] + timeline.tasks()[task].duration; }
};

/// Starts each task as early as possible, deterministically and in O(n log n). A deadlock is
/// reported in the result and is not thrown. Releasing more than a pool holds is an
/// `ArgumentError`.
Schedule simulate(Timeline timeline);

/// The cycle of waits in a simulation that stopped with tasks left, for `Schedule::deadlock`. Tasks
/// that only wait for the cycle are left out.
std::vector<Wait> find_deadlock(const Schedule& schedule);

/// Describes the deadlock, with one wait on each line. Empty if there is no deadlock.
std::string explain_deadlock(const Schedule& schedule);

}  // namespace tilewright::timeline
