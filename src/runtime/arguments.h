#pragma once

// Describing and checking the arguments of a call. Each check throws an ArgumentError. The checks
// that exported kernels make too are in backends/cpu/prelude/argument_checks.h.

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "passes/passes.h"
#include "tilewright/argument.h"

namespace tilewright::runtime {

using Arguments = std::span<const Argument>;

/// The type and shape of each tensor, and the value of each scalar.
std::string summary(const ir::Graph& graph, Arguments arguments);

/// The devices, types and sizes of the tensors, with each size rounded up to a power of two.
std::vector<int> size_class(Arguments arguments);

/// Checks that each view can be addressed, and that a list's tensors are of one type and rank.
void check_argument(const std::string& name, const Argument& argument);

/// Fills in the kind, type and rank of `parameter`, unless it is a constant.
void classify(ir::Parameter& parameter, const Argument& argument);

/// Whether `classify` would leave `parameter` as it is.
bool matches(const ir::Parameter& parameter, const Argument& argument);

/// Which arguments have unit stride, and which are one tensor. Checks that each output is writable,
/// and that whatever overlaps it is the very same view.
passes::Layout layout_of(const ir::Graph& graph, const std::vector<bool>& written,
                         Arguments arguments);

/// Checks that the kernel cannot change a golden value, which would then always match.
void check_golden(const std::string& name, const Argument& golden, const std::vector<bool>& written,
                  Arguments arguments);

/// Checks that the kernel gives the right answer when tensors are shared as in `layout`.
void check_sharing(const ir::Graph& graph, const passes::Layout& layout);

}  // namespace tilewright::runtime
