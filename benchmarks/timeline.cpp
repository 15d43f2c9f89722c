// Times the simulator on a pipeline with transfer delays and a pool of memory on every rank.
// Usage: timeline [tasks]

#include "timeline/timeline.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "timeline/schedule.h"

namespace {

using namespace tilewright::timeline;
using Clock = std::chrono::steady_clock;

constexpr int kRanks = 1000;
constexpr int kRepeats = 5;

/// One forward, one backward (1F1B), with uneven durations so that few events share a time.
Timeline build_pipeline(int microbatches) {
  std::mt19937 random(0);
  std::uniform_real_distribution<double> duration(0.9, 1.1);
  Timeline work;
  std::vector<TaskId> forward_above, backward_above;
  for (int rank = 0; rank < kRanks; ++rank) {
    const int in_flight = std::min(kRanks - rank, microbatches);
    const ResourceId device = work.add_resource("rank " + std::to_string(rank));
    const PoolId memory = work.add_pool("activations");
    std::vector<TaskId> forward, backward;
    for (int step = 0; step < microbatches + in_flight; ++step) {
      if (const int batch = step - in_flight; batch >= 0) {
        backward.push_back(work.add_task(device, 2 * duration(random), "B", batch));
        work.release(backward.back(), memory, 1);
        if (rank > 0) work.depend(backward_above[batch], backward.back(), 0.05);
      }
      if (step < microbatches) {
        forward.push_back(work.add_task(device, duration(random), "F", step));
        work.allocate(forward.back(), memory, 1);
        if (rank > 0) work.depend(forward.back(), forward_above[step], 0.05);
      }
    }
    forward_above = std::move(forward);
    backward_above = std::move(backward);
  }
  return work;
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  const long tasks = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 1'000'000;
  if (argc > 2 || tasks < 2 * kRanks || tasks > 100'000'000) {
    std::fprintf(stderr, "usage: %s [tasks, from %d to 100000000]\n", argv[0], 2 * kRanks);
    return EXIT_FAILURE;
  }
  const int microbatches = static_cast<int>(tasks / (2 * kRanks));

  std::vector<double> building, simulating;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    Clock::time_point start = Clock::now();
    Timeline work = build_pipeline(microbatches);
    building.push_back(seconds_since(start));

    start = Clock::now();
    const Schedule schedule = simulate(std::move(work));
    simulating.push_back(seconds_since(start));
    if (schedule.deadlocked()) {
      std::fprintf(stderr, "%s\n", explain_deadlock(schedule).c_str());
      return EXIT_FAILURE;
    }
  }
  std::printf("| Tasks | Resources | Build | Simulate |\n|---|---|---|---|\n");
  std::printf("| %d | %d | %.3f s | %.3f s |\n", 2 * kRanks * microbatches, kRanks,
              median(building), median(simulating));
}
