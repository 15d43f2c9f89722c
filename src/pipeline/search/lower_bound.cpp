// Each bound looks at one rank, and lets all others answer at once.

#include <algorithm>
#include <cmath>

#include "pipeline/search/methods.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

/// Up to `count` things that each hold `size` memory and stand for `time` of work.
struct Stock {
  double time;
  double size;
  double count;
};

/// The most work that fits in `room`, if the last thing may be cut.
double most_work(std::vector<Stock> stocks, double room) {
  const double size = stocks.front().size;
  const bool alike = std::ranges::all_of(stocks, [&](const Stock& s) { return s.size == size; });
  if (alike && size > 0) room = std::floor(room / size) * size;

  const auto density = [](const Stock& s) { return s.size > 0 ? s.time / s.size : INFINITY; };
  std::ranges::sort(stocks, std::greater(), density);
  double work = 0;
  for (const Stock& stock : stocks) {
    const double taken =
        stock.size > 0 ? std::clamp(room / stock.size, 0.0, stock.count) : stock.count;
    work += taken * stock.time;
    room -= taken * stock.size;
  }
  return work;
}

class RankBound {
 public:
  RankBound(const Problem& problem, int rank, bool may_offload)
      : problem_(problem),
        costs_(problem.model.stages),
        stages_(problem.stages_of[rank]),
        remainder_(problem.remainder),
        microbatches_(problem.shape().microbatches),
        room_(may_offload ? INFINITY : problem.room[rank]),
        room_for_held_(problem.room[rank]),
        one_microbatch_(problem.activations(rank)),
        head_(problem.distance[stages_.front()]),
        credit_(problem.credit[rank]),
        busy_(problem.work(rank) * microbatches_) {}

  double best() const {
    return std::max({head_ + warm_up_idle() + busy_ + credit_, through_last_forward(),
                     through_last_input(), from_lifetimes()});
  }

 private:
  /// Until its first gradient returns, the rank has only the forwards that have reached it and fit.
  double warm_up_idle() const {
    std::vector<Stock> forwards;
    double idle = 0;
    for (size_t chunk = 0; chunk < stages_.size(); ++chunk) {
      const int stage = stages_[chunk];
      const int next =
          chunk + 1 < stages_.size() ? stages_[chunk + 1] : problem_.backward_step(stage);
      forwards.push_back(
          {costs_[stage].time(Kind::Forward), costs_[stage].activations(), microbatches_});
      idle = std::max(idle, problem_.distance[next] - head_ - most_work(forwards, room_));
    }
    return idle;
  }

  /// After its last forward, the rank has only the gradients of what is in memory.
  double through_last_forward() const {
    std::vector<Stock> left;
    double certain = 0;
    for (const int stage : stages_) {
      const StageCosts& costs = costs_[stage];
      certain += costs.quickest_backward();
      left.push_back({costs.quickest_backward(), costs.activations(), microbatches_ - 1});
      left.push_back({costs.time(Kind::Weight), costs.held(), microbatches_ - 1});
    }
    const double after =
        std::min(certain * microbatches_, certain + most_work(left, room_ - one_microbatch_));
    const bool follows_warm_up = one_microbatch_ * microbatches_ > room_;
    const int last = stages_.back();
    return head_ + (follows_warm_up ? warm_up_idle() : 0) + busy_ - after -
           costs_[last].time(Kind::Forward) + remainder_[last];
  }

  /// After its last input gradient, it has only the weight gradients that fit.
  double through_last_input() const {
    std::vector<Stock> left;
    for (const int stage : stages_) {
      const StageCosts& costs = costs_[stage];
      const double spared = costs.quickest_backward() - costs.quickest_input();
      left.push_back({spared, costs.held(), microbatches_});
    }
    const int step = problem_.backward_step(stages_.front());
    return head_ + warm_up_idle() + busy_ - most_work(left, room_for_held_) +
           problem_.delay_after(step) +
           (step + 1 < problem_.steps() ? remainder_[step + 1] : credit_);
  }

  /// Each pass holds its memory for at least a round trip, and only so many fit at once.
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
      const double at_once = std::min(std::floor(room_ / costs.activations()), microbatches_);
      const double rounds = std::floor((microbatches_ - 1) / at_once);
      bound =
          std::max(bound, problem_.distance[stage] + rounds * life +
                              (microbatches_ - 1 - rounds * at_once) * costs.time(Kind::Forward) +
                              remainder_[stage]);
    }
    return area > 0 ? std::max(bound, head_ + area / room_ + credit_) : 0;
  }

  const Problem& problem_;
  const std::vector<StageCosts>& costs_;
  const std::vector<int>& stages_;
  const std::vector<double>& remainder_;
  const double microbatches_;
  const double room_;
  const double room_for_held_;  ///< What waits for a weight gradient is never offloaded.
  const double one_microbatch_;
  const double head_;
  const double credit_;
  const double busy_;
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
