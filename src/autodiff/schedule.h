#pragma once

// How the reverse of a parallel loop adds to the gradients of tensors without races.

#include "autodiff/forward.h"

namespace tilewright::autodiff {

/// One loop nest of the backward. It computes the gradients of some of the tensors.
struct Schedule {
  /// How it adds to each of those. Update::Add means that each iteration owns its elements.
  std::unordered_map<const ir::Node*, ir::Update> updates = {};
  ir::Nodes parallel = {};  ///< The indices that stay parallel.
  ir::Nodes serial = {};    ///< The others become sequential loops inside those.

  /// An index whose neighbouring tiles overlap by `halo`. Its range is cut into chunks, and the
  /// nest runs twice: for the even chunks, and then for the odd ones.
  ir::Node* coloured = nullptr;
  ir::Node* halo = nullptr;

  /// A sequential loop of the body that only sums, and that becomes a parallel one.
  ir::Node* hoisted = nullptr;
};

/// The first nest also computes the gradients of the values from outside the loop.
std::vector<Schedule> schedule_reverse(const Forward& forward, ir::Node* loop, bool repeatable);

}  // namespace tilewright::autodiff
