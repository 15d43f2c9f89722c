#pragma once

#include <optional>
#include <vector>

#include "timeline/by_task.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {

/// All that a task and its partner take from one pool.
struct Request {
  PoolId pool;
  double amount;
};

/// Keeps the pools' accounts during a simulation.
class Ledger {
 public:
  Ledger(const Timeline& timeline, Table<Pool, PoolUse>& pools);

  /// One for each pool that `task` or its partner allocates from. Valid until the next call.
  const std::vector<Request>& requests(TaskId task);

  bool fits(const Request& request) const;
  bool fits_when_empty(const Request& request) const;

  /// The first request of `task` and its partner that does not fit now.
  std::optional<Request> shortfall(TaskId task);

  /// Takes what `task` and its partner request.
  void allocate(TaskId task, double now);

  /// Gives back what `task` releases, and calls `released(pool)` for each part.
  template <class Released>
  void release(TaskId task, double now, Released released) {
    changes_.for_each(task, [&](const MemoryChange& change) {
      if (change.amount > 0) return;
      give_back(change, now);
      released(change.pool);
    });
  }

 private:
  void give_back(const MemoryChange& change, double now);

  const Timeline& timeline_;
  Table<Pool, PoolUse>& pools_;
  ByTask<MemoryChange> changes_;
  std::vector<Request> requests_;
};

}  // namespace tilewright::timeline
