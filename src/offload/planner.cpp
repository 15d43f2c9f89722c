// The planner chooses the activations to move, times their reloads and simulates the result. It
// tries that with several shares of the budget kept free for transfers, and returns the best plan.

#include <algorithm>
#include <cmath>
#include <deque>
#include <iomanip>
#include <numeric>
#include <set>
#include <tuple>

#include "support/interrupt.h"
#include "support/text.h"
#include "support/units.h"
#include "tilewright/error.h"
#include "tilewright/offload.h"
#include "timeline/render.h"

namespace tilewright::offload {

/// The events of all activations, sorted by time. The planner refers to an event by its position in
/// this list, so that no decision rests on comparing equal times.
struct StepEvents {
  /// One kind for each time in an `Activation`. `kLead` is a reload time that the user has forced.
  enum class Kind { kSave, kIdle, kLead, kNeed, kFree };

  struct Event {
    double time;
    Kind kind;
    int activation;
  };

  /// The positions of one activation's events. An event that never happens is at `end()`.
  struct Positions {
    int save, idle, lead, need, free;
  };

  /// Throws an ArgumentError that names an invalid activation.
  explicit StepEvents(std::span<const Activation> activations);

  int end() const { return static_cast<int>(events.size()); }

  std::span<const Activation> activations;
  std::vector<Event> events;
  std::vector<Positions> positions;  ///< By activation.
};

/// The planner's choice for one activation.
struct Move {
  bool moved = false;
  int reload = 0;  ///< The position of the event at which the reload starts.
};

namespace {

using Kind = StepEvents::Kind;
using timeline::TaskId;

constexpr int64_t kMostBytesInAll = int64_t{1} << 53;  // a timeline counts them in doubles

/// Reloads are timed as if they took this many times as long, since real transfers vary.
constexpr double kReloadMargin = 4;

/// How many events ahead of its use a reload may start. It keeps planning linear.
constexpr int kLongestLead = 4096;

/// The shares of the budget that are tried as room for copies in flight.
constexpr double kReserves[] = {0.125, 0.25, 0.5, 0.75};

/// Belady's rule: whenever more than `room` would be resident, the activation needed last moves.
std::vector<Move> choose_moves(const StepEvents& step, int64_t room) {
  std::vector<Move> moves(step.activations.size());
  std::set<std::pair<int, int>> idle;  // the position of the need, and the activation
  int64_t resident = 0;
  const auto move = [&](int activation) {
    moves[activation].moved = true;
    resident -= step.activations[activation].bytes;
    idle.erase({step.positions[activation].need, activation});
  };
  for (const auto& [time, kind, index] : step.events) {
    poll_interrupt(index);
    const Activation& activation = step.activations[index];
    const int need = step.positions[index].need;
    if (kind == Kind::kSave) {
      resident += activation.bytes;
    } else if (kind == Kind::kIdle) {
      if (time < std::min(activation.needed, activation.freed.value_or(kNever))) {
        idle.insert({need, index});
      }
      if (activation.lead) move(index);
    } else if (kind == Kind::kNeed) {
      idle.erase({need, index});
      if (moves[index].moved) resident += activation.bytes;
    } else if (kind == Kind::kFree) {
      idle.erase({need, index});
      if (!moves[index].moved || need != step.end()) resident -= activation.bytes;
    }
    while (resident > room && !idle.empty()) move(idle.rbegin()->second);
  }
  return moves;
}

/// The bytes resident after each event, if transfers took no time and no reload were early.
std::vector<int64_t> least_resident(const StepEvents& step, std::span<const Move> moves) {
  std::vector<int64_t> resident(step.end() + 1);
  for (size_t index = 0; index < moves.size(); ++index) {
    const StepEvents::Positions& at = step.positions[index];
    const auto hold = [&](int from, int until) {
      resident[from] += step.activations[index].bytes;
      resident[until] -= step.activations[index].bytes;
    };
    hold(at.save, moves[index].moved ? at.idle : at.free);
    if (moves[index].moved && at.need != step.end()) hold(at.need, at.free);
  }
  std::partial_sum(resident.begin(), resident.end(), resident.begin());
  return resident;
}

/// Starts each reload early enough for it and all later reloads to be on time, if there is room.
void time_reloads(const StepEvents& step, const Limits& limits, std::span<Move> moves) {
  std::vector<int> queue;
  for (const StepEvents::Event& event : step.events) {
    if (event.kind == Kind::kNeed && moves[event.activation].moved) {
      queue.push_back(event.activation);
    }
  }
  std::vector<double> wanted(moves.size());
  double start = kNever;
  for (auto index = queue.rbegin(); index != queue.rend(); ++index) {
    const Activation& activation = step.activations[*index];
    wanted[*index] = start = std::min(start, activation.needed) -
                             kReloadMargin * activation.bytes / limits.read_bandwidth;
  }

  std::vector<int64_t> resident = least_resident(step, moves);
  int previous = 0;
  for (const int index : queue) {
    poll_interrupt();
    const StepEvents::Positions& at = step.positions[index];
    const int64_t bytes = step.activations[index].bytes;
    const bool forced = at.lead != step.end();
    const int earliest =
        forced ? at.lead : std::max({previous, at.idle + 1, at.need - kLongestLead});
    int position = at.need;
    while (position > earliest && resident[position - 1] + bytes <= limits.budget &&
           (forced || step.events[position].time > wanted[index])) {
      resident[--position] += bytes;
    }
    previous = moves[index].reload = position;
  }
}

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

void validate(const Limits& limits) {
  if (limits.budget < 0) {
    throw ArgumentError(cat("budget is ", limits.budget, "; it cannot be negative"));
  }
  for (const double bandwidth : {limits.write_bandwidth, limits.read_bandwidth}) {
    if (!std::isfinite(bandwidth) || bandwidth <= 0) {
      throw ArgumentError(
          cat("a bandwidth is ", bandwidth, "; give bytes a second, finite and above 0"));
    }
  }
}

const timeline::RenderOptions kPicture = {
    .title = "predicted step", .time_unit = "s", .microseconds_per_unit = 1e6};

}  // namespace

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

/// Runs a step with one `Move` for each activation, on a timeline of compute, writes and reads.
///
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

Plan plan(std::span<const Activation> activations, const Limits& limits) {
  validate(limits);
  const StepEvents step(activations);
  const auto waits = [](const Plan& plan) { return plan.forward_wait + plan.backward_wait; };
  const auto with_reserve = [&](double share) {
    const int64_t room = limits.budget - std::llround(share * limits.budget);
    std::vector<Move> moves = choose_moves(step, room);
    time_reloads(step, limits, moves);
    return PlanSimulator(step, moves, limits).run();
  };
  Plan best = with_reserve(0);
  for (const double reserve : kReserves) {
    const double worthwhile = 1e-3 * best.seconds;  // the least gain that justifies more traffic
    if (waits(best) <= worthwhile) break;
    Plan candidate = with_reserve(reserve);
    if (waits(candidate) < waits(best) - worthwhile) best = std::move(candidate);
  }
  return best;
}

int64_t parse_size(std::string_view text, std::string_view name) { return parse_bytes(text, name); }

std::string Plan::summary() const {
  const auto moved = std::ranges::count(decisions, true, &Decision::moved);
  return cat("Move ", moved, " of ", decisions.size(), " activations (", size_text(bytes_moved),
             "): peak ", size_text(peak_resident), ", step ", time_text(seconds),
             ", forward waits ", time_text(forward_wait), ", backward waits ",
             time_text(backward_wait));
}

std::string Plan::timeline() const { return render_text(*schedule_, kPicture); }
std::string Plan::svg() const { return render_svg(*schedule_, kPicture); }
std::string Plan::trace() const { return render_trace(*schedule_, kPicture); }

}  // namespace tilewright::offload
