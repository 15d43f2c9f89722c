#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace tilewright::offload {

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/// The unused parts of a file or a slab.
class FreeList {
 public:
  explicit FreeList(int64_t size) : gaps_{{0, size}} {}

  /// Allocates `size` bytes at the lowest offset where they fit.
  std::optional<int64_t> take(int64_t size) {
    const auto fits = [&](const auto& gap) { return gap.second - gap.first >= size; };
    const auto gap = std::find_if(gaps_.begin(), gaps_.end(), fits);
    if (gap == gaps_.end()) return std::nullopt;
    const auto [start, end] = *gap;
    gaps_.erase(gap);
    if (start + size < end) gaps_[start + size] = end;
    return start;
  }

  void give_back(int64_t offset, int64_t size) {
    int64_t end = offset + size;
    if (const auto following = gaps_.extract(end)) end = following.mapped();
    const auto next = gaps_.lower_bound(offset);
    if (next != gaps_.begin() && std::prev(next)->second == offset) offset = std::prev(next)->first;
    gaps_[offset] = end;
  }

 private:
  std::map<int64_t, int64_t> gaps_;  ///< Each gap's start and end. No two gaps touch.
};

}  // namespace tilewright::offload
