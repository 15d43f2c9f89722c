#pragma once

#include "ir/graph.h"

namespace tilewright::passes {

/// Roughly how many vector instructions one operation takes.
inline int cost_of(const ir::Node* node) { return info(node->op).cost; }

/// The cost of one point of a nest.
int cost_per_point(const ir::Node* nest);

}  // namespace tilewright::passes
