// Walks along each rank's row, and wherever it would pass the cap, sends away the activations that
// will be needed last among those whose two copies the link has time for.

#include <algorithm>
#include <map>
#include <tuple>

#include "pipeline/search/methods.h"
#include "pipeline/tasks.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

/// The times at which a rank's link is booked.
class Link {
 public:
  /// The earliest start from `time` on.
  double first_fit(double time, double duration) const {
    for (auto it = starts_by_end_.upper_bound(time); it != starts_by_end_.end(); ++it) {
      if (time + duration <= it->second + duration * kHair) break;
      time = it->first;
    }
    return time;
  }

  /// The latest start that finishes by `time`.
  double last_fit(double time, double duration) const {
    auto it = starts_by_end_.lower_bound(time);
    if (it != starts_by_end_.end()) time = std::min(time, it->second);
    while (it != starts_by_end_.begin() && (--it)->first > time - duration * (1 - kHair)) {
      time = it->second;
    }
    return time - duration;
  }

  /// Gaps that are too short for another such copy are booked too, which keeps the list short.
  void book(double start, double duration) {
    double end = start + duration;
    const double gap = duration * (1 - kHair);
    auto it = starts_by_end_.upper_bound(start - gap);
    for (; it != starts_by_end_.end() && it->second < end + gap; it = starts_by_end_.erase(it)) {
      start = std::min(start, it->second);
      end = std::max(end, it->first);
    }
    starts_by_end_[end] = start;
  }

 private:
  static constexpr double kHair = 1e-9;

  std::map<double, double> starts_by_end_;
};

/// One pass's activations. Places are indices into the row, and mean just before that action.
struct Stay {
  size_t forward;
  size_t backward = 0;
  size_t gone = 0;  ///< The place of the wait; 0 if it never leaves.
  size_t back = 0;  ///< The place of the reload.
  double out_start = 0;
  double in_start = 0;
};

class RowOffloader {
 public:
  RowOffloader(const Model& model, const Row& row, double room, std::vector<double> starts)
      : model_(model), row_(row), room_(room), starts_(std::move(starts)), returning_(row.size()) {
    std::map<size_t, size_t> open;
    for (size_t at = 0; at < row.size(); ++at) {
      finishes_.push_back(starts_[at] + model.cost(row[at]).duration);
      if (row[at].kind == Kind::Forward) {
        open[model.shape.pass(row[at])] = stays_.size();
        stays_.push_back({.forward = at});
      } else if (propagates(row[at])) {
        stays_[open.extract(model.shape.pass(row[at])).mapped()].backward = at;
      }
    }
  }

  std::optional<Row> run() {
    double level = 0;
    auto next = stays_.begin();
    for (size_t at = 0; at < row_.size(); ++at) {
      poll_interrupt(at);
      const ActionCost& cost = model_.cost(row_[at]);
      level += cost.taken + returning_[at];
      if (propagates(row_[at]))
        std::erase_if(live_, [&](const Stay* stay) { return stay->backward == at; });
      while (level > room_) {
        const double size = evict(at);
        if (size == 0) return std::nullopt;
        level -= size;
      }
      level -= cost.freed;
      if (row_[at].kind == Kind::Forward) live_.push_back(&*next++);
    }
    return write();
  }

 private:
  const ActionCost& cost_of(const Stay& stay, Kind kind) const {
    return model_.stages[row_[stay.forward].stage][kind];
  }

  /// The last place that the rank reaches by `time`, within the limits.
  size_t place_at(double time, size_t first, size_t last) const {
    const size_t place =
        std::ranges::upper_bound(finishes_, time + 1e-12 * std::abs(time)) - finishes_.begin();
    return std::clamp(place, first, last);
  }

