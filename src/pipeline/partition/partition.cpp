// Chooses the cut, the recomputed layers and the schedule together.
//
// Candidates are all the cuts if they are few, and otherwise the balanced ones and what local
// search finds from those. A little list scheduling ranks them, and the best get a whole search.

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "pipeline/partition/balance.h"
#include "pipeline/search/methods.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

constexpr double kMaxEnumeratedCuts = 4096;
constexpr double kCongestions[] = {1, 1.2, 1.5, 2, 3};

// In the unit of the search's effort.
constexpr int64_t kRankingEffortPerAction = 24;
constexpr int64_t kLocalSearchEffort = 16'000'000;
constexpr int64_t kWholeSearchesEffort = 20'000'000;

/// Every cut gets the same draws, so that luck decides less.
Solution schedule_quickly(const Problem& problem) {
  Random random;
  return construct(problem, kRankingEffortPerAction * problem.size(), random);
}

class CutSearch {
 public:
  CutSearch(const Layers& layers, bool reproducible)
      : layers_(layers),
        reproducible_(reproducible),
        shape_{layers.ranks, layers.microbatches, looped_placement(layers.ranks, 1)} {}

  /// Nothing if no cut fits.
  std::optional<Partition> run() {
    for (const double congestion : kCongestions) {
      if (const std::optional<Cut> cut = balanced_cut(layers_, congestion)) consider(*cut);
    }
    const bool is_exhaustive = count_cuts() <= kMaxEnumeratedCuts;
    if (is_exhaustive) {
      enumerate({{0}, std::vector<bool>(layers_.count())});
    } else if (leader_) {
      improve();
    }
    if (!leader_) return {};

    Partition best = search_best_ranked();
    double bound = bound_on_all_cuts(layers_);
    if (is_exhaustive) {
      const auto own = [](const auto& entry) { return entry.second.bound; };
      bound = std::max(bound, own(*std::ranges::min_element(tried_, {}, own)));
    }
    const double makespan = simulate(best.schedule, best.costs).makespan;
    best.lower_bound = beats(bound, makespan) || beats(makespan, bound) ? bound : makespan;
    return best;
  }

 private:
  struct Rating {
    double bound = INFINITY;
    double score = INFINITY;  ///< Stays infinite if the bound rules the cut out.
  };
  using Entry = std::map<Cut, Rating>::value_type;

  Problem problem_of(const Cut& cut) const {
    Problem problem(CostModel(shape_, layers_.costs(cut)), layers_.cap, Objective::Makespan);
    problem.in_order = reproducible_;
    return problem;
  }

  /// Rates a cut, and returns whether it is the new leader.
  bool consider(const Cut& cut) {
    poll_interrupt();
    const auto [entry, is_new] = tried_.try_emplace(cut);
    if (!is_new) return false;
    Problem problem = problem_of(cut);
    spent_ += 16 * (layers_.count() + layers_.ranks);
    for (int rank = 0; rank < layers_.ranks; ++rank) {
      if (problem.activations[rank] > problem.capacity[rank]) return false;
    }
    Rating& rating = entry->second;
    rating.bound = problem.bound = lower_bound(problem);
    if (leader_ && !beats(rating.bound, leader_->second.score)) return false;

    rating.score = schedule_quickly(problem).score;
    spent_ += kRankingEffortPerAction * problem.size();
    if (leader_ && !beats(rating.score, leader_->second.score)) return false;
    leader_ = &*entry;
    return true;
  }

  double count_cuts() const {
    double count = std::exp2(layers_.recomputable(0, layers_.count()).size());
    for (int at = 1; at < layers_.ranks; ++at) count = count * (layers_.count() - at) / at;
    return count;
  }

  /// Considers every cut that begins with the stages of `cut`.
  void enumerate(Cut cut) {
    const int missing = layers_.ranks - static_cast<int>(cut.starts.size());
    cut.starts.push_back(missing > 0 ? cut.starts.back() + 1 : layers_.count());
    if (missing > 0) {
      for (; cut.starts.back() <= layers_.count() - missing; ++cut.starts.back()) enumerate(cut);
      return;
    }
    const std::vector<int> choices = layers_.recomputable(0, layers_.count());
    for (size_t bits = 0; bits < size_t{1} << choices.size(); ++bits) {
      for (size_t at = 0; at < choices.size(); ++at) cut.recomputed[choices[at]] = bits >> at & 1;
      consider(cut);
    }
  }

