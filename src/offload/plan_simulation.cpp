#include "offload/plan_simulation.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <iomanip>
#include <tuple>

#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/schedule.h"

namespace tilewright::offload {
namespace {

using Kind = StepEvents::Kind;
using timeline::TaskId;

constexpr int64_t kMostBytesInAll = int64_t{1} << 53;  // a timeline counts them in doubles

void validate(const Activation& activation, int index) {
  const auto require = [&](bool holds, const auto&... problem) {
    // Prints every digit, since computed times are often out of order by a rounding error.
    if (holds) return;
    throw ArgumentError(cat(std::setprecision(17), "activation ", index, ": ", problem...));
  };
  const auto& [bytes, saved, needed, freed, idle, lead] = activation;
  require(bytes >= 0, "bytes is ", bytes, "; it cannot be negative");
  require(std::isfinite(saved), "saved is ", saved, "; it must be finite");
  require(needed >= saved, "needed is ", needed, ", but saved is ", saved);
  const double last_use = needed == kNever ? idle.value_or(saved) : needed;
  if (idle) {
    require(*idle >= saved && *idle <= needed && *idle != kNever, "idle is ", *idle,
            "; it must lie between saved, ", saved, ", and needed, ", needed);
  }
  if (freed) require(*freed >= last_use, "freed is ", *freed, ", but it is used at ", last_use);
  if (lead) require(*lead >= 0, "lead is ", *lead, "; it must be 0 or more");
}

}  // namespace

/// Each event becomes a compute task that lasts until the next event. Memory that an event frees is
/// released when the previous task ends. Memory that it needs is allocated when its task starts.
class PlanSimulator {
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

  void add_event(int position) {
    const auto [time, kind, activation] = step_.events[position];
    const double until = step_.events[std::min(position + 1, step_.end() - 1)].time;
    const TaskId previous = compute_tasks_.empty() ? TaskId{} : compute_tasks_.back();
    const TaskId task =
        compute_tasks_.emplace_back(work_.add_task(compute_, until - time, "compute"));
    const bool moved = moves_[activation].moved;

    if (kind == Kind::kFree && (!moved || reads_[activation])) {
      work_.release(previous, memory_, bytes(activation));
      resident_ -= bytes(activation);
    } else if (kind == Kind::kIdle && moved) {
      start_write(activation, previous);
    } else if (kind == Kind::kSave) {
      allocate(bytes(activation), task, task);
    }
    for (const int reloaded : reloads_at_[position]) start_read(reloaded, previous, task);
    if (kind == Kind::kNeed && moved) work_.depend(task, reads_[activation]);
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
    for (resident_ += amount; resident_ > limits_.budget && !unfinished_.empty();) {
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
      const auto [time, kind, activation] = step_.events[position];
      const double wait = schedule->start[compute_tasks_[position]] - plan.seconds;
      plan.seconds = schedule->finish(compute_tasks_[position]);
      (kind == Kind::kNeed ? plan.backward_wait : plan.forward_wait) += wait;

      Decision& decision = plan.decisions[activation];
      decision.moved = moves_[activation].moved;
      if (kind == Kind::kIdle && decision.moved) plan.bytes_moved += bytes(activation);
      if (kind == Kind::kNeed) decision.wait = wait;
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
  int64_t resident_ = 0;  ///< The bytes in memory, if the unfinished writes are all still running.
};

StepEvents::StepEvents(std::span<const Activation> activations) : activations(activations) {
  // At equal times memory is released first, unless its activation is also saved or needed then.
  std::vector<std::tuple<double, bool, Kind, int>> order;
  int64_t total = 0;
  for (int index = 0; index < std::ssize(activations); ++index) {
    const Activation& activation = activations[index];
    validate(activation, index);
    if (activation.bytes > kMostBytesInAll - total) {
      throw ArgumentError(cat("the activations hold more than ", kMostBytesInAll, " bytes"));
    }
    total += activation.bytes;
    const auto add = [&](Kind kind, double time, bool late = true) {
      if (time != kNever) order.emplace_back(time, late, kind, index);
    };
    const double needed = activation.needed, idle = activation.idle.value_or(activation.saved);
    const double freed = activation.freed.value_or(needed);
    add(Kind::kSave, activation.saved);
    add(Kind::kIdle, idle, idle == activation.saved);
    if (activation.lead && needed != kNever) {
      add(Kind::kLead, std::max(idle, needed - *activation.lead));
    }
    add(Kind::kNeed, needed);
    add(Kind::kFree, freed, freed == needed || freed == activation.saved);
  }
  std::sort(order.begin(), order.end());

  const int none = static_cast<int>(order.size());
  positions.assign(activations.size(), {none, none, none, none, none});
  for (const auto& [time, late, kind, index] : order) {
    Positions& at = positions[index];
    int* const fields[] = {&at.save, &at.idle, &at.lead, &at.need, &at.free};
    *fields[static_cast<int>(kind)] = end();
    events.push_back({time, kind, index});
  }
}

Plan simulate_plan(const StepEvents& step, std::span<const Move> moves, const Limits& limits) {
  return PlanSimulator(step, moves, limits).run();
}

}  // namespace tilewright::offload
