// V-Min and V-Half (Qi et al., arXiv 2405.15362). In slots of equal length, every microbatch
// follows the same block, six slots after the one before. The repeated block fixes an order and a
// peak; each action then moves to the earliest slot that keeps the peak.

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

struct Step {
  int stage = -1;
  Kind kind = Kind::Forward;
  int offset = 0;
};

/// A rank's steps by their slot modulo the period.
using Block = std::array<Step, kPeriod>;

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

/// The most passes that the repeated block keeps in memory.
int peak_of(const Block& block) {
  const int settled = std::ranges::max(block, {}, &Step::offset).offset;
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

/// One rank's slots, and its room for passes.
class Lane {
 public:
  Lane(int slots, int peak) : actions_(slots), next_free_(slots + 1), room_since_(peak, 0) {
    std::iota(next_free_.begin(), next_free_.end(), 0);
  }

  /// Puts `action` in the first slot from `slot` on that it can have, and returns the one after.
  int place(Action action, int slot) {
    if (action.kind == Kind::Forward) slot = take_room(slot);
    while (next_free_[slot] != slot) slot = next_free_[slot] = next_free_[next_free_[slot]];
    actions_[slot] = action;
    next_free_[slot] = slot + 1;
    if (action.kind == Kind::Weight) {
      room_since_.insert(std::ranges::upper_bound(room_since_, slot + 1), slot + 1);
    }
    return slot + 1;
  }

  Row finish() {
    size_t kept = 0;
    for (int slot = 0; slot < std::ssize(actions_); ++slot) {
      if (next_free_[slot] != slot) actions_[kept++] = actions_[slot];
    }
    Row row(actions_.begin(), actions_.begin() + static_cast<ptrdiff_t>(kept));
    *this = Lane(0, 0);
    return row;
  }

 private:
  /// Takes the room that fell free last by `slot`, or else the first to do so afterwards.
  int take_room(int slot) {
    auto room = std::ranges::upper_bound(room_since_, slot);
    if (room != room_since_.begin()) --room;
    slot = std::max(slot, *room);
    room_since_.erase(room);
    return slot;
  }

  Row actions_;
  std::vector<int> next_free_;  ///< A slot's own number if it is free, or else that of a later one.
  std::vector<int> room_since_;  ///< For each pass that there is room for, since when; ascending.
};

Rows repeat_and_squeeze(int ranks, int microbatches, auto offsets_of) {
  std::vector<Block> blocks;
  int peak = 0;
  int slots = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    blocks.push_back(make_block(rank, 2 * ranks - 1 - rank, offsets_of(rank)));
    peak = std::max(peak, peak_of(blocks.back()));
    slots = std::max(slots, std::ranges::max(blocks.back(), {}, &Step::offset).offset);
  }
  slots += kPeriod * microbatches;

  std::vector<Lane> lanes;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    lanes.emplace_back(slots + peak, peak);
  }
  std::vector<int> ready(microbatches);  // the slot after the microbatch's latest F or I
  std::vector<int> forwards_left(ranks, 2 * microbatches);
  // Once no forward needs their room, weight gradients give way to all else.
  std::vector<std::vector<std::pair<Action, int>>> waiting(ranks);
  for (int slot = 0; slot < slots; ++slot) {
    for (int rank = 0; rank < ranks; ++rank) {
      poll_interrupt(slot + rank);
      const auto [stage, kind, offset] = blocks[rank][slot % kPeriod];
      const int microbatch = (slot - offset) / kPeriod;
      if (microbatch < 0 || microbatch >= microbatches) continue;
      const Action action = act(stage, kind, microbatch);
      auto& weights = waiting[rank];
      if (kind != Kind::Weight) ready[microbatch] = lanes[rank].place(action, ready[microbatch]);
      if (kind == Kind::Forward) --forwards_left[rank];
      if (kind == Kind::Input)
        weights.emplace_back(with_kind(action, Kind::Weight), ready[microbatch]);
      if (kind == Kind::Weight && forwards_left[rank] > 0) {
        const auto found = std::ranges::find(weights, action, &std::pair<Action, int>::first);
        lanes[rank].place(action, found->second);
        weights.erase(found);
      }
    }
  }

  Rows rows;
  for (int rank = 0; rank < ranks; ++rank) {
    poll_interrupt();
    for (const auto& [action, slot] : waiting[rank]) lanes[rank].place(action, slot);
    rows.push_back(lanes[rank].finish());
  }
  return rows;
}

}  // namespace

Rows v_min(int p, int microbatches) {
  const int d = p % 3 == 0 ? 2 : 0;
  return repeat_and_squeeze(p, microbatches, [&](int r) {
    return Offsets{r, 2 * p - 1 - r, 2 * p + d + r, 4 * p + d - 1 - r};
  });
}

Rows v_half(int p, int microbatches) {
  const int d = p % 2 == 0 ? 3 : 0;
  return repeat_and_squeeze(p, microbatches, [&](int r) {
    return Offsets{2 * r, 3 * p - 2 - r, 3 * p + d + 2 * r - 1, 6 * p + d - 2 - r};
  });
}

}  // namespace tilewright::pipeline
