#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "offload/course.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "support/units.h"
#include "tilewright/error.h"
#include "tilewright/offload.h"
#include "timeline/render.h"

namespace tilewright::offload {
namespace {

using Kind = Course::Kind;

/// Reloads are timed as if they took this many times as long, since real transfers vary.
constexpr double kCaution = 4;

/// How many points ahead of its use a reload may start. It keeps planning linear.
constexpr int kLongestLead = 4096;

/// The shares of the budget that are tried as room for copies in flight.
constexpr double kReserves[] = {0.125, 0.25, 0.5, 0.75};

/// Belady's rule: whenever more than `room` would be resident, what is needed last is moved.
std::vector<Move> choose_moves(const Course& course, int64_t room) {
  std::vector<Move> moves(course.activations.size());
  std::set<std::pair<int, int>> idle;  // the position of the need, and the activation
  int64_t level = 0;
  const auto move = [&](int activation) {
    moves[activation].moved = true;
    level -= course.activations[activation].bytes;
    idle.erase({course.lives[activation].need, activation});
  };
  for (const auto& [time, kind, index] : course.points) {
    poll_interrupt(index);
    const Activation& activation = course.activations[index];
    const int need = course.lives[index].need;
    if (kind == Kind::kSave) {
      level += activation.bytes;
    } else if (kind == Kind::kIdle) {
      if (time < std::min(activation.needed, activation.freed.value_or(kNever))) {
        idle.insert({need, index});
      }
      if (activation.lead) move(index);
    } else if (kind == Kind::kNeed) {
      idle.erase({need, index});
      if (moves[index].moved) level += activation.bytes;
    } else if (kind == Kind::kFree) {
      idle.erase({need, index});
      if (!moves[index].moved || need != course.end()) level -= activation.bytes;
    }
    while (level > room && !idle.empty()) move(idle.rbegin()->second);
  }
  return moves;
}

/// The bytes resident after each point, if transfers took no time and no reload were early.
std::vector<int64_t> least_levels(const Course& course, std::span<const Move> moves) {
  std::vector<int64_t> levels(course.end() + 1);
  for (size_t index = 0; index < moves.size(); ++index) {
    const Course::Life& life = course.lives[index];
    const auto hold = [&](int from, int until) {
      levels[from] += course.activations[index].bytes;
      levels[until] -= course.activations[index].bytes;
    };
    hold(life.save, moves[index].moved ? life.idle : life.free);
    if (moves[index].moved && life.need != course.end()) hold(life.need, life.free);
  }
  std::partial_sum(levels.begin(), levels.end(), levels.begin());
  return levels;
}

/// Starts each reload in good time for the queue behind it, or as soon after as there is room.
void time_reloads(const Course& course, const Limits& limits, std::span<Move> moves) {
  std::vector<int> queue;
  for (const Course::Point& point : course.points) {
    if (point.kind == Kind::kNeed && moves[point.activation].moved) {
      queue.push_back(point.activation);
    }
  }
  std::vector<double> wanted(moves.size());
  double start = kNever;
  for (auto index = queue.rbegin(); index != queue.rend(); ++index) {
    const Activation& activation = course.activations[*index];
    wanted[*index] = start =
        std::min(start, activation.needed) - kCaution * activation.bytes / limits.read_bandwidth;
  }

  std::vector<int64_t> levels = least_levels(course, moves);
  int previous = 0;
  for (const int index : queue) {
    poll_interrupt();
    const Course::Life& life = course.lives[index];
    const int64_t bytes = course.activations[index].bytes;
    const bool forced = life.lead != course.end();
    const int earliest =
        forced ? life.lead : std::max({previous, life.idle + 1, life.need - kLongestLead});
    int position = life.need;
    while (position > earliest && levels[position - 1] + bytes <= limits.budget &&
           (forced || course.points[position].time > wanted[index])) {
      levels[--position] += bytes;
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
  const Course course(activations);
  const auto waits = [](const Plan& plan) { return plan.forward_wait + plan.backward_wait; };
  const auto with_reserve = [&](double share) {
    const int64_t room = limits.budget - std::llround(share * limits.budget);
    std::vector<Move> moves = choose_moves(course, room);
    time_reloads(course, limits, moves);
    return rehearse(course, moves, limits);
  };
  Plan best = with_reserve(0);
  for (const double reserve : kReserves) {
    const double worthwhile = 1e-3 * best.seconds;  // more traffic must buy something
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
