#pragma once

// What is left to do once every statement has been reversed.

#include "ir/graph.h"

namespace tilewright::autodiff {

/// Keeps only the statements that the results need, and the checks beside them. Unlike
/// `remove_dead_code`, it drops whole loops, temporary tensors, and stores that no load follows.
void keep_what_is_needed(ir::Graph& graph);

/// Turns the additions to an output that find only zeros into plain stores, and spells out those
/// whose lanes are distinct, which would otherwise get private sums.
void simplify_additions(ir::Graph& graph);

/// Makes the stores to the float32 output `wide` go to the output `narrow`, if that rounds each
/// element once. Otherwise a last loop converts it.
void narrow_output(ir::Graph& graph, int wide, int narrow);

}  // namespace tilewright::autodiff
