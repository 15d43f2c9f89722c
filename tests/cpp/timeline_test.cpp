// The simulator against closed forms and cases small enough to work out on paper.

#include "timeline/timeline.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "tilewright/error.h"
#include "timeline/schedule.h"

namespace tilewright::timeline {
namespace {

/// Copy in, compute and copy out, through two queues of `depth` buffers.
Schedule staged_kernel(int tiles, int depth, double load, double compute, double store) {
  Timeline work;
  const ResourceId copy_in = work.add_resource("copy in");
  const ResourceId vector = work.add_resource("compute");
  const ResourceId copy_out = work.add_resource("copy out");
  std::vector<TaskId> computed, stored;
  for (int tile = 0; tile < tiles; ++tile) {
    const TaskId loading = work.add_task(copy_in, load, "load", tile);
    const TaskId computing = work.add_task(vector, compute, "compute", tile);
    const TaskId storing = work.add_task(copy_out, store, "store", tile);
    work.depend(computing, loading);
    work.depend(storing, computing);
    computed.push_back(computing);
    stored.push_back(storing);
    if (tile < depth) continue;
    work.depend(loading, computed[tile - depth]);
    work.depend(computing, stored[tile - depth]);
  }
  return simulate(std::move(work));
}

/// A pipeline of unit tasks in which rank r keeps `in_flight(r)` microbatches going.
template <class InFlight>
Schedule pipeline(int ranks, int microbatches, InFlight in_flight) {
  Timeline work;
  std::vector<std::vector<TaskId>> forward(ranks), backward(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const ResourceId device = work.add_resource("rank");
    const PoolId memory = work.add_pool("activations");
    for (int step = 0; step < microbatches + in_flight(rank); ++step) {
      if (const int batch = step - in_flight(rank); batch >= 0) {
        backward[rank].push_back(work.add_task(device, 1, "B", batch));
        work.release(backward[rank][batch], memory, 1);
        if (rank > 0) work.depend(backward[rank - 1][batch], backward[rank][batch]);
      }
      if (step < microbatches) {
        forward[rank].push_back(work.add_task(device, 1, "F", step));
        work.allocate(forward[rank][step], memory, 1);
        if (rank > 0) work.depend(forward[rank][step], forward[rank - 1][step]);
      }
    }
  }
  return simulate(std::move(work));
}

TEST(TimelineClosedForm, DoubleBufferingRunsAtThePaceOfTheSlowestEngine) {
  for (const int tiles : {1, 2, 9}) {
    EXPECT_EQ(staged_kernel(tiles, 2, 3, 5, 4).makespan, 3 + 5 + 4 + (tiles - 1) * 5);
    EXPECT_EQ(staged_kernel(tiles, 2, 7, 2, 4).makespan, 7 + 2 + 4 + (tiles - 1) * 7);
  }
}

TEST(TimelineClosedForm, SingleBuffersMakeComputeAlternateWithCopies) {
  for (const int tiles : {1, 2, 9}) {
    EXPECT_EQ(staged_kernel(tiles, 1, 3, 5, 4).makespan, 3 + tiles * (5 + 4));
  }
}

TEST(TimelineClosedForm, PipelinesHaveThePublishedBubbleAndPeaks) {
  for (const int ranks : {1, 2, 4, 8}) {
    for (const int batches : {1, 2, 4, 8, 16}) {
      const Schedule all_at_once = pipeline(ranks, batches, [&](int) { return batches; });
      const Schedule alternating = pipeline(ranks, batches, [&](int r) { return ranks - r; });
      EXPECT_EQ(all_at_once.makespan, 2 * (batches + ranks - 1));
      EXPECT_EQ(alternating.makespan, 2 * (batches + ranks - 1));
      EXPECT_EQ(all_at_once.pools[{0}].peak, batches);
      EXPECT_EQ(alternating.pools[{0}].peak, std::min(ranks, batches));
      alternating.resources.for_each([&](ResourceId rank, const ResourceUse& use) {
        EXPECT_EQ(use.busy, 2 * batches);
        EXPECT_EQ(use.idle, 2 * (ranks - 1));
        EXPECT_EQ(use.first_start, rank.index);
        EXPECT_EQ(use.last_finish, alternating.makespan - rank.index);
      });
    }
  }
}

TEST(TimelineClosedForm, AnEmptyTimelineTakesNoTime) {
  const Schedule schedule = simulate({});
  EXPECT_EQ(schedule.makespan, 0);
  EXPECT_TRUE(schedule.critical_path.empty());
  EXPECT_EQ(explain_deadlock(schedule), "");
}

class TimelineTest : public testing::Test {
 protected:
  Timeline work;
  const ResourceId left = work.add_resource("left");
  const ResourceId middle = work.add_resource("middle");
  const ResourceId right = work.add_resource("right", "core 1");
  const PoolId memory = work.add_pool("memory");

