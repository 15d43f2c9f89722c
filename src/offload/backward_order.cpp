#include "offload/backward_order.h"

#include <algorithm>

namespace tilewright::offload {
namespace {

/// A forward that has waited through this many others will probably never have a backward.
constexpr size_t kMostOutstanding = 256;

bool is_outstanding(const std::weak_ptr<ForwardPass>& weak) {
  const std::shared_ptr<ForwardPass> forward = weak.lock();
  return forward && !forward->pending.empty() && !forward->last_loaded;
}

/// The use of `entry` that the backward of `forward` will reach first, if any.
const BackwardUse* first_pending_use(const StorageEntry& entry, const ForwardPass& forward) {
  if (forward.pending.empty()) return nullptr;
  auto above = entry.uses.upper_bound(forward.pending.rbegin()->first);
  while (above != entry.uses.begin() && (--above)->first >= forward.first_use) {
    if (forward.pending.contains(above->first)) return above->second;
  }
  return nullptr;
}

}  // namespace

void BackwardOrder::begin_forward(std::optional<ScheduledBackward> scheduled) {
  const int64_t order = scheduled ? scheduled->needed_at : --lowest_order_;
  current_ = std::make_shared<ForwardPass>(ForwardPass{order, scheduled, uses_ + 1});
  if (recent_.size() == kMostOutstanding) recent_.erase(recent_.begin());
  recent_.push_back(current_);
}

bool BackwardOrder::awaits_backward() const { return std::ranges::any_of(recent_, is_outstanding); }

std::unique_ptr<BackwardUse> BackwardOrder::add_use(StorageEntry& entry) {
  auto use = std::make_unique<BackwardUse>(BackwardUse{&entry, current_, ++uses_});
  current_->pending[use->number] = use.get();
  entry.uses[use->number] = use.get();
  return use;
}

void BackwardOrder::remove_use(BackwardUse& use) {
  use.forward->pending.erase(use.number);
  use.forward->passed.erase(use.number);
  use.entry->uses.erase(use.number);
}

std::vector<StorageEntry*> BackwardOrder::note_load(BackwardUse& use) {
  std::vector<StorageEntry*> changed;
  const auto move_uses = [&](auto& from, auto first, auto last, auto& to) {
    while (first != last) {
      changed.push_back(first->second->entry);
      to.insert(from.extract(first++));
    }
  };
  auto& [order, scheduled, first_use, pending, passed, last_loaded] = *use.forward;
  if (!scheduled && order != lowest_order_) {
    order = --lowest_order_;
    for (const auto& [number, other] : pending) changed.push_back(other->entry);
  }
  if (last_loaded && use.number < *last_loaded) {
    // Backward has skipped the pending uses after the previous load, so they are on a dead branch.
    move_uses(pending, pending.upper_bound(*last_loaded), pending.end(), passed);
  }
  if (passed.contains(use.number)) {
    // Backward is running again, over a graph that was retained.
    move_uses(passed, passed.begin(), passed.lower_bound(use.number), pending);
  }
  passed.insert(pending.extract(use.number));
  last_loaded = use.number;
  return changed;
}

ResidencyHint BackwardOrder::hint_for(const StorageEntry& entry) {
  ResidencyHint hint;
  // Iterates over forward passes, not uses: a recurrent model may save a storage very many times.
  for (auto later = entry.uses.end(); later != entry.uses.begin();) {
    const ForwardPass& forward = *std::prev(later)->second->forward;
    later = entry.uses.lower_bound(forward.first_use);
    const BackwardUse* const use = first_pending_use(entry, forward);
    if (!use) continue;
    const NextUse next_use = {forward.order, -use->number};
    if (next_use >= hint.next_use) continue;
    hint = {next_use};
    if (const auto& scheduled = forward.scheduled) {
      hint.evict = scheduled->reload_at.has_value();
      hint.from_schedule = true;
      hint.reload_at = scheduled->reload_at.value_or(scheduled->needed_at - 1);
    }
  }
  return hint;
}

}  // namespace tilewright::offload
