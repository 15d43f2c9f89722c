#pragma once

// What the statements of a lowered kernel do to memory.

#include <vector>

#include "ir/graph.h"

namespace tilewright::cuda {

struct Access {
  ir::Node* memory;
  bool writes;
  ir::Node* node = nullptr;  ///< The Read, Write, Fold or Matrix. A Print has none.
};

/// The accesses of one statement, without those of the statements inside a loop or a branch.
std::vector<Access> accesses_of(const ir::Node* statement);

/// The last axis of a nest, which must have one.
ir::Node* inner_axis(const ir::Node* nest);

inline unsigned all_axes(const ir::Node* nest) { return (1U << nest->rank()) - 1; }

/// Whether neighbours along a nest's last axis touch neighbouring elements, in a way that several
/// of them can share one access.
bool is_contiguous(const Access& access, const ir::Node* nest);

/// A fold of the nest, if it has one. All of them keep the same axes.
const ir::Node* any_fold(const ir::Node* nest);

}  // namespace tilewright::cuda
