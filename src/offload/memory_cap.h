#pragma once

#include <chrono>
#include <vector>

#include "offload/gauge.h"
#include "offload/record.h"

namespace tilewright::offload {

/// A point in a step at which the offloader gets control.
struct Site {
  int module = 0;  ///< The caller's number for the part of the model.
  bool in_backward = false;
  int64_t bytes = 0;  ///< Of the tensor that is saved or loaded there.
};

/// What a step did to memory, from one site to the next. Sizes are in bytes.
struct MemorySample {
  Site site;
  Tick tick = 0;
  double seconds = 0;  ///< Since the step began.

  int64_t level = 0;   ///< All but the idle activations, above the usage that the step began with.
  int64_t growth = 0;  ///< The most that the usage has risen before the next site.
  bool is_exact = false;  ///< Whether it began without free memory that could hide some growth.

  int64_t peak = 0;
  int64_t idle = 0, in_use = 0, absent = 0;  ///< Saved activations.
};

/// Turns a cap on all memory into a budget for idle activations, which changes from site to site.
///
/// Nothing can be evicted between two sites, so each must leave headroom for the growth that
/// follows it. A profile of earlier steps says how much that is. A step with larger inputs than any
/// before is "cautious": it leaves most of the room unused, and measures a new profile.
class MemoryCap {
 public:
  /// The bytes of saved activations at one moment.
  struct Activations {
    int64_t idle, in_use, absent;
  };

  /// What a finished step asks of the cap, on top of the usage that it begins with.
  struct Demand {
    int64_t least = 0;                ///< If every idle activation leaves.
    int64_t most = 0;                 ///< If none does.
    std::vector<RoomAtTick> by_tick;  ///< All but the activations that the planner knows.
  };

  MemoryCap(int64_t bytes, std::shared_ptr<MemoryGauge> gauge)
      : bytes_(bytes), gauge_(std::move(gauge)) {}

  int64_t bytes() const { return bytes_; }
  int64_t base() const { return base_; }
  int64_t peak() const;
  MemoryGauge& gauge() const { return *gauge_; }
  bool is_cautious() const { return is_cautious_; }
  const std::vector<MemorySample>& samples() const { return samples_; }

  /// Ends a step, and makes it the profile unless that is of larger tensors.
  void end_step();

  /// `gradients` is the size of those that backward has yet to allocate.
  void begin_step(int64_t gradients, int64_t idle);

  /// Takes the extents of a forward pass's inputs.
  void note_inputs(const std::vector<int64_t>& extents);
  bool has_seen(const std::vector<int64_t>& extents) const;

  /// Takes the size of an operation's inputs and outputs. Returns whether the headroom has grown.
  bool note_operation(int64_t bytes);

  /// The offloader has control from `arrive` to `depart`, and gives it up for good with `pause`.
  void arrive(const Site& site);
  void depart(Tick tick, const Activations& activations, bool has_just_trimmed);
  void pause();

  /// How many bytes of idle activations may stay, if there are `idle` now. It can be negative.
  int64_t room(int64_t idle) const;

  /// What one recomputation may bring into memory, where there is no plan.
  int64_t longest_segment(int64_t idle) const;

  /// Trims free memory unless `bytes` and the headroom fit with it. Returns whether it did.
  bool trim_for(int64_t bytes);

  /// After a trim, what is measured overrules the profile.
  void correct_level(int64_t idle);

  /// Runs `evict` between two sites, so that what it frees does not hide the growth around it.
  void exclude_from_growth(const std::function<void()>& evict);

  /// Whether a cautious step keeps so little that unknown work can follow its forward pass.
  bool is_negligible(int64_t idle) const;

  /// Of the latest step, if it is repeated with `gradients` yet to be allocated.
  Demand demand(int64_t gradients) const;
  Demand demand() const { return demand(gradients_); }

  /// The planner's rooms for a step like that of `demand`, which begins with `base` in use.
  std::vector<RoomAtTick> rooms(const Demand& demand, int64_t base) const;

 private:
  const MemorySample* expected() const;
  int64_t expected_level(size_t index, int64_t gradients) const;
  int64_t headroom() const;
  int64_t headroom_after(const MemorySample& sample) const;
  int64_t unseen_growth() const;
  void close_sample();

  const int64_t bytes_;
  const std::shared_ptr<MemoryGauge> gauge_;

  std::vector<MemorySample> profile_;
  int64_t profile_gradients_ = 0;
  size_t profile_forward_ = 0;                ///< How many of its samples are of forward passes.
  std::vector<std::vector<int64_t>> inputs_;  ///< None is within another.
  int64_t largest_tensor_ = 0, largest_operation_ = 0, largest_growth_ = 0;

  std::vector<MemorySample> samples_;
  std::chrono::steady_clock::time_point began_;
  int64_t base_ = 0, gradients_ = 0;
  int64_t drift_ = 0;  ///< How far this step's levels are above the profile's.
  int64_t start_ = 0;  ///< The usage at the latest departure.
  bool is_open_ = false, is_cautious_ = true, has_trimmed_ = false;
  bool follows_profile_ = false, is_smaller_ = false;
};

}  // namespace tilewright::offload
