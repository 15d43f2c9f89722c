#pragma once

// The tensors that a kernel makes and returns.

#include "ir/builder/builder.h"

namespace tilewright::ir {

/// Names an output that has no name, with a number if the name is taken. To `replace` its name, it
/// takes the new one from any other output.
void name_output(const Tensor& tensor, const std::string& name, bool replace);

void return_outputs(const std::vector<std::optional<Tensor>>& tensors, bool as_tuple);

/// Has the launch check that a tensor parameter has these extents.
void require_shape(Node* tensor, const Nodes& shape);

/// The same for a list, whose tensors must have the shapes of those in the list `like`.
void require_shapes(int list, int like);

}  // namespace tilewright::ir
