// The planner first chooses the activations to recompute: those that are cheapest for their size.
// Of the rest it moves what does not fit, times the reloads, and simulates the result. It searches
// for how much to recompute, and for the share of the budget to keep free for transfers.

#include "offload/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "offload/plan_simulator.h"
#include "support/interrupt.h"
#include "support/units.h"
#include "timeline/eviction.h"

namespace tilewright::offload {
namespace {

using Kind = StepEvents::Kind;

/// Reloads are timed as if they took this many times as long, since real transfers vary.
constexpr double kReloadMargin = 4;

/// How many events ahead of its use a reload may start. It keeps planning linear.
constexpr int kLongestLead = 4096;

/// The shares of the budget that are tried as room for copies in flight.
constexpr double kReserves[] = {0.125, 0.25, 0.5, 0.75};

/// The shares of the budget that are tried as the size of a segment.
constexpr double kSegments[] = {0.5, 0.25, 1};

/// The search tries this many even steps of the bytes to recompute, and then halves its step.
constexpr int kCoarseSteps = 4, kHalvings = 4;

/// Whenever more than the room less its `reserve` would be resident, an idle activation moves.
std::vector<Move> choose_moves(const StepEvents& step, double reserve) {
  std::vector<Move> moves(step.activations.size());
  timeline::EvictionOrder<std::pair<int, int>> idle;  // the position of the need, the activation
  int64_t resident = 0;
  const auto move = [&](int activation) {
    moves[activation].moved = true;
    resident -= step.activations[activation].bytes;
    idle.erase({step.positions[activation].need, activation});
  };
  for (const StepEvents::Event& event : step.events) {
    const auto [time, kind, index, room] = event;
    poll_interrupt(index);
    const Activation& activation = step.activations[index];
    const StepEvents::Positions& at = step.positions[index];
    const bool has_left = moves[index].moved || step.recomputed[index];
    if (kind == Kind::kSave) {
      resident += activation.bytes;
    } else if (kind == Kind::kIdle && step.recomputed[index]) {
      resident -= activation.bytes;
    } else if (kind == Kind::kIdle) {
      if (time < step.time_at(std::min(at.need, at.free))) idle.insert({at.need, index});
      if (activation.lead) move(index);
    } else if (kind == Kind::kNeed) {
      idle.erase({at.need, index});
      if (has_left) resident += activation.bytes;
    } else if (kind == Kind::kFree) {
      idle.erase({at.need, index});
      if (!has_left || at.need != step.end()) resident -= activation.bytes;
    }
    const int64_t usable = room - std::llround(reserve * room) - step.workspace(event);
    while (resident > usable && !idle.empty()) move(idle.victim().second);
  }
  return moves;
}

/// The room that is left after each event, if transfers took no time and no reload were early.
std::vector<int64_t> spare_room(const StepEvents& step, std::span<const Move> moves) {
  std::vector<int64_t> spare(step.end() + 1);
  for (size_t index = 0; index < moves.size(); ++index) {
    const StepEvents::Positions& at = step.positions[index];
    const auto hold = [&](int from, int until) {
      spare[from] -= step.activations[index].bytes;
      spare[until] += step.activations[index].bytes;
    };
    const bool leaves = moves[index].moved || step.recomputed[index];
    hold(at.save, leaves ? at.idle : at.free);
    if (leaves && at.need != step.end()) hold(at.need, at.free);
  }
  std::partial_sum(spare.begin(), spare.end(), spare.begin());
  for (int position = 0; position < step.end(); ++position) {
    spare[position] += step.events[position].room - step.workspace(step.events[position]);
  }
  return spare;
}

/// Starts each reload early enough for it and all later reloads to be on time, if there is room.
void time_reloads(const StepEvents& step, const Limits& limits, std::vector<int64_t> spare,
                  std::span<Move> moves) {
  std::vector<int> queue;
  for (const StepEvents::Event& event : step.events) {
    if (event.kind == Kind::kNeed && moves[event.activation].moved) {
      queue.push_back(event.activation);
    }
  }
  std::vector<double> wanted(moves.size());
  double start = kNever;
  for (auto index = queue.rbegin(); index != queue.rend(); ++index) {
    wanted[*index] = start = std::min(start, step.time_at(step.positions[*index].need)) -
                             kReloadMargin * step.activations[*index].bytes / limits.read_bandwidth;
  }

  int previous = 0;
  for (const int index : queue) {
    poll_interrupt();
    const StepEvents::Positions& at = step.positions[index];
    const int64_t bytes = step.activations[index].bytes;
    const bool forced = at.lead != step.end();
    const int earliest =
        forced ? at.lead : std::max({previous, at.idle + 1, at.need - kLongestLead});
    int position = at.need;
    while (position > earliest && bytes <= spare[position - 1] &&
           (forced || step.events[position].time > wanted[index])) {
      spare[--position] -= bytes;
    }
    previous = moves[index].reload = position;
  }
}

/// Chooses activations to recompute, from the cheapest for their size.
///
/// One that is made from another that is also recomputed brings it back too. Activations that are
/// linked in that way form a segment, as a checkpointed layer's do, and all return at once.
class RecomputeChooser {
 public:
  explicit RecomputeChooser(std::span<const Activation> activations)
      : activations_(activations), neighbours_(activations.size()) {
    for (int index = 0; index < std::ssize(activations); ++index) {
      const Activation& activation = activations[index];
      const double idle = activation.idle.value_or(activation.saved);
      const bool waits = idle < std::min(activation.needed, activation.freed.value_or(kNever));
      if (!activation.recompute || activation.lead || activation.bytes == 0 || !waits) continue;
      candidates_.push_back(index);
      for (const int source : activation.sources) {
        neighbours_[index].push_back(source);
        neighbours_[source].push_back(index);
      }
    }
    std::ranges::stable_sort(candidates_, {}, [&](int index) {
      return activations[index].recompute.value_or(0) / activations[index].bytes;
    });
  }

