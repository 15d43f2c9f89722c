#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"
#include "timeline/pool_tracker.h"

namespace tilewright::timeline {
namespace {

/// The wait-for graph of the tasks that never ran. Each has one edge, to another such task.
class WaitGraph {
 public:
  WaitGraph(const Schedule& schedule, PoolTracker& tracker)
      : tasks_(schedule.timeline.tasks()),
        tracker_(tracker),
        fronts_(schedule.timeline.resources().size()),
        releasers_(schedule.timeline.pools().size()) {
    tasks_.for_each([&](TaskId id, const Task& task) {
      if (!schedule.ran(id) && !front(id).task) fronts_[task.resource].task = id;
    });
    for (const auto& [task, dependent, delay] : schedule.timeline.dependencies()) {
      if (schedule.ran(task) || front(dependent).task != dependent) continue;
      fronts_[tasks_[dependent].resource].awaited = task;
    }
    for (const auto& [task, pool, amount] : schedule.timeline.memory_changes()) {
      if (amount < 0 && !schedule.ran(task)) releasers_[pool].push_back(task);
    }
  }

  Wait wait_of(TaskId task) {
    const auto [next, awaited] = front(task);
    // Pointing at the resource's first blocked task keeps the cycle short, however long the queue.
    if (next != task) return {task, Wait::Reason::kQueued, next};
    if (awaited) return {task, Wait::Reason::kDependency, awaited};

    const TaskId partner = tasks_[task].partner;
    if (partner && (front(partner).task != partner || front(partner).awaited)) {
      return {task, Wait::Reason::kRendezvous, partner};
    }

    const auto request = tracker_.first_unmet_request(task);
    if (!request) throw InternalError(cat("timeline: task ", task.index, " waits for nothing"));
    return {task, Wait::Reason::kMemory, supplier(task, *request), request->pool, request->amount};
  }

 private:
  /// The task that a resource stopped at, and a dependency that it still lacks.
  struct Front {
    TaskId task;
    TaskId awaited;
  };

  const Front& front(TaskId task) const { return fronts_[tasks_[task].resource]; }

  TaskId supplier(TaskId task, const Request& request) const {
    if (!tracker_.fits_when_empty(request)) return {};
    for (const TaskId releaser : releasers_[request.pool]) {
      if (releaser != task && releaser != tasks_[task].partner) return releaser;
    }
    return {};
  }

  const IdTable<Task>& tasks_;
  PoolTracker& tracker_;
  IdTable<Resource, Front> fronts_;
  IdTable<Pool, std::vector<TaskId>> releasers_;
};

std::string describe(const Timeline& timeline, TaskId task) {
  return cat(in_quotes(timeline.label(task)), " on ",
             printable(timeline.label(timeline.tasks()[task].resource)));
}

std::string describe_shortage(const Schedule& schedule, const Wait& wait) {
  const auto& [name, capacity] = schedule.timeline.pools()[wait.pool];
  const std::string need = cat("needs ", number_text(wait.amount), " of ", in_quotes(name));
  if (!wait.on && wait.amount > capacity) {
    return cat(need, ", whose capacity is only ", number_text(capacity));
  }
  return cat(need, ", where ", number_text(schedule.pools[wait.pool].left), " of ",
             number_text(capacity), " is in use, and ",
             wait.on ? cat("waits for ", describe(schedule.timeline, wait.on), " to release some")
                     : "no other task will release any");
}

std::string describe_reason(const Schedule& schedule, const Wait& wait) {
  const Timeline& timeline = schedule.timeline;
  switch (wait.reason) {
    case Wait::Reason::kQueued: return cat("is queued behind ", in_quotes(timeline.label(wait.on)));
    case Wait::Reason::kDependency: return cat("depends on ", describe(timeline, wait.on));
    case Wait::Reason::kRendezvous: return cat("waits to meet ", describe(timeline, wait.on));
    case Wait::Reason::kMemory: return describe_shortage(schedule, wait);
  }
  throw InternalError("timeline: a wait has no reason");
}

}  // namespace

std::vector<Wait> find_deadlock(const Schedule& schedule, PoolTracker& tracker) {
  WaitGraph graph(schedule, tracker);
  TaskId task{0};
  while (schedule.ran(task)) ++task.index;

  std::vector<Wait> path;
  std::unordered_map<uint32_t, ptrdiff_t> index_in_path;
  while (index_in_path.emplace(task.index, std::ssize(path)).second) {
    poll_interrupt();
    path.push_back(graph.wait_of(task));
    task = path.back().on;
    if (!task) return {path.back()};
  }
  return {path.begin() + index_in_path[task.index], path.end()};
}

std::string explain_deadlock(const Schedule& schedule) {
  if (!schedule.deadlocked()) return {};
  std::string text = cat("deadlock at time ", number_text(schedule.makespan), ", with ",
                         std::count(schedule.start.begin(), schedule.start.end(), kNever), " of ",
                         schedule.start.size(), " tasks left:");
  for (const Wait& wait : schedule.deadlock) {
    text +=
        cat("\n  ", describe(schedule.timeline, wait.task), " ", describe_reason(schedule, wait));
  }
  return text;
}

}  // namespace tilewright::timeline
