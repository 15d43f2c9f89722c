#include "offload/plan_simulator.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <tuple>
#include <utility>

#include "support/text.h"
#include "support/units.h"
#include "timeline/render.h"

namespace tilewright::offload {
namespace {

const timeline::RenderOptions kPicture = {
    .title = "predicted step", .time_unit = "s", .microseconds_per_unit = 1e6};

}  // namespace

/// Each event becomes a compute task that lasts until the next event. Memory that an event frees is
/// released when the previous task ends. Memory that it needs is allocated when its task starts.
class PlanSimulator {
  using Kind = StepEvents::Kind;
  using TaskId = timeline::TaskId;

 public:
  PlanSimulator(const StepEvents& step, std::span<const Move> moves, const Limits& limits)
      : step_(step),
        moves_(moves),
        limits_(limits),
        writes_(moves.size()),
        reads_(moves.size()),
        reloads_at_(step.end()) {
    for (const StepEvents::Event& event : step.events) {
      const Move& move = moves[event.activation];
      if (event.kind == Kind::kNeed && move.moved) {
        reloads_at_[move.reload].push_back(event.activation);
      }
    }
  }

  Plan run() && {
    for (int position = 0; position < step_.end(); ++position) add_event(position);
    return measure(std::make_shared<const timeline::Schedule>(simulate(std::move(work_))));
  }

 private:
  int64_t bytes(int activation) const { return step_.activations[activation].bytes; }

  double recompute_seconds(const StepEvents::Event& event) const {
    const bool recomputes = event.kind == Kind::kNeed && step_.recomputed[event.activation];
    return recomputes ? step_.activations[event.activation].recompute.value_or(0) : 0;
  }

  void add_event(int position) {
    const StepEvents::Event& event = step_.events[position];
    const auto [time, kind, activation, room] = event;
    const bool moved = moves_[activation].moved, recomputed = step_.recomputed[activation];
    const TaskId previous = compute_tasks_.empty() ? TaskId{} : compute_tasks_.back();
    TaskId recomputation;
    if (kind == Kind::kNeed && recomputed) {
      recomputation = work_.add_task(compute_, recompute_seconds(event), "recompute", activation);
    }
    double duration = step_.events[std::min(position + 1, step_.end() - 1)].time - time;
    if (moved && (kind == Kind::kIdle || kind == Kind::kNeed)) {
      duration += limits_.move_cost * bytes(activation) / 2;
    }
    const TaskId task = compute_tasks_.emplace_back(work_.add_task(compute_, duration, "compute"));
    const bool has_less_room = room < std::exchange(room_, room);

    const bool is_back = step_.positions[activation].need < position;
    if (kind == Kind::kFree ? is_back || !(moved || recomputed)
                            : kind == Kind::kIdle && recomputed) {
      release(bytes(activation), previous);
    } else if (kind == Kind::kIdle && moved) {
      start_write(activation, previous);
    } else if (kind == Kind::kSave) {
      allocate(bytes(activation), task, task);
    } else if (recomputation) {
      allocate(bytes(activation) + step_.workspace(event), recomputation, recomputation);
      release(step_.workspace(event), recomputation);
    }
    if (has_less_room) allocate(0, task, task);
    for (const int reloaded : reloads_at_[position]) start_read(reloaded, previous, task);
    if (kind == Kind::kNeed && moved) work_.depend(task, reads_[activation]);
  }

  void release(int64_t amount, TaskId after) {
    work_.release(after, memory_, amount);
    resident_ -= amount;
  }

  void start_write(int activation, TaskId previous) {
    const TaskId write = writes_[activation] =
        work_.add_task(writer_, bytes(activation) / limits_.write_bandwidth, "write", activation);
    work_.depend(write, previous);
    work_.release(write, memory_, bytes(activation));
    unfinished_.push_back(activation);
  }

