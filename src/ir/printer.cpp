#include "ir/printer.h"

#include <algorithm>
#include <iomanip>
#include <unordered_map>
#include <utility>

#include "support/stack.h"
#include "support/text.h"

namespace tilewright::ir {
namespace {

std::string_view symbol_of(Op op) {
  switch (op) {
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
    case Op::FloorDiv:
    case Op::Mod: return info(op).symbol;
    default: return "";
  }
}

/// The spelling of a node that needs no line of its own, given that of its first operand.
std::string spell_leaf(const Node* node, const std::string& operand) {
  switch (node->op) {
    case Op::Const: return to_text(node->value(), node->dtype);
    case Op::Argument: return parameter_of(node).name;
    case Op::Undefined:
    case Op::Threads:
    case Op::Position: return std::string(name_of(node->op));
    case Op::Tensor:
      return parameter_of(node).name + (node->args.empty() ? "" : "[" + operand + "]");
    case Op::Count: return cat("len(", parameter_of(node).name, ")");
    case Op::Dim: return cat(operand, ".shape[", node->axis(), "]");
    case Op::Stride: return cat(operand, ".stride[", node->axis(), "]");
    case Op::Axis: return cat("@", node->axis());
    default: return "";
  }
}

std::string_view suffix_of(Update update) {
  switch (update) {
    case Update::Assign: return "";
    case Update::Add: return " add";
    case Update::AtomicAdd: return " atomic";
    case Update::AtomicMax: return " atomic max";
    case Update::Accumulate: return " accumulate";
    case Update::AccumulateTile: return " accumulate tile";
  }
  return "";
}

/// What follows a node's operands on its line.
struct AttributeText {
  Op op;

  std::string operator()(const auto& /*shown elsewhere*/) const { return ""; }
  std::string operator()(const attr::Axis& a) const { return cat(" axis ", a.axis); }
  std::string operator()(const attr::Ramp& a) const {
    return cat(" step ", a.step, " axis ", a.axis);
  }
  std::string operator()(const attr::Number& a) const { return cat(" number ", a.number); }
  std::string operator()(const attr::Scan& a) const {
    return cat(" axis ", a.axis, a.reverse ? " reversed" : "");
  }
  std::string operator()(const attr::Unroll& a) const { return cat(" unroll ", a.copies); }
  std::string operator()(const attr::Descending&) const { return " descending"; }
  std::string operator()(const attr::Permutation& a) const {
    return " axes " + tuple_text(a.order);
  }
  std::string operator()(const attr::Queue& a) const { return cat(" depth ", a.depth); }
  std::string operator()(const attr::Write& a) const { return cat(suffix_of(a.update)); }
  std::string operator()(const attr::AsyncCopy&) const { return " async"; }
  std::string operator()(const attr::Operand& a) const { return a.swizzled ? " swizzled" : ""; }
  std::string operator()(const attr::InPlace&) const { return " in place"; }
  std::string operator()(const attr::MemoryAccess& a) const {
    return cat(suffix_of(a.update), a.async ? " async" : "");
  }
  std::string operator()(const attr::Reduction& a) const {
    return cat(" by ", name_of(a.combiner), a.axes.empty() ? "" : " axes " + tuple_text(a.axes));
  }
  std::string operator()(const attr::Message& a) const {
    return cat(op == Op::Check && !a.fatal ? " and go on " : " ", std::quoted(join(a.text, "{}")));
  }
  std::string operator()(const attr::Probe& a) const {
    return cat(" axes ", tuple_text(a.axes), " ", std::quoted(a.name));
  }
};

class Printer {
 public:
  std::string run(const Graph& graph) {
    text_ = cat("kernel ", graph.name, "(", join(graph.parameters, ", ", signature), "):\n");
    print(graph.body);
    return text_;
  }

 private:
  static std::string signature(const Parameter& parameter) {
    const std::string tensor = cat(name_of(parameter.dtype), "[rank ", parameter.rank, "]");
    switch (parameter.kind) {
      case Parameter::Kind::Scalar: return cat(parameter.name, ": ", name_of(parameter.dtype));
      case Parameter::Kind::Tensor: return cat(parameter.name, ": ", tensor);
      case Parameter::Kind::List: return cat(parameter.name, ": list of ", tensor);
      case Parameter::Kind::Constant: return parameter.name + ": constant";
      default: return parameter.name + ": None";
    }
  }

  /// A floating node is printed once, before its first use.
  std::string name(const Node* node) {
    if (stack_is_low()) return on_new_stack([&] { return name(node); });
    if (const auto known = names_.find(node); known != names_.end()) return known->second;
    const std::string leaf = spell_leaf(node, node->args.empty() ? "" : name(node->args[0]));
    if (!leaf.empty()) return leaf;
    define(node);
    if (node->uses(Op::Axis) || node->uses(Op::Read)) per_point_.push_back(node);
    return names_.at(node);
  }

  std::string list(NodeSpan nodes) {
    return join(nodes, ", ", [&](const Node* node) { return name(node); });
  }

  std::string shape_of(const Node* node) {
    return node->shape.empty() ? "" : "[" + list(node->shape) + "]";
  }

  /// Gives `node` a name, and returns that with its type.
  std::string declare(const Node* node) {
    const std::string type = cat(name_of(node->dtype), shape_of(node));
    std::string stem = node->find<attr::Name>() ? node->get<attr::Name>().name + "_" : "";
    std::ranges::replace(stem, ' ', '_');
    return cat(names_[node] = cat("%", stem, count_++), ": ", type);
  }

