#pragma once

#include <string>

#include "ir/graph.h"

namespace tilewright::ir {

/// The whole kernel, before or after lowering. Equal kernels print alike.
std::string to_text(const Graph& graph);

// For error messages: values, shapes and types in the terms of the kernel's author.
std::string describe(const Node* node);
std::string describe(const Nodes& shape);
std::string describe_type(const Node* node);

/// The text of a Check or a Print, with `values` between its pieces.
std::string fill_in(const Node* node, const std::vector<std::string>& values);

}  // namespace tilewright::ir
