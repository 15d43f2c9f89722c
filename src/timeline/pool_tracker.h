#pragma once

#include <optional>
#include <vector>

#include "timeline/by_task.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {

/// The total that a task and its partner allocate from one pool.
struct Request {
  PoolId pool;
  double amount;
};

/// Tracks how much of each pool is allocated during a simulation.
class PoolTracker {
 public:
  PoolTracker(const Timeline& timeline, IdTable<Pool, PoolUse>& pools);

  /// A request for each pool that `task` or its partner allocates from. Valid until the next call.
  const std::vector<Request>& requests(TaskId task);

  bool fits(const Request& request) const;
  bool fits_when_empty(const Request& request) const;

  /// The first request of `task` and its partner that does not fit now.
  std::optional<Request> first_unmet_request(TaskId task);

  /// Allocates the requests of `task` and its partner.
  void allocate(TaskId task, double now);

  /// Applies each release of `task`, and calls `released(pool)` after it.
  template <class Released>
  void release(TaskId task, double now, Released released) {
    changes_.for_each(task, [&](const MemoryChange& change) {
      if (change.amount > 0) return;
      apply_release(change, now);
      released(change.pool);
    });
  }

 private:
  void apply_release(const MemoryChange& change, double now);

  const Timeline& timeline_;
  IdTable<Pool, PoolUse>& pools_;
  ByTask<MemoryChange> changes_;
  std::vector<Request> requests_;
};

/// The cycle of waits in a simulation that stopped with tasks left, for `Schedule::deadlock`. Tasks
/// that only wait for the cycle are left out.
std::vector<Wait> find_deadlock(const Schedule& schedule, PoolTracker& tracker);

}  // namespace tilewright::timeline
