// Adds offloads to a schedule. Wherever a rank's row would exceed its memory cap, this evicts the
// activations whose copies stall the rank least, and among those the ones that are needed last.

#include <algorithm>
#include <map>
#include <span>
#include <tuple>

#include "pipeline/search/methods.h"
#include "pipeline/tasks.h"
#include "support/interrupt.h"
#include "timeline/eviction.h"

namespace tilewright::pipeline {
namespace {

/// The intervals in which a rank's link to the offload store is reserved for copies.
class LinkReservations {
 public:
  /// The earliest start of a free interval, from `time` on.
  double first_fit(double time, double duration) const {
    for (auto it = starts_by_end_.upper_bound(time); it != starts_by_end_.end(); ++it) {
      if (time + duration <= it->second + duration * kEpsilon) break;
      time = it->first;
    }
    return time;
  }

  /// The latest start of a free interval that ends by `time`.
  double last_fit(double time, double duration) const {
    auto it = starts_by_end_.lower_bound(time);
    if (it != starts_by_end_.end()) time = std::min(time, it->second);
    while (it != starts_by_end_.begin() && (--it)->first > time - duration * (1 - kEpsilon)) {
      time = it->second;
    }
    return time - duration;
  }

  /// Also reserves neighbouring gaps too short for another such copy, which keeps the map small.
  void reserve(double start, double duration) {
    double end = start + duration;
    const double gap = duration * (1 - kEpsilon);
    auto it = starts_by_end_.upper_bound(start - gap);
    for (; it != starts_by_end_.end() && it->second < end + gap; it = starts_by_end_.erase(it)) {
      start = std::min(start, it->second);
      end = std::max(end, it->first);
    }
    starts_by_end_[end] = start;
  }

 private:
  static constexpr double kEpsilon = 1e-9;

  std::map<double, double> starts_by_end_;
};

/// The lifetime of one forward's activations. A *place* is an index into the rank's row, and means
/// just before the action at that index.
struct Lifetime {
  size_t forward;
  size_t backward = 0;
  size_t evicted_at = 0;   ///< The place of the WAIT_OFFLOAD, or 0 if they are never offloaded.
  size_t reloaded_at = 0;  ///< The place of the RELOAD.
  double out_start = 0;
  double in_start = 0;
};

class RowOffloader {
 public:
  RowOffloader(const CostModel& model, const Row& row, double capacity,
               std::span<const double> starts)
      : model_(model), row_(row), capacity_(capacity), starts_(starts), reloaded_(row.size()) {
    std::map<size_t, size_t> open;
    for (size_t at = 0; at < row.size(); ++at) {
      finishes_.push_back(starts_[at] + model.cost(row[at]).duration);
      if (row[at].kind == Kind::Forward) {
        open[model.shape.pass(row[at])] = lifetimes_.size();
        lifetimes_.push_back({.forward = at});
      } else if (computes_input_gradient(row[at])) {
        lifetimes_[open.extract(model.shape.pass(row[at])).mapped()].backward = at;
      }
    }
  }

  std::optional<Row> run() {
    double level = 0;
    auto next = lifetimes_.begin();
    for (size_t at = 0; at < row_.size(); ++at) {
      poll_interrupt(at);
      const ActionCost& cost = model_.cost(row_[at]);
      level += cost.taken + reloaded_[at];
      if (!live_.empty() && live_.needed_first().first == at) live_.erase(live_.needed_first());
      while (level > capacity_) {
        const double size = evict(at);
        if (size == 0) return std::nullopt;
        level -= size;
      }
      level -= cost.freed;
      if (row_[at].kind != Kind::Forward) continue;
      live_.insert({next->backward, &*next});
      ++next;
    }
    return write();
  }

 private:
  const ActionCost& cost_of(const Lifetime& life, Kind kind) const {
    return model_.stages[row_[life.forward].stage][kind];
  }

  /// The last place from `first` to `last` that the rank reaches by `time`.
  size_t place_at(double time, size_t first, size_t last) const {
    const size_t place =
        std::ranges::upper_bound(finishes_, time + 1e-12 * std::abs(time)) - finishes_.begin();
    return std::clamp(place, first, last);
  }

