// V-Min and V-Half (Qi et al., arXiv 2405.15362). Time is divided into equal slots. Every
// microbatch follows the same pattern, or *block*, six slots after the microbatch before it.
// Repeating the block fixes an order and a memory peak. Each action then moves to the earliest slot
// that keeps that peak.

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "pipeline/named.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr int kPeriod = 6;

/// The slots of microbatch 0's two forwards and two input gradients on a rank, in that order.
using Offsets = std::array<int, 4>;

struct BlockEntry {
  int stage = -1;
  Kind kind = Kind::Forward;
  int offset = 0;
};

/// A rank's actions for one microbatch, indexed by their slot modulo the period.
using Block = std::array<BlockEntry, kPeriod>;

Block make_block(int down, int up, const Offsets& offsets) {
  Block block;
  const auto put = [&](int stage, Kind kind, int offset) {
    while (block[offset % kPeriod].stage >= 0) ++offset;
    block[offset % kPeriod] = {stage, kind, offset};
  };
  put(down, Kind::Forward, offsets[0]);
  put(up, Kind::Forward, offsets[1]);
  put(up, Kind::Input, offsets[2]);
  put(down, Kind::Input, offsets[3]);
  put(up, Kind::Weight, offsets[2]);
  put(down, Kind::Weight, offsets[3]);
  return block;
}

/// The most forwards whose activations the repeated block keeps in memory at once.
int peak_of(const Block& block) {
  const int settled = std::ranges::max(block, {}, &BlockEntry::offset).offset;
  int peak = 0;
  for (int slot = settled; slot < settled + kPeriod; ++slot) {
    int level = 0;
    for (const auto& [stage, kind, offset] : block) {
      if (kind == Kind::Input) continue;
      level += ((slot - offset) / kPeriod + 1) * (kind == Kind::Forward ? 1 : -1);
    }
    peak = std::max(peak, level);
  }
  return peak;
}

/// One rank's time slots, and its `peak` buffers, each of which holds one forward's activations.
class RankSlots {
 public:
  RankSlots(int slots, int peak) : actions_(slots), next_free_(slots + 1), free_since_(peak, 0) {
    std::iota(next_free_.begin(), next_free_.end(), 0);
  }

  /// Puts `action` in the first available slot from `slot` on, and returns the slot after that.
  int place(Action action, int slot) {
    if (action.kind == Kind::Forward) slot = take_buffer(slot);
    while (next_free_[slot] != slot) slot = next_free_[slot] = next_free_[next_free_[slot]];
    actions_[slot] = action;
    next_free_[slot] = slot + 1;
    if (action.kind == Kind::Weight) {
      free_since_.insert(std::ranges::upper_bound(free_since_, slot + 1), slot + 1);
    }
    return slot + 1;
  }

  Row finish() {
    size_t kept = 0;
    for (int slot = 0; slot < std::ssize(actions_); ++slot) {
      if (next_free_[slot] != slot) actions_[kept++] = actions_[slot];
    }
    Row row(actions_.begin(), actions_.begin() + static_cast<ptrdiff_t>(kept));
    *this = RankSlots(0, 0);
    return row;
  }

 private:
  /// Takes the buffer that was freed last before `slot`, or else the first that is freed later.
  /// Returns the first slot from `slot` on in which that buffer is free.
  int take_buffer(int slot) {
    auto buffer = std::ranges::upper_bound(free_since_, slot);
    if (buffer != free_since_.begin()) --buffer;
    slot = std::max(slot, *buffer);
    free_since_.erase(buffer);
    return slot;
  }

  Row actions_;
  std::vector<int> next_free_;  ///< A slot's own number if it is free, or else that of a later one.
  std::vector<int> free_since_;  ///< The slot in which each free buffer was freed; ascending.
};

Rows repeat_and_compact(int ranks, int microbatches, auto offsets_of) {
  std::vector<Block> blocks;
  int peak = 0;
  int slots = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    blocks.push_back(make_block(rank, 2 * ranks - 1 - rank, offsets_of(rank)));
    peak = std::max(peak, peak_of(blocks.back()));
    slots = std::max(slots, std::ranges::max(blocks.back(), {}, &BlockEntry::offset).offset);
  }
  slots += kPeriod * microbatches;

  std::vector<RankSlots> rank_slots;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    rank_slots.emplace_back(slots + peak, peak);
  }
  std::vector<int> ready(microbatches);  // the slot after the microbatch's latest F or I
  std::vector<int> forwards_left(ranks, 2 * microbatches);
  // After a rank's last forward, its weight gradients are placed last, since no buffer is needed.
  std::vector<std::vector<std::pair<Action, int>>> waiting(ranks);
  for (int slot = 0; slot < slots; ++slot) {
    for (int rank = 0; rank < ranks; ++rank) {
      poll_interrupt(slot + rank);
      const auto [stage, kind, offset] = blocks[rank][slot % kPeriod];
      const int microbatch = (slot - offset) / kPeriod;
      if (microbatch < 0 || microbatch >= microbatches) continue;
      const Action action = act(stage, kind, microbatch);
      auto& weights = waiting[rank];
      if (kind != Kind::Weight)
        ready[microbatch] = rank_slots[rank].place(action, ready[microbatch]);
      if (kind == Kind::Forward) --forwards_left[rank];
      if (kind == Kind::Input)
        weights.emplace_back(with_kind(action, Kind::Weight), ready[microbatch]);
      if (kind == Kind::Weight && forwards_left[rank] > 0) {
        const auto found = std::ranges::find(weights, action, &std::pair<Action, int>::first);
        rank_slots[rank].place(action, found->second);
        weights.erase(found);
      }
    }
  }

  Rows rows;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    for (const auto& [action, slot] : waiting[rank]) rank_slots[rank].place(action, slot);
    rows.push_back(rank_slots[rank].finish());
  }
  return rows;
}

}  // namespace

Rows v_min(int p, int microbatches) {
  const int d = p % 3 == 0 ? 2 : 0;
  return repeat_and_compact(p, microbatches, [&](int r) {
    return Offsets{r, 2 * p - 1 - r, 2 * p + d + r, 4 * p + d - 1 - r};
  });
}

Rows v_half(int p, int microbatches) {
  const int d = p % 2 == 0 ? 3 : 0;
  return repeat_and_compact(p, microbatches, [&](int r) {
    return Offsets{2 * r, 3 * p - 2 - r, 3 * p + d + 2 * r - 1, 6 * p + d - 2 - r};
  });
}

}  // namespace tilewright::pipeline
