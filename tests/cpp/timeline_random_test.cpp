// The simulator against a naive one that steps a clock and rescans every task.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <tuple>
#include <vector>

#include "timeline/schedule.h"

namespace tilewright::timeline {
namespace {

constexpr uint32_t kSeeds = 1000;

/// Small whole numbers, so that ties are common. Some edges point backwards and may deadlock.
Timeline random_timeline(uint32_t seed, uint32_t pools_per_task) {
  std::mt19937 random(seed);
  const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };

  Timeline work;
  const uint32_t resources = 1 + below(6), pools = 2, tasks = 1 + below(24);
  for (uint32_t i = 0; i < resources; ++i) work.add_resource("resource");
  for (uint32_t i = 0; i < pools; ++i) work.add_pool("pool");
  for (uint32_t i = 0; i < tasks; ++i) {
    const ResourceId resource{below(resources)};
    work.add_task(resource, below(4), "task");
  }

  for (uint32_t i = 0; i < tasks; ++i) {
    const TaskId task{i};
    const TaskId previous{i - 1};
    if (i > 0 && below(2) == 0) {
      const TaskId on{below(below(20) == 0 ? tasks : i)};
      work.depend(task, on, below(3));
    }
    if (i > 0 && below(10) == 0 && !work.tasks()[previous].partner) work.rendezvous(task, previous);
  }

  for (uint32_t i = 0; i < tasks; ++i) {
    const TaskId task{i};
    const uint32_t pair = std::min(i, work.tasks()[task].partner.index);
    for (uint32_t k = 0; k < pools_per_task; ++k) {
      if (below(2) == 0) continue;
      const PoolId pool{(pair + k) % pools};
      const TaskId releaser{std::min(i + below(3), tasks - 1)};
      const double amount = 1 + below(4);
      work.allocate(task, pool, amount);
      work.release(releaser, pool, amount);
      if (releaser != task) work.depend(releaser, task);
    }
  }
  return work;
}

/// The rules of `Timeline`, read literally, for given start times.
struct Rules {
  const Timeline& work;
  IdTable<Task, double> start;

  double finish(TaskId task) const { return start[task] + work.tasks()[task].duration; }

  std::vector<TaskId> party(TaskId task) const {
    const TaskId partner = work.tasks()[task].partner;
    return partner ? std::vector{task, partner} : std::vector{task};
  }

  /// When the task and its partner can start.
  double ready(TaskId task) const {
    double time = 0;
    for (const TaskId member : party(task)) {
      for (TaskId ahead{0}; ahead != member; ++ahead.index) {
        if (work.tasks()[ahead].resource != work.tasks()[member].resource) continue;
        time = std::max(time, finish(ahead));
      }
      for (const auto& [on, dependent, delay] : work.dependencies()) {
        if (dependent == member) time = std::max(time, finish(on) + delay);
      }
    }
    return time;
  }

  double request(TaskId task, PoolId pool) const {
    double total = 0;
    for (const MemoryChange& change : work.memory_changes()) {
      const bool ours = change.task == task || change.task == work.tasks()[task].partner;
      if (ours && change.pool == pool && change.amount > 0) total += change.amount;
    }
    return total;
  }

