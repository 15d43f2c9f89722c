// Lower bounds on the score. Each bound considers one rank, and assumes that no other rank is ever
// busy when an action's input arrives.

#include <algorithm>
#include <cmath>

#include "pipeline/search/methods.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

/// Up to `count` items, each of which takes `size` memory and represents `time` of work.
struct KnapsackItem {
  double time;
  double size;
  double count;
};

/// The fractional knapsack problem: the most work that fits in `capacity` if items may be divided.
double max_work(std::vector<KnapsackItem> items, double capacity) {
  const double size = items.front().size;
  const bool alike =
      std::ranges::all_of(items, [&](const KnapsackItem& s) { return s.size == size; });
  if (alike && size > 0) capacity = std::floor(capacity / size) * size;

  const auto density = [](const KnapsackItem& s) {
    return s.size > 0 ? s.time / s.size : INFINITY;
  };
  std::ranges::sort(items, std::greater(), density);
  double work = 0;
  for (const KnapsackItem& item : items) {
    const double taken =
        item.size > 0 ? std::clamp(capacity / item.size, 0.0, item.count) : item.count;
    work += taken * item.time;
    capacity -= taken * item.size;
  }
  return work;
}

class RankBound {
 public:
  RankBound(const Problem& problem, int rank, bool may_offload)
      : problem_(problem),
        rank_(rank),
        capacity_(may_offload ? INFINITY : problem.capacity[rank]) {}

  double best() const {
    return std::max({first_start_ + warm_up_idle() + busy_ + offset_, through_last_forward(),
                     through_last_input(), from_lifetimes()});
  }

 private:
  /// Until its first gradient returns, the rank can run only forwards that have arrived and fit.
  double warm_up_idle() const {
    std::vector<KnapsackItem> forwards;
    double idle = 0;
    for (size_t chunk = 0; chunk < stages_.size(); ++chunk) {
      const int stage = stages_[chunk];
      const int next =
          chunk + 1 < stages_.size() ? stages_[chunk + 1] : problem_.backward_step(stage);
      forwards.push_back(
          {costs_[stage].time(Kind::Forward), costs_[stage].activations(), microbatches_});
      idle = std::max(idle, problem_.distance[next] - first_start_ - max_work(forwards, capacity_));
    }
    return idle;
  }

  /// After its last forward, the rank can run only the backwards of the microbatches in memory.
  double through_last_forward() const {
    std::vector<KnapsackItem> left;
    double certain = 0;
    for (const int stage : stages_) {
      const StageCosts& costs = costs_[stage];
      certain += costs.quickest_backward();
      left.push_back({costs.quickest_backward(), costs.activations(), microbatches_ - 1});
      left.push_back({costs.time(Kind::Weight), costs.held(), microbatches_ - 1});
    }
    const double one_microbatch = problem_.activations[rank_];
    const double after =
        std::min(certain * microbatches_, certain + max_work(left, capacity_ - one_microbatch));
    const bool follows_warm_up = one_microbatch * microbatches_ > capacity_;
    const int last = stages_.back();
    return first_start_ + (follows_warm_up ? warm_up_idle() : 0) + busy_ - after -
           costs_[last].time(Kind::Forward) + problem_.remainder[last];
  }

  /// After its last input gradient, the rank can run only the weight gradients whose memory fits.
  double through_last_input() const {
    std::vector<KnapsackItem> left;
    for (const int stage : stages_) {
      const StageCosts& costs = costs_[stage];
      const double spared = costs.quickest_backward() - costs.quickest_input();
      left.push_back({spared, costs.held(), microbatches_});
    }
    // Memory held for a weight gradient is never offloaded, so the rank's own capacity applies.
    const double after = max_work(left, problem_.capacity[rank_]);
    const int step = problem_.backward_step(stages_.front());
    return first_start_ + warm_up_idle() + busy_ - after + problem_.delay_after(step) +
           (step + 1 < problem_.steps() ? problem_.remainder[step + 1] : offset_);
  }

  /// A forward's activations stay for at least one round trip, and only so many fit at once.
  double from_lifetimes() const {
    double area = 0;
    double bound = 0;
    for (const int stage : stages_) {
      const StageCosts& costs = costs_[stage];
      if (costs.activations() == 0) continue;
      const double life =
          problem_.distance[problem_.backward_step(stage)] - problem_.distance[stage] +
          (costs.held() < costs.activations() ? costs.quickest_input() : costs.quickest_backward());
      area += life * costs.activations() * microbatches_;
      const double at_once = std::min(std::floor(capacity_ / costs.activations()), microbatches_);
      const double rounds = std::floor((microbatches_ - 1) / at_once);
      bound =
          std::max(bound, problem_.distance[stage] + rounds * life +
                              (microbatches_ - 1 - rounds * at_once) * costs.time(Kind::Forward) +
                              problem_.remainder[stage]);
    }
    return area > 0 ? std::max(bound, first_start_ + area / capacity_ + offset_) : 0;
  }

  const Problem& problem_;
  const int rank_;
  const double capacity_;
  const std::vector<StageCosts>& costs_ = problem_.model.stages;
  const std::vector<int>& stages_ = problem_.stages_of[rank_];
  const double microbatches_ = problem_.shape().microbatches;
  const double first_start_ = problem_.distance[stages_.front()];
  const double offset_ = problem_.offset[rank_];
  const double busy_ = problem_.work[rank_] * microbatches_;
};

}  // namespace

double lower_bound(const Problem& problem, bool may_offload) {
  double bound = problem.remainder.front();
  for (int rank = 0; rank < problem.shape().ranks; ++rank) {
    poll_interrupt();
    bound = std::max(bound, RankBound(problem, rank, may_offload).best());
  }
  return bound;
}

}  // namespace tilewright::pipeline