  /// Hill climbing, until no move helps or the effort is spent.
  void improve() {
    for (bool improved = true; improved;) {
      improved = false;
      for (int reach = 0; reach < layers_.ranks && !improved; ++reach) {
        for (int rank = 0; rank + reach < layers_.ranks; ++rank) {
          for (const int by : {-1, 1}) {
            if (spent_ > kLocalSearchEffort) return;
            improved |= consider(reach == 0 ? with_more_recomputed(leader_->first, rank, by)
                                            : shifted(leader_->first, rank, rank + reach, by));
          }
        }
      }
    }
  }

  int count_recomputed(const Cut& cut, int rank) const {
    const auto flags = cut.recomputed.begin();
    return static_cast<int>(
        std::count(flags + cut.starts[rank], flags + cut.starts[rank + 1], true));
  }

  void set_recomputed(Cut& cut, int rank, int count) const {
    for (const int layer : layers_.recomputable(cut.starts[rank], cut.starts[rank + 1])) {
      cut.recomputed[layer] = count-- > 0;
    }
  }

  Cut with_more_recomputed(Cut cut, int rank, int more) const {
    set_recomputed(cut, rank, count_recomputed(cut, rank) + more);
    return cut;
  }

  /// Rank `first` gains `by` layers and rank `last` loses them, unless that empties a stage.
  Cut shifted(const Cut& cut, int first, int last, int by) const {
    Cut moved = cut;
    for (int rank = first + 1; rank <= last; ++rank) moved.starts[rank] += by;
    if (std::ranges::adjacent_find(moved.starts) != moved.starts.end()) return cut;
    for (int rank = first; rank <= last; ++rank) {
      set_recomputed(moved, rank, count_recomputed(cut, rank));
    }
    return moved;
  }

  Partition search_best_ranked() {
    std::vector<Entry*> ranked;
    for (Entry& entry : tried_) {
      if (std::isfinite(entry.second.score)) ranked.push_back(&entry);
    }
    const auto order = [&](const Entry* entry) {
      return std::pair(entry != leader_, entry->second.score);
    };
    std::ranges::stable_sort(ranked, {}, order);

    std::optional<Partition> best;
    double best_makespan = INFINITY;
    int64_t spent = 0;
    for (Entry* entry : ranked) {
      auto& [cut, rating] = *entry;
      if (spent > kWholeSearchesEffort) break;
      if (!beats(rating.bound, best_makespan)) continue;
      Problem problem = problem_of(cut);
      problem.bound = rating.bound;
      Plan plan = solve(problem);
      spent += search_effort(problem);
      rating.bound = plan.lower_bound.value_or(rating.bound);
      // The search starts from other draws, so it may miss the ranking's own schedule.
      if (beats(rating.score, problem.score(plan.rows))) plan.rows = schedule_quickly(problem).rows;
      const double makespan = problem.score(plan.rows);
      if (!beats(makespan, best_makespan)) continue;
      best_makespan = makespan;
      if (!beats(rating.bound, makespan)) plan.lower_bound = makespan;
      best = {{cut.starts.begin(), cut.starts.end() - 1},
              {},
              layers_.costs(cut),
              Plan::unchecked(std::move(plan))};
      for (int layer = 0; layer < layers_.count(); ++layer) {
        if (cut.recomputed[layer]) best->recomputed.push_back(layer);
      }
    }
    if (!best) throw InternalError("no cut was searched");
    return *best;
  }

  const Layers& layers_;
  const bool reproducible_;
  const Shape shape_;
  std::map<Cut, Rating> tried_;
  const Entry* leader_ = nullptr;
  int64_t spent_ = 0;
};

}  // namespace

Partition partition(int64_t ranks, int64_t microbatches, const Costs& costs,
                    const PartitionOptions& options) {
  require_size(ranks, 1, microbatches, kMaxSearchedPasses);
  const Layers layers(static_cast<int>(ranks), static_cast<int>(microbatches), costs, options);
  if (std::optional<Partition> found = CutSearch(layers, options.reproducible).run()) return *found;
  throw ScheduleError(cat("memory is ", exact_text(options.memory.value_or(INFINITY)),
                          ", which no cut fits; ", exact_text(least_cap(layers)),
                          " on every rank would do"));
}

}  // namespace tilewright::pipeline
