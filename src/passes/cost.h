#pragma once

#include "ir/graph.h"

namespace tilewright::passes {

/// Roughly how many vector instructions one operation takes.
inline int cost_of(const ir::Node* node) {
  using ir::Op;
  if (node->op >= Op::Exp && node->op <= Op::Cos) return 16;
  if (node->op == Op::FloorDiv || node->op == Op::Mod || node->op == Op::Pow) return 32;
  if (node->op == Op::Div || node->op == Op::Sqrt) return 8;
  return is_elementwise(node->op) || node->op == Op::Load || node->op == Op::Read ? 1 : 0;
}

/// The cost of one point of a nest.
int cost_per_point(const ir::Node* nest);

}  // namespace tilewright::passes
