#include "pipeline/partition/balance.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

/// The cost of giving a rank the layers from `start` up to `end`.
using RangeCost = std::function<double(int rank, int start, int end)>;

struct Boundaries {
  double cost;
  std::vector<int> starts;
};

/// The cut for which the stages' costs, folded by `combine`, are least.
Boundaries cheapest_boundaries(const Layers& layers, const RangeCost& cost, auto combine) {
  const int count = layers.count();
  std::vector<double> before(count + 1, INFINITY);
  before[0] = 0;
  std::vector<std::vector<int>> choices;
  for (int rank = 0; rank < layers.ranks; ++rank) {
    std::vector<double> best(count + 1, INFINITY);
    std::vector<int>& starts = choices.emplace_back(count + 1);
    const int later = layers.ranks - 1 - rank;
    for (int end = later > 0 ? rank + 1 : count; end <= count - later; ++end) {
      poll_interrupt();
      for (int start = rank; start < end; ++start) {
        if (before[start] >= best[end]) continue;
        const double total = combine(before[start], cost(rank, start, end));
        if (total >= best[end]) continue;
        best[end] = total;
        starts[end] = start;
      }
    }
    before = std::move(best);
  }
  std::vector<int> starts(layers.ranks + 1, count);
  for (int rank = layers.ranks; rank-- > 0;) starts[rank] = choices[rank][starts[rank + 1]];
  return {before[count], starts};
}

/// The cut whose costliest stage is cheapest.
Boundaries least_bottleneck(const Layers& layers, const RangeCost& cost) {
  return cheapest_boundaries(layers, cost, [](double a, double b) { return std::max(a, b); });
}

/// Remembers the results of a cost that depends on a rank only through its cap.
RangeCost memoised(const Layers& layers, RangeCost cost) {
  const size_t side = layers.count() + 1;
  std::vector<std::pair<double, double>> known(side * side, {NAN, 0});
  return [=, &layers](int rank, int start, int end) mutable {
    auto& [cap, value] = known[start * side + end];
    if (cap != layers.cap[rank]) {
      cap = layers.cap[rank];
      value = cost(rank, start, end);
    }
    return value;
  };
}

/// Judges a stage as if no other rank were ever busy, and transfers were free.
class StageTimes {
 public:
  explicit StageTimes(const Layers& layers) : layers_(layers) {
    for (int at = 0; at < layers.count(); ++at) {
      forwards_.push_back(forwards_.back() + layers.plain(at).forward);
      inputs_.push_back(inputs_.back() + layers.plain(at).quickest_input());
    }
  }

  /// Holds for every choice of layers to recompute, since it may recompute part of a layer.
  double bound(int rank, int start, int end) const {
    const LayerCosts& plain = layers_.stage(start, end);
    const double room = room_for(rank, plain);
    int count = in_flight(rank, plain);
    double best = makespan(plain, start, end, count, 0, 1);
    double activations = plain.activations;
    double extra = 0;
    if (count == layers_.microbatches || room < 0) return best;
    for (const int layer : layers_.recomputable(start, end)) {
      const double saving = layers_.saving(layer);
      const double forward = layers_.plain(layer).forward;
      while (count < layers_.microbatches && activations - saving <= room / (count + 1)) {
        const double share = (activations - room / ++count) / saving;
        best = std::min(best, makespan(plain, start, end, count, extra + share * forward, 1));
      }
      activations -= saving;
      extra += forward;
    }
    return best;
  }

  /// The least estimate, and the layers to recompute for it.
  std::pair<double, std::vector<int>> estimate(int rank, int start, int end,
                                               double congestion) const {
    LayerCosts stage = layers_.stage(start, end);
    const auto time = [&] {
      return makespan(stage, start, end, in_flight(rank, stage), 0, congestion);
    };
    double best = time();
    if (in_flight(rank, stage) == layers_.microbatches) return {best, {}};
    std::vector<int> order = layers_.recomputable(start, end);
    size_t chosen = 0;
    for (size_t at = 0; at < order.size(); ++at) {
      layers_.recompute(stage, start, order[at]);
      if (time() >= best) continue;
      best = time();
      chosen = at + 1;
    }
    order.resize(chosen);
    return {best, order};
  }

 private:
  double room_for(int rank, const LayerCosts& stage) const {
    return layers_.cap[rank] * (1 + 1e-12) - stage.fixed - stage.temporary;
  }

  /// How many microbatches' activations fit.
  int in_flight(int rank, const LayerCosts& stage) const {
    const double room = room_for(rank, stage);
    if (room < 0) return 0;
    const int most = layers_.microbatches;
    return room >= most * stage.activations ? most : static_cast<int>(room / stage.activations);
  }

  /// With room for `count` microbatches, and backwards that take `extra` longer.
  double makespan(const LayerCosts& stage, int start, int end, int count, double extra,
                  double congestion) const {
    if (count == 0) return INFINITY;
    const double microbatches = layers_.microbatches;
    const double round_trip =
        congestion * (forwards_.back() - forwards_[end] + inputs_.back() - inputs_[end]);
    const double idle = std::max(round_trip - (count - 1) * stage.forward, 0.0);
    const double own =
        stage.forward + extra + (start > 0 ? stage.quickest_input() : stage.backward);
    const double by_work = idle + microbatches * (stage.work() + extra);
    const double by_inputs = idle + microbatches * own + inputs_[start];
    const double by_memory = std::ceil(microbatches / count) * (own + round_trip) + inputs_[start];
    return forwards_[start] + std::max({by_work, by_inputs, by_memory});
  }

  const Layers& layers_;
  // Sums over the layers before each.
  std::vector<double> forwards_ = {0};
  std::vector<double> inputs_ = {0};
};

}  // namespace

double bound_on_all_cuts(const Layers& layers) {
  const auto bound = std::bind_front(&StageTimes::bound, StageTimes(layers));
  return least_bottleneck(layers, memoised(layers, bound)).cost;
}

std::optional<Cut> balanced_cut(const Layers& layers, double congestion) {
  const StageTimes times(layers);
  const RangeCost estimate = memoised(layers, [&](int rank, int start, int end) {
    return times.estimate(rank, start, end, congestion).first;
  });
  const double bottleneck = least_bottleneck(layers, estimate).cost;
  if (std::isinf(bottleneck)) return {};

  // Many cuts share a bottleneck. The most even of them leaves the most slack.
  const auto unevenness = [&](int rank, int start, int end) {
    const double work = layers.stage(start, end).work();
    return estimate(rank, start, end) <= bottleneck ? work * work : INFINITY;
  };
  Cut cut{cheapest_boundaries(layers, unevenness, std::plus()).starts,
          std::vector<bool>(layers.count())};
  for (int rank = 0; rank < layers.ranks; ++rank) {
    const auto chosen = times.estimate(rank, cut.starts[rank], cut.starts[rank + 1], congestion);
    for (const int layer : chosen.second) cut.recomputed[layer] = true;
  }
  return cut;
}

double least_cap(const Layers& layers) {
  const auto memory = [&](int, int start, int end) {
    LayerCosts stage = layers.stage(start, end);
    double least = stage.least_memory();
    for (const int layer : layers.recomputable(start, end)) {
      layers.recompute(stage, start, layer);
      least = std::min(least, stage.least_memory());
    }
    return least;
  };
  return least_bottleneck(layers, memoised(layers, memory)).cost;
}

}  // namespace tilewright::pipeline
