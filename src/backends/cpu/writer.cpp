#include "backends/cpu/writer.h"

#include <algorithm>

#include "backends/cpu/spelling.h"
#include "support/text.h"

namespace tilewright::cpu {
namespace {

using ir::Node;
using ir::Op;

std::string view_of(const Node* tensor, const std::vector<std::string>& position) {
  const std::string argument = cat("arguments[", tensor->number, "]");
  return position.empty() ? argument + ".tensors[0]"
                          : cat("member(", argument, ", ", position[0], ")");
}

std::string spell_scalar(const Node* node, const std::vector<std::string>& operands) {
  switch (node->op) {
    case Op::Argument:
      return cat(node->dtype == DType::Float64 ? "as<f64>" : "", "(arguments[", node->number,
                 "].value)");
    case Op::Count: return cat("arguments[", node->number, "].value");
    case Op::Tensor:
      return cat("static_cast<", storage_type(node->dtype), "*>(", view_of(node, operands),
                 ".data)");
    case Op::Dim: return cat(view_of(node->args[0], operands), ".shape[", node->number, "]");
    case Op::Stride: return cat(view_of(node->args[0], operands), ".strides[", node->number, "]");
    case Op::Size: return cat("min(", operands[2], ", ", operands[1], " - ", operands[0], ")");
    case Op::Read: {
      const std::string read = cat("read(", operands[0], " + ", operands[2], ")");
      return ir::is_constant(node->mask(), true) ? read : cat(operands[1], " ? ", read, " : 0");
    }
    default: break;
  }
  if (!is_elementwise(node->op))
    throw InternalError(cat("'", name_of(node->op), "' is not in scope"));
  return spell(node->op, node->args.back()->dtype, node->dtype, operands);
}

ir::Nodes operands_of(const Node* node) {
  if (node->op == Op::Dim || node->op == Op::Stride) return node->args[0]->args;
  if (node->op == Op::Size) return {node->args[0], node->args[0]->stop(), node->args[0]->step()};
  return node->args;
}

}  // namespace

std::string Writer::braced(const std::function<void()>& fill) {
  scopes_.emplace_back();
  fill();
  const std::string body = std::move(scopes_.back().text);
  scopes_.pop_back();
  return "{\n" + body + indent(depth()) + "}";
}

void Writer::block(const std::string& header, const std::function<void()>& fill) {
  const std::string body = braced(fill);
  line(header.empty() ? body : header + " " + body);
}

void Writer::reading(const std::string& header, const std::function<void()>& fill) {
  block(header, [&] {
    read_depth_ = depth();
    fill();
  });
}

std::string Writer::fresh_name(std::string_view prefix) { return cat(prefix, "_", names_++); }

std::string Writer::declare(const std::string& type, std::string_view prefix,
                            const std::string& value) {
  std::string name = fresh_name(prefix);
  line(cat("const ", type, " ", name, " = ", value, ";"));
  return name;
}

int Writer::site(const Node* node) {
  const auto known = std::find(sites.begin(), sites.end(), node) - sites.begin();
  if (known == std::ssize(sites)) sites.push_back(node);
  return static_cast<int>(known);
}

Writer::Placed Writer::place(const Node* node) {
  if (node->op == Op::Const) return {literal(node->value, node->dtype), 0};
  for (int at = depth(); at >= 0; --at) {
    const auto known = scopes_[at].names.find(node);
    if (known != scopes_[at].names.end()) return {known->second, at};
  }
  int home = node->op == Op::Read ? read_depth_ : 0;
  std::vector<std::string> operands;
  for (const Node* operand : operands_of(node)) {
    const Placed placed = place(operand);
    operands.push_back(placed.name);
    home = std::max(home, placed.depth);
  }
  const bool is_tensor = node->op == Op::Tensor;
  const std::string name = fresh_name(is_tensor ? "tensor" : "s");
  scopes_[home].text += cat(indent(home), "const ", is_tensor ? "auto" : value_type(node->dtype),
                            " ", name, " = ", spell_scalar(node, operands), ";\n");
  scopes_[home].names[node] = name;
  return {name, home};
}

}  // namespace tilewright::cpu
