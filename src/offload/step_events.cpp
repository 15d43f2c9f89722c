#include "offload/step_events.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <tuple>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

constexpr int64_t kMostBytesInAll = int64_t{1} << 53;  // a timeline counts them in doubles

void validate(std::span<const Activation> activations, int index) {
  const auto require = [&](bool holds, const auto&... problem) {
    // Prints every digit, since computed times are often out of order by a rounding error.
    if (holds) return;
    throw ArgumentError(cat(std::setprecision(17), "activation ", index, ": ", problem...));
  };
  const auto& [bytes, saved, needed, freed, idle, lead, recompute, sources, workspace] =
      activations[index];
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
  if (recompute) {
    require(*recompute >= 0 && *recompute != kNever, "recompute is ", *recompute,
            "; give seconds, finite and 0 or more");
  }
  require(workspace >= 0 && workspace <= kMostBytesInAll, "workspace is ", workspace,
          "; it must lie between 0 and ", kMostBytesInAll);
  for (const int source : sources) {
    require(source >= 0 && source < std::ssize(activations), "its source ", source,
            " is not the index of an activation");
    require(activations[source].saved <= needed, "it is needed before its source ", source,
            " is saved");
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
  if (!std::isfinite(limits.move_cost) || limits.move_cost < 0) {
    throw ArgumentError(
        cat("move_cost is ", limits.move_cost, "; it must be finite, and 0 or more"));
  }
}

std::vector<int> sort_sources_first(std::span<const Activation> activations) {
  std::vector<std::vector<int>> made_from(activations.size());
  std::vector<size_t> missing;
  std::vector<int> order;
  for (int index = 0; index < std::ssize(activations); ++index) {
    for (const int source : activations[index].sources) made_from[source].push_back(index);
    if (missing.emplace_back(activations[index].sources.size()) == 0) order.push_back(index);
  }
  for (size_t done = 0; done < order.size(); ++done) {
    for (const int made : made_from[order[done]]) {
      if (--missing[made] == 0) order.push_back(made);
    }
  }
  if (order.size() == activations.size()) return order;
  const auto stuck = std::ranges::find_if(missing, [](size_t count) { return count > 0; });
  throw ArgumentError(cat("activation ", stuck - missing.begin(), ": its sources form a cycle"));
}

/// Gives each event the least room that there is until the next.
void assign_rooms(std::span<StepEvents::Event> events, const PlanningProblem& problem) {
  auto next = problem.rooms.begin();
  int64_t present = problem.limits.budget, before = present;
  for (size_t position = 0; position < events.size(); ++position) {
    StepEvents::Event& event = events[position];
    const double until = position + 1 < events.size() ? events[position + 1].time : kNever;
    for (; next != problem.rooms.end() && next->time <= event.time; ++next) present = next->bytes;
    if (until == event.time) {  // all that happens in one instant shares the step between rooms
      event.room = std::max(before, present);
      continue;
    }
    event.room = present;
    for (; next != problem.rooms.end() && next->time < until; ++next) {
      present = next->bytes;
      event.room = std::min(event.room, present);
    }
    before = present;
  }
}

}  // namespace

PlanningProblem::PlanningProblem(std::span<const Activation> activations, const Limits& limits,
                                 std::span<const Room> rooms)
    : activations(activations), limits(limits), rooms(rooms) {
  validate(limits);
  int64_t total = 0;
  for (int index = 0; index < std::ssize(activations); ++index) {
    validate(activations, index);
    if (activations[index].bytes > kMostBytesInAll - total) {
      throw ArgumentError(cat("the activations hold more than ", kMostBytesInAll, " bytes"));
    }
    total += activations[index].bytes;
  }
  sources_first = sort_sources_first(activations);
}

StepEvents::StepEvents(const PlanningProblem& problem, std::vector<bool> chosen)
    : activations(problem.activations), recomputed(std::move(chosen)) {
  // The first and the last time at which each activation is the source of a recomputation.
  std::vector<std::pair<double, double>> as_source(activations.size(), {kNever, -kNever});
  // At equal times memory is released first, unless its activation is also saved or needed then.
  std::vector<std::tuple<double, bool, Kind, int>> order;
  for (int rank = static_cast<int>(activations.size()) - 1; rank >= 0; --rank) {
    const int index = problem.sources_first[rank];
    const Activation& activation = activations[index];
    const auto add = [&](Kind kind, double time, bool late = true) {
      if (time != kNever) order.emplace_back(time, late, kind, rank);
    };
    const auto [first, last] = as_source[index];
    const double needed = std::max(std::min(activation.needed, first), activation.saved);
    const double idle = std::min(activation.idle.value_or(activation.saved), needed);
    const double freed = std::max({activation.freed.value_or(activation.needed), last, idle});
    add(Kind::kSave, activation.saved);
    add(Kind::kIdle, idle, idle == activation.saved);
    if (activation.lead && needed != kNever) {
      add(Kind::kLead, std::max(idle, needed - *activation.lead));
    }
    add(Kind::kNeed, needed);
    add(Kind::kFree, freed, freed == needed || freed == activation.saved || freed == last);
    if (!recomputed[index] || needed == kNever) continue;
    for (const int source : activation.sources) {
      auto& [earliest, latest] = as_source[source];
      earliest = std::min(earliest, needed);
      latest = std::max(latest, needed);
    }
  }
  std::sort(order.begin(), order.end());

  const int none = static_cast<int>(order.size());
  positions.assign(activations.size(), {none, none, none, none, none});
  events.reserve(order.size());
  for (const auto& [time, late, kind, rank] : order) {
    const int index = problem.sources_first[rank];
    Positions& at = positions[index];
    int* const fields[] = {&at.save, &at.idle, &at.lead, &at.need, &at.free};
    *fields[static_cast<int>(kind)] = end();
    events.push_back({time, kind, index});
  }
  assign_rooms(events, problem);
}

}  // namespace tilewright::offload
