#include <algorithm>
#include <cmath>
#include <cstdint>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/by_task.h"
#include "timeline/escape.h"
#include "timeline/pool_tracker.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {
namespace {

/// The order of events within an instant. Memory is handed out last, so that everything released
/// at that instant counts first, even by a chain of tasks that take no time.
enum class Phase : uint8_t { kFinish, kReady, kAdmit };

struct Event {
  double time;
  Phase phase;
  uint32_t subject;  ///< A pool for `kAdmit`, otherwise a task.

  auto order() const { return std::tuple(time, phase, subject); }
};

/// A task that is waiting only for memory.
struct MemoryWaiter {
  double amount;
  TaskId task;

  auto order() const { return std::tuple(amount, task.index); }
};

struct ComesLater {
  bool operator()(const auto& a, const auto& b) const { return a.order() > b.order(); }
};

template <class Item>
using Queue = std::priority_queue<Item, std::vector<Item>, ComesLater>;

/// The pending events. Only memory makes a task's start depend on what else happens at that time.
/// Without memory changes the events are therefore not sorted, which saves most of the work.
class EventQueue {
 public:
  explicit EventQueue(bool in_order) : in_order_(in_order) {}

  bool empty() const { return events_.empty(); }

  void add(Event event) {
    events_.push_back(event);
    if (in_order_) std::ranges::push_heap(events_, ComesLater());
  }

  Event take() {
    if (in_order_) std::ranges::pop_heap(events_, ComesLater());
    const Event event = events_.back();
    events_.pop_back();
    return event;
  }

 private:
  const bool in_order_;
  std::vector<Event> events_;
};

/// A discrete-event simulation. Only a resource's next task can be in a queue, so the queues stay
/// as short as the list of resources however many tasks there are.
class Simulator {
 public:
  explicit Simulator(Schedule& schedule)
      : schedule_(schedule),
        timeline_(schedule.timeline),
        tasks_(timeline_.tasks()),
        dependents_(timeline_.dependencies(), tasks_.size()),
        tracker_(timeline_, schedule.pools),
        progress_(tasks_.size()),
        pools_(timeline_.pools().size()),
        events_(!timeline_.memory_changes().empty()) {}

  void run() {
    count_prerequisites();
    tasks_.for_each([&](TaskId task, const Task&) {
      if (leader(task) == task && progress_[task].unmet == 0) post(0, Phase::kReady, task);
    });

    while (!events_.empty()) {
      const Event event = events_.take();
      now_ = event.time;
      switch (event.phase) {
        case Phase::kFinish: finish({event.subject}); break;
        case Phase::kReady: start_or_wait({event.subject}); break;
        case Phase::kAdmit: admit({event.subject}); break;
      }
    }

    summarise();
    if (finished_ < tasks_.size()) schedule_.deadlock = find_deadlock(schedule_, tracker_);
  }

 private:
  static constexpr uint32_t kStarted = TaskId::kNone;

  struct Progress {
    TaskId cause;        ///< The task whose finish set `ready`.
    uint32_t unmet = 0;  ///< Dependencies, and the task ahead on the resource; then `kStarted`.
  };

  /// Until a task starts, its start time holds the earliest that the prerequisites met so far
  /// allow.
  double& ready(TaskId task) { return schedule_.start[task]; }

  struct PoolQueue {
    Queue<MemoryWaiter> waiters;
    TaskId last_releaser;
  };

  /// The two tasks of a rendezvous share one `Progress`, that of the task that was added first.
  TaskId leader(TaskId task) const { return {std::min(task.index, tasks_[task].partner.index)}; }

  template <class Subject>
  void post(double time, Phase phase, Id<Subject> subject) {
    events_.add({time, phase, subject.index});
  }

  void count_prerequisites() {
    next_on_resource_ = IdTable<Task, TaskId>(tasks_.size());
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

  void start_or_wait(TaskId task) {
    const std::vector<Request>& requests = tracker_.requests(task);
    if (requests.empty()) return start(task);
    const auto [pool, amount] = requests.front();
    pools_[pool].waiters.push({amount, task});
    post(now_, Phase::kAdmit, pool);
  }

  /// Starts at most one waiting task, since that task may release memory before the next one
  /// starts.
  void admit(PoolId pool) {
    auto& [waiters, last_releaser] = pools_[pool];
    if (waiters.empty() || !tracker_.fits({pool, waiters.top().amount})) return;
    const TaskId task = waiters.top().task;
    waiters.pop();
    if (!waiters.empty()) post(now_, Phase::kAdmit, pool);

    if (const auto elsewhere = tracker_.first_unmet_request(task)) {
      pools_[elsewhere->pool].waiters.push({elsewhere->amount, task});
      return;
    }
    if (now_ > ready(task)) progress_[task].cause = last_releaser;
    tracker_.allocate(task, now_);
    start(task);
  }

  void start(TaskId first) {
    for (const TaskId task : {first, tasks_[first].partner}) {
      if (!task) continue;
      schedule_.start[task] = now_;
      progress_[task].unmet = kStarted;
      post(from_now(tasks_[task].duration, task), Phase::kFinish, task);
    }
  }

  void finish(TaskId task) {
    poll_interrupt(++finished_);
    if (finishes_after(task, last_to_finish_)) last_to_finish_ = task;
    tracker_.release(task, now_, [&](PoolId pool) {
      pools_[pool].last_releaser = task;
      if (!pools_[pool].waiters.empty()) post(now_, Phase::kAdmit, pool);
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
    if (--progress.unmet == 0) post(ready(task), Phase::kReady, task);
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
  PoolTracker tracker_;
  IdTable<Task, Progress> progress_;
  IdTable<Task, TaskId> next_on_resource_;
  IdTable<Pool, PoolQueue> pools_;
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
