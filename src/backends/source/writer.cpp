#include "backends/source/writer.h"

#include <algorithm>

#include "backends/source/spelling.h"
#include "ir/arith.h"
#include "support/interrupt.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::source {
namespace {

using ir::Node;
using ir::Op;

ir::Nodes operands_of(const Node* node) {
  if (node->op == Op::Dim || node->op == Op::Stride) return node->memory()->args;
  if (node->op == Op::Size) return {node->index(), node->index()->stop(), node->index()->step()};
  return node->args;
}

}  // namespace

std::string Writer::indent(int depth) {
  constexpr int kDeepest = 24;  // or spaces would grow as the square of the depth
  return std::string(2 * (std::min(depth, kDeepest) + 1), ' ');
}

std::string Writer::braced(const std::function<void()>& fill) {
  scopes_.emplace_back();
  fill();
  const std::string body = std::move(scopes_.back().text);
  scopes_.pop_back();
  return "{\n" + body + indent(depth()) + "}";
}

void Writer::block(const std::string& header, const std::function<void()>& fill) {
  const std::string body = braced(fill);
  line(cat(header, header.empty() || header.ends_with(' ') ? "" : " ", body));
}

void Writer::reading(const std::string& header, const std::function<void()>& fill) {
  block(header, [&] {
    read_depth_ = depth();
    fill();
  });
}

std::string Writer::fresh_name(std::string_view prefix) {
  poll_interrupt(names_);
  return cat(prefix, "_", names_++);
}

std::string Writer::declare(const std::string& type, std::string_view prefix,
                            const std::string& value) {
  std::string name = fresh_name(prefix);
  line(cat("const ", type, " ", name, " = ", value, ";"));
  return name;
}

int Writer::site(const Node* node) {
  const auto [known, is_new] = site_numbers_.try_emplace(node, sites.size());
  if (is_new) sites.push_back(node);
  return known->second;
}

std::string Writer::expression(const Node* node, const std::vector<std::string>& operands) {
  if (node->op == Op::Size)
    return cat("min(", operands[2], ", ", operands[1], " - ", operands[0], ")");
  if (node->op == Op::Read) {
    const std::string read = cat("read(", operands[0], " + ", operands[2], ")");
    return ir::is_constant(node->mask(), true) ? read : cat(operands[1], " ? ", read, " : 0");
  }
  if (!is_elementwise(node->op))
    throw InternalError(cat("'", name_of(node->op), "' is not in scope"));
  return spell(node->op, node->args.back()->dtype, node->dtype, operands);
}

std::string Writer::list(ir::NodeSpan nodes) {
  return join(nodes, ", ", [&](const Node* node) { return scalar(node); });
}

std::string Writer::address(const Node* access) {
  const std::string memory = scalar(access->memory());
  return cat(memory, " + ", scalar(access->offset()));
}

std::string Writer::guard(const Node* condition) {
  return ir::is_constant(condition, true) ? "" : cat("if (", scalar(condition), ") ");
}

void Writer::bind_indices(const Node* loop, const std::string& task, const std::string& type) {
  const auto indices = loop->indices();
  std::string rest = cat(type, "(", task, ")");
  for (size_t i = indices.size(); i-- > 0;) {
    Node* index = indices[i];
    const std::string trips = cat(type, "(", scalar(ir::trip_count(index)), ")");
    const std::string start = scalar(index->start());
    const std::string position = i == 0 ? rest : cat(rest, " % ", trips);
    const std::string value = cat(start, " + ", position, " * ", scalar(index->step()));
    bind(index, declare("i64", "i", is_narrow(index->range) ? cat("i32(", value, ")") : value));
    rest = cat(rest, " / ", trips);
  }
}

void Writer::let(const Node* node) {
  const std::string name = fresh_name("s");
  line(cat(value_type(node->dtype), " ", name, ";"));
  reading("", [&] { line(cat(name, " = ", scalar(node->input()), ";")); });
  bind(node, name);
}

void Writer::loop(const std::string& pragma, const Node* index, const std::function<void()>& fill) {
  const std::string i = fresh_name("i");
  const std::string start = scalar(index->start());
  const std::string stop = scalar(index->stop());
  const bool narrow =
      is_narrow(index->start()->range) && is_narrow(ir::add(index->stop(), index->step())->range);
  block(cat(pragma, narrow ? "for (i32 " : "for (i64 ", i, " = ", start, "; ", i, " < ", stop, "; ",
            i, " += ", scalar(index->step()), ")"),
        [&] {
          bind(index, narrow ? cat("i64(", i, ")") : i);
          fill();
        });
}

void Writer::branch(const Node* node, const std::function<void(const ir::Block&)>& fill) {
  const std::string condition = scalar(node->condition());
  std::string text = braced([&] { fill(node->blocks[0]); });
  if (!node->blocks[1].nodes.empty()) text += " else " + braced([&] { fill(node->blocks[1]); });
  line(cat("if (", condition, ") ", text));
}

std::string Writer::matrix(const Node* matrix) {
  const std::string memory = scalar(matrix->memory());
  return cat(memory, " + ", list(ir::NodeSpan(matrix->args).subspan(1)));
}

std::string Writer::matrices(const Node* product) {
  std::string text;
  for (const Node* each : product->args) text += cat("{", matrix(each), "}, ");
  const ir::Nodes& left = product->left()->shape;
  return text + list(ir::Nodes{left[0], product->right()->shape[1], left[1]});
}

Writer::Placed Writer::place(const Node* node) {
  if (stack_is_low()) return on_new_stack([&] { return place(node); });
  if (node->op == Op::Const) return {literal(node->value(), node->dtype), 0};
  for (int at = depth(); at >= 0; --at) {
    const auto known = scopes_[at].names.find(node);
    if (known != scopes_[at].names.end()) return {known->second, at};
  }
  int home = node->op == Op::Read ? read_depth_ : 0;
  std::vector<std::string> operands;
  for (const Node* operand : is_given(node) ? ir::Nodes{} : operands_of(node)) {
    const Placed placed = place(operand);
    operands.push_back(placed.name);
    home = std::max(home, placed.depth);
  }
  std::string value = expression(node, operands);
  if (node->dtype == DType::Int64 && !node->is_memory() && is_narrow(node->range))
    value = cat("i32(", value, ")");
  const std::string name = fresh_name(node->is_memory() ? name_of(node->op) : "s");
  scopes_[home].text +=
      cat(indent(home), "const ", node->is_memory() ? "auto" : value_type(node->dtype), " ", name,
          " = ", value, ";\n");
  scopes_[home].names[node] = name;
  return {name, home};
}

}  // namespace tilewright::source
