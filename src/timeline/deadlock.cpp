#include "timeline/deadlock.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"

namespace tilewright::timeline {
namespace {

/// Gives each task that never ran one reason, which leads to another such task.
class Blame {
 public:
  Blame(const Schedule& schedule, Ledger& ledger)
      : tasks_(schedule.timeline.tasks()),
        ledger_(ledger),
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
    // Going straight to the front keeps a cycle to a few waits a resource, however long the lines.
    if (next != task) return {task, Wait::Reason::kTurn, next};
    if (awaited) return {task, Wait::Reason::kDependency, awaited};

    const TaskId partner = tasks_[task].partner;
    if (partner && (front(partner).task != partner || front(partner).awaited)) {
      return {task, Wait::Reason::kMeeting, partner};
    }

    const auto request = ledger_.shortfall(task);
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
    if (!ledger_.fits_when_empty(request)) return {};
    for (const TaskId releaser : releasers_[request.pool]) {
      if (releaser != task && releaser != tasks_[task].partner) return releaser;
    }
    return {};
  }

  const Table<Task>& tasks_;
  Ledger& ledger_;
  Table<Resource, Front> fronts_;
  Table<Pool, std::vector<TaskId>> releasers_;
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
    case Wait::Reason::kTurn: return cat("is queued behind ", in_quotes(timeline.label(wait.on)));
    case Wait::Reason::kDependency: return cat("depends on ", describe(timeline, wait.on));
    case Wait::Reason::kMeeting: return cat("waits to meet ", describe(timeline, wait.on));
    case Wait::Reason::kMemory: return describe_shortage(schedule, wait);
  }
  throw InternalError("timeline: a wait has no reason");
}

}  // namespace

std::vector<Wait> find_deadlock(const Schedule& schedule, Ledger& ledger) {
  Blame blame(schedule, ledger);
  TaskId task{0};
  while (schedule.ran(task)) ++task.index;

  std::vector<Wait> trail;
  std::unordered_map<uint32_t, ptrdiff_t> place_on_trail;
  while (place_on_trail.emplace(task.index, std::ssize(trail)).second) {
    poll_interrupt();
    trail.push_back(blame.wait_of(task));
    task = trail.back().on;
    if (!task) return {trail.back()};
  }
  return {trail.begin() + place_on_trail[task.index], trail.end()};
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
