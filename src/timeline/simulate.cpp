#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {
namespace {

// Amounts may be fractions. A pool counts as empty when only this share of its peak is left.
constexpr double kRounding = 1e-12;

// The tolerance for releasing more than is allocated. It is larger, because rounding errors
// accumulate over a long run and must not make a valid timeline fail.
constexpr double kReleaseTolerance = 1e-9;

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

/// The total that a task and its partner allocate from one pool.
struct Allocation {
  PoolId pool;
  double amount = 0;
};

/// The order of events within an instant. Memory is allocated last, so that everything released
/// at that instant counts first, even by a chain of tasks that take no time.
enum class Phase : uint8_t { kFinish, kReady, kAllocate };

struct Event {
  double time;
  Phase phase;
  TaskId task;
  Allocation first = {};  ///< For `kAllocate`. A pool serves the smallest amount first.

  auto order() const { return std::tuple(time, phase, first.pool.index, first.amount, task.index); }
};

/// The pending events. Only the levels of memory depend on the order of events. Without memory
/// changes the events are therefore not sorted, which saves most of the work.
class EventQueue {
 public:
  explicit EventQueue(bool in_order) : in_order_(in_order) {}

  bool empty() const { return events_.empty(); }

  void add(Event event) {
    events_.push_back(event);
    if (in_order_) std::ranges::push_heap(events_, std::greater(), &Event::order);
  }

  Event take() {
    if (in_order_) std::ranges::pop_heap(events_, std::greater(), &Event::order);
    const Event event = events_.back();
    events_.pop_back();
    return event;
  }

 private:
  const bool in_order_;
  std::vector<Event> events_;
};

/// A discrete-event simulation. Only a resource's next task has an event, so the queue stays as
/// short as the list of resources however many tasks there are.
class Simulator {
 public:
  explicit Simulator(Schedule& schedule)
      : schedule_(schedule),
        timeline_(schedule.timeline),
        tasks_(timeline_.tasks()),
        dependents_(timeline_.dependencies(), tasks_.size()),
        changes_(timeline_.memory_changes(), tasks_.size()),
        progress_(tasks_.size()),
        next_on_resource_(tasks_.size()),
        events_(!timeline_.memory_changes().empty()) {
    // The curves are the largest part of a result, so reserve exactly their size.
    IdTable<Pool, size_t> steps(schedule.pools.size());
    for (const MemoryChange& change : timeline_.memory_changes()) ++steps[change.pool];
    steps.for_each([&](PoolId pool, size_t count) { schedule.pools[pool].curve.reserve(count); });
  }

  void run() {
    count_prerequisites();
    tasks_.for_each([&](TaskId task, const Task&) {
      if (leader(task) == task && progress_[task].unmet == 0) events_.add({0, Phase::kReady, task});
    });

    while (!events_.empty()) {
      const Event event = events_.take();
      now_ = event.time;
      switch (event.phase) {
        case Phase::kFinish: finish(event.task); break;
        case Phase::kReady: start_or_defer(event.task); break;
        case Phase::kAllocate: allocate_and_start(event.task); break;
      }
    }

    summarise();
    if (finished_ < tasks_.size()) schedule_.deadlock = find_deadlock(schedule_);
  }

 private:
  static constexpr uint32_t kStarted = TaskId::kNone;

  struct Progress {
    TaskId cause;        ///< The task whose finish set `ready`.
    uint32_t unmet = 0;  ///< Dependencies, and the task ahead on the resource; then `kStarted`.
  };

  /// Until a task starts, its start time is the earliest that its finished prerequisites allow.
  double& ready(TaskId task) { return schedule_.start[task]; }

  /// The two tasks of a rendezvous share one `Progress`, that of the task that was added first.
  TaskId leader(TaskId task) const { return {std::min(task.index, tasks_[task].partner.index)}; }

  void count_prerequisites() {
    IdTable<Resource, TaskId> last_on_resource(timeline_.resources().size());
    tasks_.for_each([&](TaskId id, const Task& task) {
      if (const TaskId ahead = std::exchange(last_on_resource[task.resource], id)) {
        next_on_resource_[ahead] = id;
        ++progress_[leader(id)].unmet;
      }
    });
    for (const Dependency& dependency : timeline_.dependencies()) {
      ++progress_[leader(dependency.dependent)].unmet;
    }
  }

  /// One for each pool that `task` or its partner allocates from. Valid until the next call.
  const std::vector<Allocation>& allocations(TaskId task) {
    const auto add = [&](const MemoryChange& change) {
      if (change.amount < 0) return;
      const auto same = std::ranges::find(allocations_, change.pool, &Allocation::pool);
      if (same == allocations_.end()) return allocations_.push_back({change.pool, change.amount});
      same->amount += change.amount;
    };
    allocations_.clear();
    changes_.for_each(task, add);
    if (const TaskId partner = tasks_[task].partner) changes_.for_each(partner, add);
    return allocations_;
  }

