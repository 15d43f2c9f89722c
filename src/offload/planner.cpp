// The planner chooses the activations to move, times their reloads and simulates the result. It
// tries that with several shares of the budget kept free for transfers, and returns the best plan.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "offload/plan_simulation.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "support/units.h"
#include "tilewright/error.h"
#include "tilewright/offload.h"
#include "timeline/render.h"

namespace tilewright::offload {
namespace {

using Kind = StepEvents::Kind;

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

Plan plan(std::span<const Activation> activations, const Limits& limits) {
  validate(limits);
  const StepEvents step(activations);
  const auto waits = [](const Plan& plan) { return plan.forward_wait + plan.backward_wait; };
  const auto with_reserve = [&](double share) {
    const int64_t room = limits.budget - std::llround(share * limits.budget);
    std::vector<Move> moves = choose_moves(step, room);
    time_reloads(step, limits, moves);
    return simulate_plan(step, moves, limits);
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
