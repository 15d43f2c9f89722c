#include "offload/memory_cap.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace tilewright::offload {
namespace {

/// Growth that has not been measured is taken to be this many times the largest operation's inputs
/// and outputs. A loss on logits takes four tensors of their size.
constexpr int64_t kUnseenGrowth = 4;

/// A cautious step keeps activations in at most this share of the room.
constexpr double kCautiousShare = 0.5, kNegligibleShare = 0.125;

/// The share of the room that a plan leaves for free blocks, so that trimming them is rare.
constexpr double kSlackShare = 0.15;

constexpr size_t kMostInputs = 32;

/// Sampling misses a little, and growth varies with where the allocator puts its blocks: by a third
/// from step to step, where tensors are only a few huge pages each.
int64_t with_margin(int64_t growth) {
  constexpr int64_t kFixed = int64_t{8} << 20;
  return growth + growth / 8 + std::min(growth / 2, 2 * kFixed) + kFixed;
}

bool is_within(const std::vector<int64_t>& inner, const std::vector<int64_t>& outer) {
  return std::ranges::equal(inner, outer, std::less_equal());
}

}  // namespace

void MemoryCap::end_step() {
  pause();
  const auto is_backward = [](const MemorySample& sample) { return sample.site.in_backward; };
  const auto backward = std::ranges::count_if(samples_, is_backward);
  if (backward == 0) return;
  largest_growth_ =
      std::max(largest_growth_, std::ranges::max(samples_, {}, &MemorySample::growth).growth);
  is_cautious_ = false;
  if (follows_profile_ && is_smaller_) return;
  profile_ = samples_;
  profile_gradients_ = gradients_;
  profile_forward_ = samples_.size() - backward;
}

void MemoryCap::begin_step(int64_t gradients, int64_t idle) {
  if (std::exchange(has_trimmed_, false) || is_cautious_) gauge_->trim();
  samples_.clear();
  began_ = std::chrono::steady_clock::now();
  base_ = gauge_->usage() - idle;
  gradients_ = gradients;
  drift_ = 0;
  follows_profile_ = !is_cautious_;
  is_smaller_ = false;
}

int64_t MemoryCap::peak() const {
  return samples_.empty() ? 0 : std::ranges::max(samples_, {}, &MemorySample::peak).peak;
}

bool MemoryCap::has_seen(const std::vector<int64_t>& extents) const {
  return std::ranges::any_of(inputs_, [&](const auto& seen) { return is_within(extents, seen); });
}

void MemoryCap::note_inputs(const std::vector<int64_t>& extents) {
  if (has_seen(extents)) return;
  std::erase_if(inputs_,
                [&](const std::vector<int64_t>& seen) { return is_within(seen, extents); });
  if (inputs_.size() == kMostInputs) inputs_.erase(inputs_.begin());
  inputs_.push_back(extents);
  is_cautious_ = true;
  follows_profile_ = false;
}

bool MemoryCap::note_operation(int64_t bytes) {
  return bytes > std::exchange(largest_operation_, std::max(largest_operation_, bytes));
}

void MemoryCap::close_sample() {
  const int64_t peak = gauge_->take_peak();
  if (!std::exchange(is_open_, false)) return;
  MemorySample& sample = samples_.back();
  sample.peak = std::max(sample.peak, peak);
  sample.growth = std::max(sample.growth, peak - start_);
}

void MemoryCap::arrive(const Site& site) {
  close_sample();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began_;
  const Tick tick = samples_.empty() ? 0 : samples_.back().tick;
  samples_.push_back({.site = site, .tick = tick, .seconds = elapsed.count()});
  // A size that depends on data varies a little, and the headroom without a profile allows for it.
  if (site.bytes > largest_tensor_ + largest_tensor_ / 4) is_cautious_ = true;
  if (is_cautious_) {
    largest_tensor_ = std::max(largest_tensor_, site.bytes);
    note_operation(site.bytes);
  }
  if (is_cautious_ || samples_.size() > profile_.size()) follows_profile_ = false;
  if (const MemorySample* const known = expected()) {
    follows_profile_ = known->site.module == site.module && known->site.bytes >= site.bytes &&
                       known->site.in_backward == site.in_backward;
    is_smaller_ |= site.bytes < known->site.bytes;
  }
}

void MemoryCap::depart(Tick tick, const Activations& activations, bool has_just_trimmed) {
  MemorySample& sample = samples_.back();
  sample.peak = gauge_->take_peak();
  start_ = gauge_->usage();
  sample.tick = std::max<Tick>(tick, 0);
  sample.idle = activations.idle;
  sample.in_use = activations.in_use;
  sample.absent = activations.absent;
  sample.is_exact = has_just_trimmed || !gauge_->keeps_free_memory();
  sample.level = start_ - activations.idle - base_;
  if (const MemorySample* const known = expected()) {
    const int64_t level = expected_level(samples_.size() - 1, gradients_);
    if (sample.is_exact || sample.level < level + drift_) drift_ = sample.level - level;
    sample.level = level + drift_;
    sample.growth = known->growth;
    sample.is_exact |= known->is_exact;
  }
  is_open_ = true;
}

