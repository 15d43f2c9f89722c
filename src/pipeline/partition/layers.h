#pragma once

#include <algorithm>
#include <vector>

#include "pipeline/plan.h"

namespace tilewright::pipeline {

/// What one microbatch costs in a layer, or in a run of layers.
struct LayerCosts {
  double forward = 0;
  double input = 0;
  double weight = 0;
  double backward = 0;
  double activations = 0;
  double held = 0;       ///< The memory that stays between the two gradients.
  double fixed = 0;      ///< The memory that is in use throughout the step.
  double temporary = 0;  ///< The most that a pass needs as it runs.

  void append(const LayerCosts& next);
  double quickest_input() const { return std::min(input, backward); }
  double work() const { return forward + std::min(input + weight, backward); }
  double least_memory() const { return fixed + temporary + activations; }
};

/// One way to make stages of the layers.
struct Cut {
  std::vector<int> starts;       ///< Each stage's first layer, and then the number of layers.
  std::vector<bool> recomputed;  ///< For each layer.

  bool operator<(const Cut& other) const {
    return starts != other.starts ? starts < other.starts : recomputed < other.recomputed;
  }
};

/// The model to be cut, and the pipeline to cut it for.
class Layers {
 public:
  Layers(int ranks, int microbatches, const Costs& costs, const PartitionOptions& options);

  int count() const { return static_cast<int>(plain_.size()); }
  const LayerCosts& plain(int layer) const { return plain_[layer]; }

  /// The memory that a microbatch saves if the layer is recomputed.
  double saving(int layer) const { return plain_[layer].activations - checkpoint_[layer]; }

  /// The layers of a range whose recomputation saves memory, those that save most for their time
  /// first.
  std::vector<int> recomputable(int start, int end) const;

  /// The stage of a range of layers, of which none is recomputed.
  const LayerCosts& stage(int start, int end) const { return stages_[start][end - start - 1]; }
  LayerCosts stage(const Cut& cut, int rank) const;

  /// Changes the costs of the stage that begins at `start`, for recomputing one more layer.
  void recompute(LayerCosts& stage, int start, int layer) const;

  Costs costs(const Cut& cut) const;

  const int ranks;
  const int microbatches;
  std::vector<double> cap;  ///< For each rank.

 private:
  std::vector<LayerCosts> plain_;
  std::vector<std::vector<LayerCosts>> stages_;
  std::vector<double> transfer_;
  std::vector<double> checkpoint_;
  std::vector<int> by_saving_;
};

}  // namespace tilewright::pipeline