  void start_or_defer(TaskId task) {
    const std::vector<Allocation>& needed = allocations(task);
    if (needed.empty()) return start(task);
    events_.add({now_, Phase::kAllocate, task, needed.front()});
  }

  void allocate_and_start(TaskId task) {
    for (const auto& [pool, amount] : allocations(task)) {
      PoolUse& use = schedule_.pools[pool];
      use.left += amount;
      if (std::isinf(use.left)) {
        throw ArgumentError(cat("timeline: the memory in ", in_quotes(timeline_.pools()[pool].name),
                                " overflows; use a larger unit"));
      }
      use.peak = std::max(use.peak, use.left);
      use.curve.push_back({now_, use.left});
    }
    start(task);
  }

  void release(const MemoryChange& change) {
    PoolUse& use = schedule_.pools[change.pool];
    const double level = use.left + change.amount;
    if (level < -kReleaseTolerance * use.peak) {
      throw ArgumentError(cat(
          "timeline: ", in_quotes(timeline_.label(change.task)), " releases ",
          number_text(-change.amount), " of ", in_quotes(timeline_.pools()[change.pool].name),
          " at time ", number_text(now_), ", when only ", number_text(use.left), " is allocated"));
    }
    use.left = level <= kRounding * use.peak ? 0 : level;
    use.curve.push_back({now_, use.left});
  }

  void start(TaskId first) {
    for (const TaskId task : {first, tasks_[first].partner}) {
      if (!task) continue;
      schedule_.start[task] = now_;
      progress_[task].unmet = kStarted;
      events_.add({from_now(tasks_[task].duration, task), Phase::kFinish, task});
    }
  }

  void finish(TaskId task) {
    poll_interrupt(++finished_);
    if (finishes_after(task, last_to_finish_)) last_to_finish_ = task;
    changes_.for_each(task, [&](const MemoryChange& change) {
      if (change.amount < 0) release(change);
    });
    if (const TaskId next = next_on_resource_[task]) satisfy(next, task, now_);
    dependents_.for_each(task, [&](const Dependency& dependency) {
      satisfy(dependency.dependent, task, from_now(dependency.delay, dependency.dependent));
    });
  }

  /// Breaks ties by id, so that the order of events does not matter. True if `other` is unset.
  bool finishes_after(TaskId task, TaskId other) const {
    return !other || std::pair(schedule_.finish(task), task.index) >
                         std::pair(schedule_.finish(other), other.index);
  }

  void satisfy(TaskId task, TaskId prerequisite, double time) {
    task = leader(task);
    Progress& progress = progress_[task];
    if (time > ready(task) ||
        (time == ready(task) && finishes_after(prerequisite, progress.cause))) {
      ready(task) = time;
      progress.cause = prerequisite;
    }
    if (--progress.unmet == 0) events_.add({ready(task), Phase::kReady, task});
  }

  double from_now(double interval, TaskId task) const {
    if (std::isinf(now_ + interval)) {
      throw ArgumentError(cat("timeline: time overflows at ", in_quotes(timeline_.label(task)),
                              "; use a larger unit"));
    }
    return now_ + interval;
  }

  void summarise() {
    if (last_to_finish_) schedule_.makespan = schedule_.finish(last_to_finish_);

    IdTable<Resource, ResourceUse> uses(timeline_.resources().size(), {.first_start = kNever});
    tasks_.for_each([&](TaskId id, const Task& task) {
      if (progress_[id].unmet != kStarted) {
        schedule_.start[id] = kNever;
        return;
      }
      ResourceUse& use = uses[task.resource];
      use.busy += task.duration;
      use.first_start = std::min(use.first_start, schedule_.start[id]);
      use.last_finish = schedule_.finish(id);
    });
    for (ResourceUse use : uses) {
      use.idle = schedule_.makespan - use.busy;
      if (use.first_start == kNever) use.first_start = 0;
      schedule_.resources.add(use);
    }

    std::vector<TaskId>& path = schedule_.critical_path;
    for (TaskId task = last_to_finish_; task; task = progress_[leader(task)].cause) {
      poll_interrupt(path.size());
      path.push_back(task);
    }
    std::reverse(path.begin(), path.end());
  }

  Schedule& schedule_;
  const Timeline& timeline_;
  const IdTable<Task>& tasks_;
  ByTask<Dependency> dependents_;
  ByTask<MemoryChange> changes_;
  IdTable<Task, Progress> progress_;
  IdTable<Task, TaskId> next_on_resource_;
  std::vector<Allocation> allocations_;
  EventQueue events_;
  double now_ = 0;
  uint32_t finished_ = 0;
  TaskId last_to_finish_;
};

}  // namespace

Schedule simulate(Timeline timeline) {
  Schedule schedule;
  schedule.start = IdTable<Task, double>(timeline.tasks().size());
  schedule.pools = IdTable<Pool, PoolUse>(timeline.pools().size());
  schedule.timeline = std::move(timeline);
  Simulator(schedule).run();
  return schedule;
}

}  // namespace tilewright::timeline
