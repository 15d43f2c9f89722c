#pragma once

// Loops over whole tensors, and the zeros that a kernel's outputs start as.

#include "ir/graph.h"
#include "tilewright/memory.h"

namespace tilewright::passes {

/// Builds a parallel loop over all of a tensor, in parts of about `elements`.
void for_each_part(const Tensor& tensor, int64_t elements,
                   const std::function<void(Indices)>& body);

/// The same for a parameter. `body` also gets the position in it if it is a list, or else null.
void for_each_part(int parameter, const std::function<void(ir::Node*, const Indices&)>& body);

/// Has a kernel check the shapes of its outputs, and fill those with zeros that it may not store in
/// full. It then runs like a kernel that is given outputs which hold anything.
void initialise_outputs(ir::Graph& graph);

}  // namespace tilewright::passes