  double level(PoolId pool, double now) const {
    double total = 0;
    for (const MemoryChange& change : work.memory_changes()) {
      const double time = change.amount > 0 ? start[change.task] : finish(change.task);
      if (change.pool == pool && time <= now) total += change.amount;
    }
    return total;
  }
};

struct Outcome {
  IdTable<Task, double> start;
  IdTable<Pool, double> peak;
};

/// Knows the order of allocations only for tasks that allocate from one pool.
Outcome simulate_naively(const Timeline& work) {
  Rules rules{work, IdTable<Task, double>(work.tasks().size(), kNever)};
  IdTable<Pool, double> peak(work.pools().size());
  // No task lasts over 3 and no delay over 2, so after 5 quiet ticks nothing can happen.
  for (int now = 0, last_start = 0; now <= last_start + 5;) {
    std::vector<std::tuple<int, double, uint32_t>> candidates;  // pool, amount, task
    work.tasks().for_each([&](TaskId task, const Task&) {
      if (rules.start[task] != kNever || rules.ready(task) > now) return;
      auto& [pool, amount, index] = candidates.emplace_back(-1, 0, task.index);
      for (PoolId id{0}; id.index < work.pools().size() && amount == 0; ++id.index) {
        amount = rules.request(task, id);
        if (amount > 0) pool = static_cast<int>(id.index);
      }
    });
    if (candidates.empty()) {
      ++now;
      continue;
    }
    const auto [pool, amount, index] = *std::min_element(candidates.begin(), candidates.end());
    if (pool >= 0) {
      const PoolId id{static_cast<uint32_t>(pool)};
      peak[id] = std::max(peak[id], rules.level(id, now) + amount);
    }
    for (const TaskId member : rules.party({index})) rules.start[member] = now;
    last_start = now;
  }
  return {rules.start, peak};
}

bool is_true(const Wait& wait, const Timeline& work) {
  const Task& task = work.tasks()[wait.task];
  switch (wait.reason) {
    case Wait::Reason::kQueued:
      return work.tasks()[wait.on].resource == task.resource && wait.on.index < wait.task.index;
    case Wait::Reason::kDependency:
      return std::any_of(work.dependencies().begin(), work.dependencies().end(),
                         [&](const Dependency& edge) {
                           return edge.task == wait.on && edge.dependent == wait.task;
                         });
    case Wait::Reason::kRendezvous: return task.partner == wait.on;
  }
  return false;
}

TEST(TimelineRandom, MatchesANaiveSimulator) {
  uint32_t deadlocks = 0;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule = simulate(random_timeline(seed, 1));
    const Outcome expected = simulate_naively(schedule.timeline);
    ASSERT_EQ(std::vector(schedule.start.begin(), schedule.start.end()),
              std::vector(expected.start.begin(), expected.start.end()));
    expected.peak.for_each(
        [&](PoolId pool, double peak) { EXPECT_EQ(schedule.pools[pool].peak, peak); });
    EXPECT_EQ(schedule.deadlocked(),
              std::count(expected.start.begin(), expected.start.end(), kNever) > 0);
    deadlocks += schedule.deadlocked();
  }
  EXPECT_GT(deadlocks, kSeeds / 5);
  EXPECT_LT(deadlocks, kSeeds - kSeeds / 5);
}

TEST(TimelineRandom, WithSeveralPoolsTasksStartWhenReady) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule = simulate(random_timeline(seed, 2));
    const Rules rules{schedule.timeline, schedule.start};
    schedule.start.for_each(
        [&](TaskId task, double start) { EXPECT_EQ(start, rules.ready(task)); });
    schedule.timeline.pools().for_each([&](PoolId id, const Pool&) {
      EXPECT_EQ(schedule.pools[id].left, rules.level(id, schedule.makespan));
    });
  }
}

TEST(TimelineRandom, ADeadlockIsAClosedCycleOfTrueWaits) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule = simulate(random_timeline(seed, 2));
    const std::vector<Wait>& waits = schedule.deadlock;
    for (size_t at = 0; at < waits.size(); ++at) {
      EXPECT_FALSE(schedule.ran(waits[at].task));
      EXPECT_TRUE(is_true(waits[at], schedule.timeline));
      EXPECT_EQ(waits[at].on, waits[(at + 1) % waits.size()].task);
    }
  }
}

TEST(TimelineRandom, TheCriticalPathHasNoSlack) {
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule = simulate(random_timeline(seed, 2));
    const Timeline& work = schedule.timeline;
    const Rules rules{work, schedule.start};
    const auto lets_start = [&](TaskId cause, TaskId task) {
      const double gap = schedule.start[task] - schedule.finish(cause);
      bool found = false;
      for (const TaskId member : rules.party(task)) {
        found |= gap == 0 && work.tasks()[member].resource == work.tasks()[cause].resource;
        for (const auto& [on, dependent, delay] : work.dependencies()) {
          found |= on == cause && dependent == member && gap == delay;
        }
      }
      return found;
    };

    TaskId previous;
    for (const TaskId task : schedule.critical_path) {
      EXPECT_TRUE(previous ? lets_start(previous, task) : schedule.start[task] == 0);
      previous = task;
    }
    double latest = 0;
    schedule.start.for_each([&](TaskId task, double) {
      if (schedule.ran(task)) latest = std::max(latest, schedule.finish(task));
    });
    EXPECT_EQ(schedule.makespan, latest);
    EXPECT_EQ(previous ? schedule.finish(previous) : 0, latest);
  }
}

}  // namespace
}  // namespace tilewright::timeline