  TaskId allocating(ResourceId resource, double duration, const char* kind, double amount) {
    const TaskId task = work.add_task(resource, duration, kind);
    work.allocate(task, memory, amount);
    return task;
  }
};

TEST_F(TimelineTest, ADelayHoldsUpOnlyTheDependent) {
  const TaskId send = work.add_task(left, 2, "send");
  const TaskId next = work.add_task(left, 1, "next");
  const TaskId use = work.add_task(right, 1, "use");
  work.depend(use, send, 0.5);
  const Schedule schedule = simulate(work);
  EXPECT_EQ(schedule.start[next], 2);
  EXPECT_EQ(schedule.start[use], 2.5);
  EXPECT_EQ(schedule.critical_path, (std::vector{send, use}));
  EXPECT_EQ(schedule.resources[middle].idle, 3.5);
  EXPECT_EQ(schedule.resources[middle].first_start, 0);
}

TEST_F(TimelineTest, PartnersStartTogetherAndFinishApart) {
  const TaskId send = work.add_task(left, 1, "send");
  const TaskId after = work.add_task(left, 9, "after");
  const TaskId before = work.add_task(right, 5, "before");
  const TaskId receive = work.add_task(right, 3, "receive");
  work.rendezvous(receive, send);
  const Schedule schedule = simulate(work);
  EXPECT_EQ(schedule.start[send], 5);
  EXPECT_EQ(schedule.start[after], 6);
  EXPECT_EQ(schedule.finish(receive), 8);
  EXPECT_EQ(schedule.critical_path, (std::vector{before, send, after}));
}

TEST_F(TimelineTest, AReleaseCountsBeforeAnAllocationAtTheSameInstant) {
  work.add_task(left, 2, "pause");
  allocating(left, 1, "second", 3);
  allocating(right, 2, "first", 4);
  work.release(work.add_task(right, 0, "free"), memory, 4);
  const PoolUse use = simulate(work).pools[memory];
  EXPECT_EQ(use.peak, 4);
  EXPECT_EQ(use.left, 3);
}

TEST_F(TimelineTest, FractionsFillAPoolAndEmptyItAgain) {
  const PoolId pool = work.add_pool("fractions");
  for (int i = 0; i < 3; ++i) work.allocate(work.add_task(left, 1, "take"), pool, 0.1);
  for (int i = 0; i < 3; ++i) work.release(work.add_task(left, 1, "give"), pool, 0.1);
  const Schedule schedule = simulate(work);
  EXPECT_FALSE(schedule.deadlocked());
  EXPECT_EQ(schedule.pools[pool].left, 0);
}

TEST_F(TimelineTest, LongChainsNeedNoStack) {
  constexpr int kLength = 200'000;
  const TaskId first = work.add_task(left, 1, "link");
  TaskId last = first;
  for (int link = 1; link < kLength; ++link) {
    const TaskId next = work.add_task(link % 2 ? right : left, 1, "link");
    work.depend(next, last);
    last = next;
  }
  EXPECT_EQ(simulate(work).critical_path.size(), size_t{kLength});
  work.depend(first, last);
  EXPECT_EQ(simulate(work).deadlock.size(), size_t{3});
}

TEST_F(TimelineTest, TwoSendsBeforeTheirReceivesDeadlock) {
  const TaskId bystander = work.add_task(middle, 1, "bystander");
  work.add_task(left, 2, "warm up");
  const TaskId left_send = work.add_task(left, 1, "send", 0);
  const TaskId right_send = work.add_task(right, 1, "send", 1);
  work.rendezvous(left_send, work.add_task(right, 1, "receive", 0));
  work.rendezvous(right_send, work.add_task(left, 1, "receive", 1));
  work.depend(bystander, left_send);
  const Schedule schedule = simulate(work);
  EXPECT_FALSE(schedule.ran(bystander));
  EXPECT_EQ(explain_deadlock(schedule),
            "deadlock at time 2, with 5 of 6 tasks left:\n"
            "  'send 0' on left waits to meet 'receive 0' on core 1 right\n"
            "  'receive 0' on core 1 right is queued behind 'send 1'\n"
            "  'send 1' on core 1 right waits to meet 'receive 1' on left\n"
            "  'receive 1' on left is queued behind 'send 0'");
}

template <class Action>
void expect_refusal(Action action, const std::string& words) {
  try {
    action();
    ADD_FAILURE() << "no refusal: " << words;
  } catch (const ArgumentError& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

TEST_F(TimelineTest, RefusesBadQuantities) {
  const TaskId task = work.add_task(left, 1, "F", 3);
  for (const double bad : {-1.0, std::nan(""), kNever}) {
    expect_refusal([&] { work.add_task(left, bad, "load", 2); }, "duration of 'load 2' is");
    expect_refusal([&] { work.depend(task, task, bad); }, "delay of 'F3' is");
    expect_refusal([&] { work.allocate(task, memory, bad); }, "memory amount of 'F3' is");
    expect_refusal([&] { work.release(task, memory, bad); }, "must be finite and not negative");
  }
  expect_refusal([&] { work.add_task(left, 1, "load", -2); }, "number of 'load' is -2");
  EXPECT_EQ(simulate(work).makespan, 1);
}

TEST_F(TimelineTest, RefusesBadIds) {
  const TaskId a = work.add_task(left, 1, "a");
  const TaskId b = work.add_task(middle, 1, "b");
  const TaskId c = work.add_task(right, 1, "c");
  work.rendezvous(a, b);
  expect_refusal([&] { work.add_task({3}, 1, "d"); }, "there is no resource 3");
  expect_refusal([&] { work.depend(a, {7}); }, "there is no task 7");
  expect_refusal([&] { work.depend({}, a); }, "the task id is unset");
  expect_refusal([&] { work.allocate(a, {1}, 1); }, "there is no pool 1");
  expect_refusal([&] { work.rendezvous(c, {7}); }, "there is no task 7");
  expect_refusal([&] { work.rendezvous(c, c); }, "'c' cannot meet itself");
  expect_refusal([&] { work.rendezvous(c, b); }, "'b' already meets 'a'");
  expect_refusal([&] { simulate(work).finish({3}); }, "there is no task 3");
}

TEST_F(TimelineTest, RefusesToReleaseWhatIsNotAllocated) {
  work.release(allocating(left, 2, "free", 1), memory, 3);
  expect_refusal([&] { simulate(work); }, "'free' releases 3 of 'memory' at time 2, when only 1");
}

TEST_F(TimelineTest, RefusesTimeThatOverflows) {
  for (int i = 0; i < 2; ++i) work.add_task(left, 1e308, "age", i);
  expect_refusal([&] { simulate(work); }, "time overflows at 'age 1'");
}

}  // namespace
}  // namespace tilewright::timeline