void MemoryCap::pause() {
  if (is_open_) close_sample();
  gauge_->pause();
}

const MemorySample* MemoryCap::expected() const {
  return follows_profile_ && !samples_.empty() ? &profile_[samples_.size() - 1] : nullptr;
}

/// With accumulation only some steps allocate gradients. They are taken to do so evenly.
int64_t MemoryCap::expected_level(size_t index, int64_t gradients) const {
  const double done = index < profile_forward_ ? 0 : index - profile_forward_;
  const double share = done / (profile_.size() - profile_forward_);
  return profile_[index].level + static_cast<int64_t>(share * (gradients - profile_gradients_));
}

int64_t MemoryCap::unseen_growth() const { return with_margin(kUnseenGrowth * largest_operation_); }

/// Free blocks that a step reuses hide up to an operation's worth of its growth.
int64_t MemoryCap::headroom_after(const MemorySample& sample) const {
  return with_margin(sample.is_exact ? sample.growth : sample.growth + largest_operation_);
}

int64_t MemoryCap::headroom() const {
  if (const MemorySample* const known = expected()) return headroom_after(*known);
  if (is_cautious_) return unseen_growth();
  return with_margin(std::max(largest_growth_, largest_operation_) * 3 / 2);
}

int64_t MemoryCap::room(int64_t idle) const {
  int64_t others = gauge_->usage() - idle;
  if (expected()) {
    others = std::min(others, base_ + expected_level(samples_.size() - 1, gradients_) + drift_);
  }
  const int64_t room = bytes_ - others - headroom();
  if (!is_cautious_) return room;
  return std::min(room, static_cast<int64_t>(kCautiousShare * (bytes_ - base_ - gradients_)));
}

int64_t MemoryCap::longest_segment(int64_t idle) const {
  return (bytes_ - std::max(gauge_->usage() - idle, base_ + gradients_)) / 3;
}

bool MemoryCap::is_negligible(int64_t idle) const {
  return idle <= kNegligibleShare * (bytes_ - base_ - gradients_);
}

bool MemoryCap::trim_for(int64_t bytes) {
  // A cautious step trims at every site once memory is scarce, so that its profile is exact.
  const int64_t limit = is_cautious_ ? bytes_ - (bytes_ - base_) / 2 : bytes_;
  if (gauge_->usage() + bytes + headroom() <= limit && !(is_cautious_ && has_trimmed_))
    return false;
  gauge_->trim();

  has_trimmed_ = true;
  return true;
}

void MemoryCap::correct_level(int64_t idle) {
  if (!expected()) return;
  drift_ = gauge_->usage() - idle - base_ - expected_level(samples_.size() - 1, gradients_);
}

void MemoryCap::exclude_from_growth(const std::function<void()>& evict) {
  if (!is_open_) return evict();
  close_sample();
  const int64_t before = gauge_->usage();
  evict();
  gauge_->take_peak();
  start_ -= before - gauge_->usage();
  is_open_ = true;
}

MemoryCap::Demand MemoryCap::demand(int64_t gradients) const {
  Demand demand;
  const auto is_backward = [](const MemorySample& sample) { return sample.site.in_backward; };
  const double backward = std::max<double>(std::ranges::count_if(samples_, is_backward), 1);
  int64_t passed = 0;
  for (const MemorySample& sample : samples_) {
    const auto allocated = static_cast<int64_t>(passed / backward * (gradients - gradients_));
    passed += sample.site.in_backward;
    const int64_t needed = sample.level + allocated + headroom_after(sample);
    demand.least = std::max(demand.least, needed);
    demand.most = std::max(demand.most, needed + sample.idle + sample.absent);
    if (demand.by_tick.empty() || demand.by_tick.back().first != sample.tick) {
      demand.by_tick.emplace_back(sample.tick, INT64_MIN);
    }
    int64_t& at_tick = demand.by_tick.back().second;
    at_tick = std::max(at_tick, needed - sample.in_use);
  }
  // A batch as large as the profile's may come next.
  for (size_t index = 0; follows_profile_ && is_smaller_ && index < profile_.size(); ++index) {
    const int64_t needed = expected_level(index, gradients) + headroom_after(profile_[index]);
    demand.least = std::max(demand.least, needed);
    demand.most = std::max(demand.most, needed);
  }
  return demand;
}

std::vector<RoomAtTick> MemoryCap::rooms(const Demand& demand, int64_t base) const {
  std::vector<RoomAtTick> rooms;
  const int64_t spare = bytes_ - base - demand.least;
  const bool has_slack = gauge_->keeps_free_memory() && base + demand.most > bytes_;
  const auto slack =
      static_cast<int64_t>(has_slack ? kSlackShare * std::max<int64_t>(spare, 0) : 0);
  for (const auto& [tick, needed] : demand.by_tick) {
    rooms.emplace_back(tick, std::max<int64_t>(bytes_ - base - needed - slack, 0));
  }
  return rooms;
}

}  // namespace tilewright::offload
