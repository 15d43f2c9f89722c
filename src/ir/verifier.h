#pragma once

#include <string_view>

#include "ir/graph.h"

namespace tilewright::ir {

/// Throws an InternalError that blames `stage` if a value is used outside its scope, or an
/// operation has operands of the wrong type or rank.
void verify(const Graph& graph, std::string_view stage);

}  // namespace tilewright::ir
