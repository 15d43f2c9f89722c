#pragma once

// Checks what a caller asks of a kernel's backward. Each check throws an ArgumentError.

#include "runtime/arguments.h"

namespace tilewright::runtime {

/// The positions of the inputs with these names, or without any of all that are tensors of floats.
std::vector<int> positions_of(const ir::Graph& kernel, const std::vector<std::string>& names);

/// Checks that the inputs at these positions can have gradients.
const std::vector<int>& checked_wanted(const ir::Graph& kernel, const std::vector<int>& wanted);

/// The parameters that take `gradients`, which are those of the kernel's results.
std::vector<ir::Parameter> gradient_types(const ir::Graph& kernel, Arguments gradients);

/// The same if each result that is a float gets a gradient of its own type.
std::vector<ir::Parameter> gradient_types(const ir::Graph& kernel);

}  // namespace tilewright::runtime
