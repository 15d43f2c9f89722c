#pragma once

#include <functional>
#include <set>

namespace tilewright::timeline {

/// Things in memory, in the order of their next use. By Belady's rule, the one to evict is the one
/// that is needed last. `Sooner` compares two items, and its answer must not change while they are
/// in the set.
template <class Item, class Sooner = std::less<Item>>
class EvictionOrder {
 public:
  bool empty() const { return items_.empty(); }
  void insert(const Item& item) { items_.insert(item); }
  void erase(Item item) { items_.erase(item); }

  /// The item to fetch first. The set must not be empty.
  const Item& needed_first() const { return *items_.begin(); }

  /// The item to evict first. The set must not be empty.
  const Item& victim() const { return *items_.rbegin(); }

  /// These run over all the items, from the victim.
  auto begin() const { return items_.rbegin(); }
  auto end() const { return items_.rend(); }

 private:
  std::set<Item, Sooner> items_;
};

}  // namespace tilewright::timeline
