#include "pipeline/partition/layers.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "pipeline/cost_model.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

constexpr int kMaxLayers = 512;

int count_layers(const Costs& costs, int ranks) {
  int64_t count = 0;
  for (const Figure& figure :
       {costs.forward, costs.backward_input, costs.backward_weight, costs.backward.value_or(0.0),
        costs.transfer, costs.held, costs.activations, costs.resident, costs.buffers}) {
    if (figure.index() == 1) count = std::max(count, std::ssize(numbers(figure)));
  }
  if (count == 0) throw ScheduleError("one of the costs must list a number for each layer");
  if (count > kMaxLayers) {
    throw ScheduleError(cat("there are ", count, " layers; the limit is ", kMaxLayers));
  }
  if (count < ranks) throw ScheduleError(cat(count, " layers are too few for ", ranks, " ranks"));
  return static_cast<int>(count);
}

/// The first stage has no gradient to send, so its whole backward can wait.
LayerCosts as_first_stage(LayerCosts stage) {
  stage.input = 0;
  stage.weight = stage.backward;
  stage.held = stage.activations;
  return stage;
}

}  // namespace

void LayerCosts::append(const LayerCosts& next) {
  forward += next.forward;
  input += next.input;
  weight += next.weight;
  backward += next.backward;
  activations += next.activations;
  held += next.held;
  fixed += next.fixed;
  temporary = std::max(temporary, next.temporary);
}

Layers::Layers(int rank_count, int microbatch_count, const Costs& costs,
               const PartitionOptions& options)
    : ranks(rank_count), microbatches(microbatch_count), cap(caps(options.memory, ranks)) {
  costs.validate();
  if (costs.offload_bandwidth) {
    throw ScheduleError("a partition plans no offloads; give offload_bandwidth to a search");
  }
  const int count = count_layers(costs, ranks);
  const auto by_layer = [&](std::string_view name, const Figure& figure) {
    require_quantities(name, figure);
    return expand(name, figure, count, "layer");
  };
  const auto forward = by_layer("forward", costs.forward);
  const auto input = by_layer("backward_input", costs.backward_input);
  const auto weight = by_layer("backward_weight", costs.backward_weight);
  const auto backward = by_layer("backward", costs.backward.value_or(0.0));
  const auto held = by_layer("held", costs.held);
  const auto activations = by_layer("activations", costs.activations);
  const auto resident = by_layer("resident", costs.resident);
  const auto buffers = by_layer("buffers", costs.buffers);
  const auto temporary = by_layer("temporary", options.temporary);
  transfer_ = by_layer("transfer", costs.transfer);
  checkpoint_ = by_layer("checkpoint", options.checkpoint.value_or(costs.activations));

  for (int at = 0; at < count; ++at) {
    plain_.push_back({.forward = forward[at],
                      .input = input[at],
                      .weight = weight[at],
                      .backward = costs.backward ? backward[at] : input[at] + weight[at],
                      .activations = activations[at],
                      .held = held[at] * activations[at],
                      .fixed = resident[at] + buffers[at] * microbatches,
                      .temporary = temporary[at]});
    if (options.memory && saving(at) > 0) by_saving_.push_back(at);
  }
  std::ranges::stable_sort(by_saving_, {}, [&](int at) { return forward[at] / saving(at); });

  stages_.resize(count);
  for (int start = 0; start < count; ++start) {
    LayerCosts sum;
    for (int at = start; at < count; ++at) {
      sum.append(plain_[at]);
      stages_[start].push_back(start == 0 ? as_first_stage(sum) : sum);
    }
  }
}

std::vector<int> Layers::recomputable(int start, int end) const {
  std::vector<int> found;
  std::ranges::copy_if(by_saving_, std::back_inserter(found),
                       [&](int layer) { return layer >= start && layer < end; });
  return found;
}

void Layers::recompute(LayerCosts& stage, int start, int layer) const {
  const LayerCosts& own = plain_[layer];
  // Each half of a split backward runs the forward again. The gradients between them still wait.
  stage.input += own.forward;
  stage.weight += own.weight > 0 ? own.forward : 0;
  stage.backward += own.forward;
  stage.activations = std::max(stage.activations - saving(layer), 0.0);
  stage.held = std::max(stage.held - std::min(own.held, own.activations), 0.0) + checkpoint_[layer];
  stage.temporary = std::max(stage.temporary, own.temporary + saving(layer));
  if (start == 0) stage = as_first_stage(stage);
}

LayerCosts Layers::stage(const Cut& cut, int rank) const {
  const int start = cut.starts[rank];
  LayerCosts sum = stage(start, cut.starts[rank + 1]);
  for (const int layer : recomputable(start, cut.starts[rank + 1])) {
    if (cut.recomputed[layer]) recompute(sum, start, layer);
  }
  return sum;
}

Costs Layers::costs(const Cut& cut) const {
  std::vector<double> forward, input, weight, transfer, held, backward, activations, resident;
  for (int rank = 0; rank < ranks; ++rank) {
    const LayerCosts own = stage(cut, rank);
    forward.push_back(own.forward);
    input.push_back(own.input);
    weight.push_back(own.weight);
    backward.push_back(own.backward);
    activations.push_back(own.activations);
    held.push_back(own.activations > 0 ? own.held / own.activations : 1);
    resident.push_back(own.fixed + own.temporary);
    // The last stage sends only the gradient of its input.
    const int sent = cut.starts[std::min(rank + 1, ranks - 1)] - 1;
    transfer.push_back(sent < 0 ? 0 : transfer_[sent]);
  }
  return {forward, input, weight, transfer, held, backward, activations, resident};
}

}  // namespace tilewright::pipeline