  bool has_choice() const { return !candidates_.empty(); }

  /// About `share` of the bytes that can be recomputed in segments of at most `segment` bytes.
  std::vector<bool> choose(double share, int64_t segment) const {
    const std::vector<int> possible = within_segments(segment);
    double wanted = 0;
    for (const int index : possible) wanted += share * activations_[index].bytes;
    std::vector<bool> chosen(activations_.size());
    for (auto index = possible.begin(); index != possible.end() && wanted > 0; ++index) {
      chosen[*index] = true;
      wanted -= activations_[*index].bytes;
    }
    return chosen;
  }

 private:
  std::vector<int> within_segments(int64_t limit) const {
    constexpr int kKept = -1;
    std::vector<int> parent(activations_.size(), kKept), possible, joined;  // a union-find
    std::vector<int64_t> bytes(activations_.size());
    const auto root = [&](int index) {
      while (parent[index] != index) index = parent[index] = parent[parent[index]];
      return index;
    };
    for (const int index : candidates_) {
      joined.clear();
      for (const int other : neighbours_[index]) {
        if (parent[other] != kKept) joined.push_back(root(other));
      }
      std::ranges::sort(joined);
      joined.erase(std::unique(joined.begin(), joined.end()), joined.end());
      bytes[index] = activations_[index].bytes;
      for (const int other : joined) bytes[index] += bytes[other];
      if (bytes[index] > limit) continue;
      parent[index] = index;
      for (const int other : joined) parent[other] = index;
      possible.push_back(index);
    }
    return possible;
  }

  std::span<const Activation> activations_;
  std::vector<int> candidates_;
  std::vector<std::vector<int>> neighbours_;
};

class PlanSearch {
 public:
  explicit PlanSearch(const PlanningProblem& problem)
      : problem_(problem), chooser_(problem.activations), best_(evaluate({})) {}

  Plan run() && {
    if (chooser_.has_choice() && best_.plan.bytes_moved > 0) {
      for (const double segment : kSegments) {
        for (int steps = 1; steps <= kCoarseSteps && can_gain(); ++steps) {
          consider({.share = 1.0 * steps / kCoarseSteps, .segment = segment});
        }
      }
      double step = 1.0 / kCoarseSteps;
      for (int halving = 0; halving < kHalvings && can_gain(); ++halving) {
        step /= 2;
        const Settings middle = best_.settings;
        for (const double share : {middle.share - step, middle.share + step}) {
          if (share > 0 && share < 1) consider({.share = share, .segment = middle.segment});
        }
      }
    }
    for (const double reserve : kReserves) {
      if (best_.plan.forward_wait + best_.plan.backward_wait <= worthwhile()) break;
      consider({best_.settings.share, best_.settings.segment, reserve});
    }
    return std::move(best_.plan);
  }

 private:
  struct Settings {
    double share = 0, segment = kSegments[0], reserve = 0;
  };

  struct Candidate {
    Settings settings;
    int64_t excess;  ///< The most by which the memory in use exceeds the room.
    Plan plan;
  };

  /// The least gain that justifies more traffic or more work.
  double worthwhile() const { return 1e-3 * best_.plan.seconds; }

  bool can_gain() const {
    const Plan& plan = best_.plan;
    const double moving = problem_.limits.move_cost * plan.bytes_moved;
    return plan.forward_wait + plan.backward_wait + plan.recompute_seconds + moving > worthwhile();
  }

  Candidate evaluate(const Settings& settings) const {
    const int64_t segment =
        std::llround(settings.segment * std::min(1.0 * problem_.limits.budget, 0x1p53));
    const StepEvents step(problem_, chooser_.choose(settings.share, segment));
    std::vector<Move> moves = choose_moves(step, settings.reserve);
    std::vector<int64_t> spare = spare_room(step, moves);
    const int64_t excess = std::max<int64_t>(-std::ranges::min(spare), 0);
    time_reloads(step, problem_.limits, std::move(spare), moves);
    return {settings, excess, simulate_plan(step, moves, problem_.limits)};
  }

  /// Recomputation may not raise the peak beyond the budget, or beyond what offload alone needs.
  void consider(const Settings& settings) {
    Candidate other = evaluate(settings);
    if (other.excess > unavoidable_excess_) return;
    if (other.plan.seconds < best_.plan.seconds - worthwhile()) best_ = std::move(other);
  }

  const PlanningProblem& problem_;
  const RecomputeChooser chooser_;
  Candidate best_;
  const int64_t unavoidable_excess_ = best_.excess;
};

}  // namespace

Plan plan(std::span<const Activation> activations, const Limits& limits,
          std::span<const Room> rooms) {
  const PlanningProblem problem(activations, limits, rooms);
  return PlanSearch(problem).run();
}

Plan plan(std::span<const Activation> activations, const Limits& limits) {
  return plan(activations, limits, {});
}

int64_t parse_size(std::string_view text, std::string_view name) { return parse_bytes(text, name); }

}  // namespace tilewright::offload
