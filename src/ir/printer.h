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

/// A tile as nested lists, given its elements in row-major order. A large one shows only the ends
/// of each axis.
std::string tile_text(std::span<const int64_t> shape, DType dtype,
                      const std::function<Scalar(int64_t)>& element);

/// The text of a Check or a Print, with `values` between its pieces.
std::string fill_in(const Node* node, const std::vector<std::string>& values);

}  // namespace tilewright::ir