  /// Evicts one forward's activations during action `at`. Returns their size, or 0 if none can go.
  double evict(size_t at) {
    constexpr int kMaxTries = 24;  // activations that are needed sooner are seldom better
    Lifetime* chosen = nullptr;
    Lifetime planned{};
    double least = 0;
    int tries = 0;
    for (const auto& [backward, candidate] : live_) {
      Lifetime life = *candidate;
      if (life.reloaded_at > at || cost_of(life, Kind::WaitOffload).freed == 0) continue;
      if (++tries > kMaxTries) break;
      const double copy = cost_of(life, Kind::Offload).copy;
      if (life.evicted_at == 0) {
        life.evicted_at = at;
        life.out_start = link_.first_fit(finishes_[life.forward], copy);
        life.in_start = link_.last_fit(starts_[life.backward], cost_of(life, Kind::Reload).copy);
      }
      const double stall = std::max(life.out_start + copy - starts_[at], 0.0) +
                           std::max(finishes_[at] - life.in_start, 0.0);
      const double penalty = stall > copy * 1e-9 ? stall : 0;
      if (!chosen || penalty < least)
        std::tie(chosen, planned, least) = std::tie(candidate, life, penalty);
    }
    if (!chosen) return 0;

    if (chosen->evicted_at == 0) {
      link_.reserve(planned.out_start, cost_of(planned, Kind::Offload).copy);
      link_.reserve(planned.in_start, cost_of(planned, Kind::Reload).copy);
    }
    planned.reloaded_at = place_at(planned.in_start, at + 1, planned.backward);
    *chosen = planned;
    reloaded_[planned.reloaded_at] += cost_of(planned, Kind::Reload).taken;
    return cost_of(planned, Kind::WaitOffload).freed;
  }

  Row write() const {
    // At one place, memory is freed before any is taken, and copies start in the order reserved.
    enum Priority { kUrgent, kWait, kCopy, kCompute };
    struct Entry {
      std::tuple<size_t, Priority, double> order;
      Action action;
    };
    std::vector<Entry> entries;
    for (size_t at = 0; at < row_.size(); ++at) entries.push_back({{at, kCompute, 0}, row_[at]});
    for (const Lifetime& life : lifetimes_) {
      if (life.evicted_at == 0) continue;
      const auto as = [&](Kind kind) { return with_kind(row_[life.forward], kind); };
      const size_t out = place_at(life.out_start, life.forward + 1, life.evicted_at);
      entries.push_back(
          {{out, out == life.evicted_at ? kUrgent : kCopy, life.out_start}, as(Kind::Offload)});
      entries.push_back({{life.evicted_at, kWait, life.out_start}, as(Kind::WaitOffload)});
      entries.push_back({{life.reloaded_at, kCopy, life.in_start}, as(Kind::Reload)});
    }
    std::ranges::stable_sort(entries, {}, &Entry::order);
    Row row;
    for (const Entry& entry : entries) row.push_back(entry.action);
    return row;
  }

  const CostModel& model_;
  const Row& row_;
  const double capacity_;
  const std::span<const double> starts_;
  std::vector<double> finishes_;
  std::vector<double> reloaded_;  ///< The memory that reloads take at each place.
  std::vector<Lifetime> lifetimes_;
  timeline::EvictionOrder<std::pair<size_t, Lifetime*>> live_;  ///< By the place of the backward.
  LinkReservations link_;
};

}  // namespace

std::optional<Rows> add_offloads(const Problem& problem, const Rows& rows) {
  const TaskGraph tasks(rows, problem.model);
  Rows result;
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    const std::span starts(tasks.times().start.begin() + tasks.task({rank, 0}).index,
                           rows[rank].size());
    auto row = RowOffloader(problem.model, rows[rank], problem.capacity[rank], starts).run();
    if (!row) return std::nullopt;
    result.push_back(std::move(*row));
  }
  return result;
}

}  // namespace tilewright::pipeline
