#pragma once

// Which loads and stores may touch the same elements, and in what order. The answers assume a
// kernel without races, and without two names for a tensor that it writes.

#include <unordered_map>

#include "passes/bounds.h"

namespace tilewright::passes {

/// A loop or a branch, and which of its blocks.
struct Enclosure {
  ir::Node* owner;
  int side;

  bool operator==(const Enclosure&) const = default;
};

/// A Load or a Store, and where it stands.
struct Site {
  ir::Node* access;
  std::vector<Enclosure> path;  ///< Outermost first.
  int position;                 ///< In program order.
  ir::Nodes coordinates;        ///< As Ramps where they can be. A position in a list comes first.

  ir::Node* statement() const { return path.empty() ? access : path[0].owner; }
};

/// The same node for all the tensors of a list, and otherwise `memory` itself.
ir::Node* storage_of(ir::Node* memory);

/// A coordinate as a Ramp, if it is one that was reshaped or shifted. Otherwise itself.
ir::Node* as_ramp(ir::Node* coordinate);

/// The accesses of a kernel to its tensors and buffers.
class Sites {
 public:
  explicit Sites(const ir::Block& body);

  /// In program order. With a `statement`, only those that are it or inside it.
  std::span<const Site> of(ir::Node* memory, const ir::Node* statement = nullptr) const;

  const Site& at(const ir::Node* access) const;

  /// Whether `access` may touch an element that one of the `chosen` has touched before.
  bool may_come_after(const ir::Node* access,
                      const std::function<bool(const ir::Node*)>& chosen) const;

  /// Whether a store may later change what `load` has read.
  bool is_overwritten(const ir::Node* load) const;

 private:
  void collect(const ir::Block& block, std::vector<Enclosure>& path);

  std::unordered_map<const ir::Node*, std::vector<Site>> sites_;
  /// The positions of each statement, and of the last one inside it.
  std::unordered_map<const ir::Node*, std::pair<int, int>> spans_;
};

/// Whether `second` may, at some later time, touch an element that `first` has touched.
bool may_follow(const Site& first, const Site& second);

/// How many positions, along the best axis, the part that one iteration of `index` touches may
/// reach into the next one's. It is 0 if each has a part of its own, and null if the parts do not
/// move with the index. `loop` is around all the sites.
ir::Node* halo_of(std::span<const Site> sites, const ir::Node* loop, ir::Node* index);

}  // namespace tilewright::passes