  void start_read(int activation, TaskId previous, TaskId task) {
    const TaskId read = reads_[activation] =
        work_.add_task(reader_, bytes(activation) / limits_.read_bandwidth, "read", activation);
    work_.depend(read, previous);
    work_.depend(read, writes_[activation]);
    allocate(bytes(activation), read, task);
    if (last_awaited_) work_.depend(read, last_awaited_);
  }

  /// Gives `user` memory, and makes the compute `task` wait for enough writes to make room.
  void allocate(int64_t amount, TaskId user, TaskId task) {
    for (resident_ += amount; resident_ > room_ && !unfinished_.empty();) {
      last_awaited_ = writes_[unfinished_.front()];
      resident_ -= bytes(unfinished_.front());
      unfinished_.pop_front();
      work_.depend(task, last_awaited_);
    }
    work_.allocate(user, memory_, amount);
  }

  Plan measure(const std::shared_ptr<const timeline::Schedule>& schedule) const {
    Plan plan;
    plan.schedule_ = schedule;
    plan.decisions.resize(moves_.size());
    plan.peak_resident = std::llround(schedule->pools[memory_].peak);
    for (int position = 0; position < step_.end(); ++position) {
      const auto [time, kind, activation, room] = step_.events[position];
      const double recomputing = recompute_seconds(step_.events[position]);
      const double wait =
          std::max(0.0, schedule->start[compute_tasks_[position]] - (plan.seconds + recomputing));
      plan.recompute_seconds += recomputing;
      plan.seconds = schedule->finish(compute_tasks_[position]);
      (kind == Kind::kNeed ? plan.backward_wait : plan.forward_wait) += wait;

      Decision& decision = plan.decisions[activation];
      decision.moved = moves_[activation].moved;
      if (kind == Kind::kIdle && decision.moved) plan.bytes_moved += bytes(activation);
      decision.recomputed = step_.recomputed[activation];
      if (kind == Kind::kIdle && decision.recomputed) plan.bytes_recomputed += bytes(activation);
      if (kind == Kind::kNeed) std::tie(decision.needed, decision.wait) = std::pair(time, wait);
      if (reads_[activation]) decision.reload = step_.events[moves_[activation].reload].time;
    }
    return plan;
  }

  const StepEvents& step_;
  std::span<const Move> moves_;
  const Limits& limits_;

  timeline::Timeline work_;
  const timeline::ResourceId compute_ = work_.add_resource("compute");
  const timeline::ResourceId writer_ = work_.add_resource("write");
  const timeline::ResourceId reader_ = work_.add_resource("read");
  const timeline::PoolId memory_ = work_.add_pool("resident bytes");

  std::vector<TaskId> compute_tasks_, writes_, reads_;
  std::vector<std::vector<int>> reloads_at_;
  std::deque<int> unfinished_;  ///< Writes that compute has not had to wait for.
  TaskId last_awaited_;
  int64_t room_ = limits_.budget;
  int64_t resident_ = 0;  ///< The bytes in memory, if the unfinished writes are all still running.
};

Plan simulate_plan(const StepEvents& step, std::span<const Move> moves, const Limits& limits) {
  return PlanSimulator(step, moves, limits).run();
}

std::string Plan::summary() const {
  const auto moved = std::ranges::count(decisions, true, &Decision::moved);
  const auto recomputed = std::ranges::count(decisions, true, &Decision::recomputed);
  const std::string recomputing =
      cat(" and recompute ", recomputed, " (", size_text(bytes_recomputed), " in ",
          time_text(recompute_seconds), ")");
  return cat("Move ", moved, " of ", decisions.size(), " activations (", size_text(bytes_moved),
             ")", recomputed ? recomputing : "", ": peak ", size_text(peak_resident), ", step ",
             time_text(seconds), ", forward waits ", time_text(forward_wait), ", backward waits ",
             time_text(backward_wait));
}

std::string Plan::timeline() const { return render_text(*schedule_, kPicture); }
std::string Plan::svg() const { return render_svg(*schedule_, kPicture); }
std::string Plan::trace() const { return render_trace(*schedule_, kPicture); }

}  // namespace tilewright::offload
