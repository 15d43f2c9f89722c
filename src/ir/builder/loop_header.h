#pragma once

// The *header* of a nested parallel loop is the statements between it and the outer one. Each inner
// iteration runs them again, and these two rules keep that from showing.

#include "ir/graph.h"

namespace tilewright::ir {

/// Refuses a header that has a side effect.
void require_repeatable(const Block& header);

/// Refuses a body that changes what the header has read or made.
void require_independent(const Block& header, const Block& body);

}  // namespace tilewright::ir