  /// Has one pass's activations be away during an action. Returns their size, or 0 if none can be.
  double evict(size_t at) {
    constexpr int kMostTries = 24;  // the newest are needed last, so the rest can seldom be better
    Stay* chosen = nullptr;
    Stay planned{};
    std::pair<double, size_t> least;
    int tries = 0;
    for (auto it = live_.rbegin(); it != live_.rend() && tries < kMostTries; ++it) {
      Stay stay = **it;
      if (stay.back > at || cost_of(stay, Kind::WaitOffload).freed == 0) continue;
      ++tries;
      const double copy = cost_of(stay, Kind::Offload).copy;
      if (stay.gone == 0) {
        stay.gone = at;
        stay.out_start = link_.first_fit(finishes_[stay.forward], copy);
        stay.in_start = link_.last_fit(starts_[stay.backward], cost_of(stay, Kind::Reload).copy);
      }
      const double stall = std::max(stay.out_start + copy - starts_[at], 0.0) +
                           std::max(finishes_[at] - stay.in_start, 0.0);
      const std::pair merit(stall > copy * 1e-9 ? stall : 0, row_.size() - stay.backward);
      if (!chosen || merit < least) std::tie(chosen, planned, least) = std::tie(*it, stay, merit);
    }
    if (!chosen) return 0;

    if (chosen->gone == 0) {
      link_.book(planned.out_start, cost_of(planned, Kind::Offload).copy);
      link_.book(planned.in_start, cost_of(planned, Kind::Reload).copy);
    }
    planned.back = place_at(planned.in_start, at + 1, planned.backward);
    *chosen = planned;
    returning_[planned.back] += cost_of(planned, Kind::Reload).taken;
    return cost_of(planned, Kind::WaitOffload).freed;
  }

  Row write() const {
    // At one place, memory is freed before any is taken, and copies start in the order booked.
    enum Turn { kUrgent, kWait, kCopy, kCompute };
    struct Entry {
      std::tuple<size_t, Turn, double> order;
      Action action;
    };
    std::vector<Entry> entries;
    for (size_t at = 0; at < row_.size(); ++at) entries.push_back({{at, kCompute, 0}, row_[at]});
    for (const Stay& stay : stays_) {
      if (stay.gone == 0) continue;
      const auto as = [&](Kind kind) { return with_kind(row_[stay.forward], kind); };
      const size_t out = place_at(stay.out_start, stay.forward + 1, stay.gone);
      entries.push_back(
          {{out, out == stay.gone ? kUrgent : kCopy, stay.out_start}, as(Kind::Offload)});
      entries.push_back({{stay.gone, kWait, stay.out_start}, as(Kind::WaitOffload)});
      entries.push_back({{stay.back, kCopy, stay.in_start}, as(Kind::Reload)});
    }
    std::ranges::stable_sort(entries, {}, &Entry::order);
    Row row;
    for (const Entry& entry : entries) row.push_back(entry.action);
    return row;
  }

  const Model& model_;
  const Row& row_;
  const double room_;
  const std::vector<double> starts_;
  std::vector<double> finishes_;
  std::vector<double> returning_;  ///< The memory that reloads take at each place.
  std::vector<Stay> stays_;
  std::vector<Stay*> live_;  ///< Those between their forward and their backward, oldest first.
  Link link_;
};

}  // namespace

std::optional<Rows> add_offloads(const Problem& problem, const Rows& rows) {
  const Plan plan{.shape = problem.shape(), .rows = rows};
  const Tasks tasks(plan);
  const timeline::Schedule times = timeline::simulate(tasks.lay_out(problem.model));
  Rows result;
  for (int rank = 0; rank < plan.shape.ranks; ++rank) {
    const auto first = times.start.begin() + tasks.task({rank, 0}).index;
    std::optional<Row> row = RowOffloader(problem.model, rows[rank], problem.room[rank],
                                          {first, first + std::ssize(rows[rank])})
                                 .run();
    if (!row) return std::nullopt;
    result.push_back(std::move(*row));
  }
  return result;
}

}  // namespace tilewright::pipeline
