#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {
namespace {

/// The wait-for graph of the tasks that never ran. Each has one edge, to another such task.
class WaitGraph {
 public:
  explicit WaitGraph(const Schedule& schedule)
      : tasks_(schedule.timeline.tasks()), fronts_(schedule.timeline.resources().size()) {
    tasks_.for_each([&](TaskId id, const Task& task) {
      if (!schedule.ran(id) && !front(id).task) fronts_[task.resource].task = id;
    });
    for (const auto& [task, dependent, delay] : schedule.timeline.dependencies()) {
      if (schedule.ran(task) || front(dependent).task != dependent) continue;
      fronts_[tasks_[dependent].resource].awaited = task;
    }
  }

  Wait wait_of(TaskId task) const {
    const auto [next, awaited] = front(task);
    // Pointing at the resource's first blocked task keeps the cycle short, however long the queue.
    if (next != task) return {task, Wait::Reason::kQueued, next};
    if (awaited) return {task, Wait::Reason::kDependency, awaited};
    if (const TaskId other = tasks_[task].partner) return {task, Wait::Reason::kRendezvous, other};
    throw InternalError(cat("timeline: task ", task.index, " waits for nothing"));
  }

 private:
  /// The task that a resource stopped at, and a dependency that it still lacks.
  struct Front {
    TaskId task;
    TaskId awaited;
  };

  const Front& front(TaskId task) const { return fronts_[tasks_[task].resource]; }

  const IdTable<Task>& tasks_;
  IdTable<Resource, Front> fronts_;
};

std::string describe(const Timeline& timeline, TaskId task) {
  return cat(in_quotes(timeline.label(task)), " on ",
             printable(timeline.label(timeline.tasks()[task].resource)));
}

std::string describe_reason(const Timeline& timeline, const Wait& wait) {
  switch (wait.reason) {
    case Wait::Reason::kQueued: return cat("is queued behind ", in_quotes(timeline.label(wait.on)));
    case Wait::Reason::kDependency: return cat("depends on ", describe(timeline, wait.on));
    case Wait::Reason::kRendezvous: return cat("waits to meet ", describe(timeline, wait.on));
  }
  throw InternalError("timeline: a wait has no reason");
}

}  // namespace

std::vector<Wait> find_deadlock(const Schedule& schedule) {
  const WaitGraph graph(schedule);
  TaskId task{0};
  while (schedule.ran(task)) ++task.index;

  std::vector<Wait> path;
  std::unordered_map<uint32_t, ptrdiff_t> index_in_path;
  while (index_in_path.emplace(task.index, std::ssize(path)).second) {
    poll_interrupt();
    path.push_back(graph.wait_of(task));
    task = path.back().on;
  }
  return {path.begin() + index_in_path[task.index], path.end()};
}

std::string explain_deadlock(const Schedule& schedule) {
  if (!schedule.deadlocked()) return {};
  const Timeline& timeline = schedule.timeline;
  std::string text = cat("deadlock at time ", number_text(schedule.makespan), ", with ",
                         std::count(schedule.start.begin(), schedule.start.end(), kNever), " of ",
                         schedule.start.size(), " tasks left:");
  for (const Wait& wait : schedule.deadlock) {
    text += cat("\n  ", describe(timeline, wait.task), " ", describe_reason(timeline, wait));
  }
  return text;
}

}  // namespace tilewright::timeline
