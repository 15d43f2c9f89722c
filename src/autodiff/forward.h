#pragma once

// The kernel that is being differentiated, and what its backward needs to know about it.

#include <unordered_set>

#include "autodiff/reverse.h"
#include "passes/dependence.h"

namespace tilewright::autodiff {

/// Throws the KernelError for something that has no derivative.
[[noreturn]] void refuse(const ir::Node* node, const std::string& reason);

bool has_break(const ir::Node* loop);

class Forward {
 public:
  Forward(const ir::Graph& kernel, const passes::TileScales& scales, const Request& request);

  ir::Graph& graph() const { return *graph_; }
  const passes::Sites& sites() const { return *sites_; }

  /// Whether a value or some memory depends on a wanted input, and leads to a given gradient.
  bool is_active(ir::Node* node) const;

  /// Whether a Store adds to its elements, by its kind or as `total = total + term` does.
  bool adds(const ir::Node* store) const;

  /// Whether a Store may replace what was stored before, which then gets no gradient from it.
  bool overwrites(const ir::Node* store) const;

  /// Whether a Load has a gradient to pass on. The one in `total = total + term` has none.
  bool passes_gradient(ir::Node* load) const;

  // Where these take a statement, null stands for the whole kernel.

  /// The loads of `memory` in a statement that pass a gradient on.
  std::vector<passes::Site> active_loads(ir::Node* memory, const ir::Node* statement) const;

  /// Whether the reverse of a statement changes a gradient of `memory` that it also reads.
  bool updates_gradient(ir::Node* memory, const ir::Node* statement) const;

  /// Whether the reverse of a loop must take its iterations last first.
  bool is_recurrence(const ir::Node* loop) const;

  /// The tensors and buffers from outside a statement that it accesses.
  ir::Nodes outer_memory(const ir::Node* statement) const;

  bool stores_to(ir::Node* memory, const ir::Node* statement) const;

  /// Whether the backward may choose another size for the tiles of a parallel loop.
  bool has_free_size(const ir::Node* index) const { return free_sizes_.contains(index); }

 private:
  void refuse_unreversible() const;
  void find_free_sizes();
  void find_sums();
  void find_active(const Request& request);

  std::shared_ptr<ir::Graph> graph_;
  std::optional<passes::Sites> sites_;
  std::unordered_set<const ir::Node*> varied_;  ///< What depends on a wanted input.
  std::unordered_set<const ir::Node*> active_;
  std::unordered_set<const ir::Node*> sums_;  ///< The Load and the Store of each `total + term`.
  std::unordered_set<const ir::Node*> free_sizes_;
};

}  // namespace tilewright::autodiff
