#pragma once

// A contribution to a gradient.

#include "ir/node.h"

namespace tilewright::autodiff {

/// A tile that counts only where `mask` holds. The mask is applied as late as possible, so that an
/// infinite slope on the side of a `where` that was not taken gives 0, and not NaN.
struct Term {
  ir::Node* value = nullptr;  ///< Null means zero.
  ir::Node* mask = nullptr;   ///< Null means everywhere.
  bool applied = false;       ///< Whether `value` is 0 outside the mask already.

  explicit operator bool() const { return value != nullptr; }

  /// The tile, with zeros outside the mask.
  ir::Node* tile() const;

  /// The same term, where `condition` holds too.
  Term only_where(ir::Node* condition) const;

  /// The gradient of an operand of this `shape`, which was broadcast: summed over the axes that it
  /// lacks, and stretched along the others.
  Term fitted_to(const ir::Nodes& shape) const;
};

Term operator+(const Term& a, const Term& b);

/// `x`, repeated along the axes where it has the extent 1 and `shape` does not.
ir::Node* stretched_to(ir::Node* x, const ir::Nodes& shape);

}  // namespace tilewright::autodiff
