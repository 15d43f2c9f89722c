#pragma once

// How types, constants and operations are written in generated C++, in the prelude's terms.

#include <string>
#include <vector>

#include "ir/graph.h"

namespace tilewright::source {

/// The type of an element in memory.
std::string_view storage_type(DType dtype);

/// The type of a value in registers. One lane means a scalar.
std::string value_type(DType dtype, int lanes = 1);

std::string literal(ir::Scalar value, DType dtype);

/// The value that a Fold starts from.
inline std::string identity_of(const ir::Node* fold) {
  return literal(ir::identity(fold->combiner(), fold->dtype), fold->dtype);
}

/// An element-wise `op`, on operands that are all scalars or all vectors. `from` is the type of
/// the last of them.
std::string spell(ir::Op op, DType from, DType to, const std::vector<std::string>& operands,
                  int lanes = 1);

/// A Write's value, without the rounding to a 16-bit float that storing it repeats.
ir::Node* value_to_write(const ir::Node* write);

/// The prelude's function that updates one element of memory.
std::string_view function_for(ir::Update update);

}  // namespace tilewright::source