  void define(const Node* node) {
    const NodeSpan initial = node->initial_values();
    std::string line(name_of(node->op));
    if (node->args.size() > initial.size())
      line += " " + list(NodeSpan(node->args).first(node->args.size() - initial.size()));
    for (size_t i = 0; i < initial.size(); ++i) {
      const std::string first = name(initial[i]);
      line +=
          cat(i == 0 ? " carrying " : ", ", declare(node->blocks[0].parameters[i]), " = ", first);
    }
    line += std::visit(AttributeText{node->op}, node->attributes);
    if (has_result(node->op)) {
      line = declare(node) + " = " + line;
    } else if (!node->results.empty()) {
      line = join(node->results, ", ", [&](const Node* x) { return declare(x); }) + " = " + line;
    } else if (node->rank() > 0) {
      line += " over " + shape_of(node);
    }
    write(node->blocks.empty() ? line : line + ":");
  }

  void write(const std::string& line) { text_ += std::string(2 * depth_, ' ') + line + "\n"; }

  void print(const Block& block) {
    if (stack_is_low()) return on_new_stack([&] { return print(block); });
    ++depth_;
    for (const Node* node : block.nodes) {
      define(node);
      if (!node->blocks.empty()) print(node->blocks[0]);
      // Each nest computes these for itself, so each shows them.
      if (node->op == Op::Nest || node->op == Op::Let) {
        for (const Node* value : std::exchange(per_point_, {})) names_.erase(value);
      }
      if (node->blocks.size() > 1 && !node->blocks[1].nodes.empty()) {
        write("else:");
        print(node->blocks[1]);
      }
    }
    --depth_;
  }

  std::string text_;
  std::unordered_map<const Node*, std::string> names_;
  std::vector<const Node*> per_point_;  ///< Printed values that belong to the open nest.
  size_t depth_ = 0;
  int count_ = 0;
};

std::string describe_to_depth(const Node* node, int depth) {
  if (depth == 0) return "...";
  // Clamps that only restate a check would be noise.
  const auto is_noise = [](const Node* x) {
    const bool clamp = (x->op == Op::Min || x->op == Op::Max) && x->args[1]->op == Op::Const;
    return x->floats && (clamp || x->op == Op::Cast);
  };
  while (is_noise(node)) node = node->args[0];
  const auto operand = [&](size_t i) {
    if (i >= node->args.size()) return std::string();
    const std::string text = describe_to_depth(node->args[i], depth - 1);
    const bool bracket = !symbol_of(node->op).empty() && !symbol_of(node->args[i]->op).empty();
    return bracket ? "(" + text + ")" : text;
  };
  if (node->op == Op::Size) return "tile size";
  if (node->op == Op::Index) return "loop index";
  if (node->op == Op::Scratch) return cat("the scratch buffer of line ", node->where.line);
  if (node->op == Op::Queue) return cat("the queue of line ", node->where.line);
  if (node->is_staged()) return "a buffer of " + describe(node->queue());
  if (node->op == Op::Valid) return "valid extent";
  if (const auto* staged = node->find<attr::Staged>()) return staged->description;
  if (node->op == Op::Buffer || node->rank() > 0) return "the tile";
  if (!node->floats) return "a computed value";
  const std::string first = operand(0);
  if (std::string leaf = spell_leaf(node, first); !leaf.empty()) return leaf;
  if (!symbol_of(node->op).empty()) return cat(first, " ", symbol_of(node->op), " ", operand(1));
  return cat(name_of(node->op), "(", first, node->args.size() > 1 ? ", " : "", operand(1), ")");
}

using ElementAt = std::function<Scalar(int64_t)>;

/// The part of a tile that has `shape`, and is the `position`th such part.
std::string part_text(std::span<const int64_t> shape, int64_t position, DType dtype,
                      const ElementAt& element, bool abridge) {
  if (shape.empty()) return to_text(element(position), dtype);
  constexpr int64_t kShownAtEachEnd = 3;
  std::vector<std::string> items;
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (abridge && i == kShownAtEachEnd && shape[0] > 2 * kShownAtEachEnd) {
      i = shape[0] - kShownAtEachEnd;
      items.emplace_back("...");
    }
    items.push_back(part_text(shape.subspan(1), position * shape[0] + i, dtype, element, abridge));
  }
  return "[" + join(items, ", ") + "]";
}

}  // namespace

std::string to_text(const Graph& graph) { return Printer().run(graph); }

std::string describe(const Node* node) { return describe_to_depth(node, 6); }

std::string describe(const Nodes& shape) {
  return tuple_text(shape, [](const Node* extent) { return describe(extent); });
}

std::string describe_type(const Node* node) {
  if (node->rank() == 0) return cat("a scalar of ", name_of(node->dtype));
  return cat("a tile of ", name_of(node->dtype), " with shape ", describe(node->shape));
}

std::string tile_text(std::span<const int64_t> shape, DType dtype, const ElementAt& element) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return part_text(shape, 0, dtype, element, count > 1000);
}

std::string fill_in(const Node* node, const std::vector<std::string>& values) {
  const std::vector<std::string>& pieces = node->get<attr::Message>().text;
  std::string text = pieces[0];
  for (size_t i = 0; i < values.size(); ++i) text += values[i] + pieces[i + 1];
  return text;
}

}  // namespace tilewright::ir
