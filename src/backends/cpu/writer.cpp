#include "backends/cpu/writer.h"

#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

std::string view_of(const Node* tensor, const std::vector<std::string>& position) {
  const std::string argument = cat("arguments[", tensor->parameter(), "]");
  return position.empty() ? argument + ".tensors[0]"
                          : cat("member(", argument, ", ", position[0], ")");
}

}  // namespace

std::string Writer::scratch(DType dtype, const ir::Nodes& shape) {
  return cat("scratch<", storage_type(dtype), ">(worker, ", new_slot(), ", ", list(shape), ")");
}

std::string Writer::expression(const Node* node, const std::vector<std::string>& operands) {
  switch (node->op) {
    case Op::Argument:
      return cat(node->dtype == DType::Float64 ? "as<f64>" : "", "(arguments[", node->parameter(),
                 "].value)");
    case Op::Threads: return "worker->threads";
    case Op::Count: return cat("arguments[", node->parameter(), "].value");
    case Op::Tensor:
      return cat("static_cast<", storage_type(node->dtype), "*>(", view_of(node, operands),
                 ".data)");
    case Op::Dim: return cat(view_of(node->memory(), operands), ".shape[", node->axis(), "]");
    case Op::Stride: return cat(view_of(node->memory(), operands), ".strides[", node->axis(), "]");
    default: return source::Writer::expression(node, operands);
  }
}

}  // namespace tilewright::cpu
