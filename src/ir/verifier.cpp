#include "ir/verifier.h"

#include <algorithm>

#include "ir/printer.h"
#include "support/stack.h"
#include "support/text.h"

namespace tilewright::ir {
namespace {

class Verifier {
 public:
  Verifier(const Graph& graph, std::string_view stage)
      : graph_(graph), stage_(stage), levels_(graph.size(), kOutOfScope) {}

  void visit(const Block& block, const Node* owner, bool in_loop) {
    if (stack_is_low()) return on_new_stack([&] { return visit(block, owner, in_loop); });
    const size_t level = defined_.size();
    defined_.emplace_back();
    if (owner && is_loop(owner->op)) {
      for (const Node* index : owner->indices()) define(index, level);
    }
    for (const Node* parameter : block.parameters) define(parameter, level);
    for (const Node* node : block.nodes) {
      expect(!node->floats, node, "floats, but is in a block");
      const bool is_sink = kind_of(node->op) == OpKind::Sink;
      const bool in_nest = owner && owner->op == Op::Nest;
      expect(node->op == Op::Check || is_sink == in_nest, node, "is on the wrong side of a nest");
      expect(node->op != Op::Parallel || !owner || ragged_loop_in(owner) == node, node,
             "is not at the top level");
      expect(in_loop || (node->op != Op::Break && node->op != Op::Continue), node, "is in no loop");
      expect(node->op != Op::Yield || (owner && node == block.nodes.back()), node,
             "does not end an inner block");
      check_operands(node);
      if (!node->blocks.empty()) check_passed_values(node);
      for (const Block& inner : node->blocks) visit(inner, node, in_loop || is_loop(node->op));
      define(node, level);
      for (const Node* result : node->results) {
        check_operands(result);
        define(result, level);
      }
    }
    for (const Node* node : defined_.back()) levels_[node->id] = kOutOfScope;
    defined_.pop_back();
  }

 private:
  static constexpr size_t kOutOfScope = SIZE_MAX;

  void expect(bool holds, const Node* node, std::string_view problem) const {
    if (holds) return;
    throw InternalError(node->where.annotate(
        cat("after ", stage_, ", a '", name_of(node->op), "' ", problem, "\n", to_text(graph_))));
  }

  void define(const Node* node, size_t level) {
    levels_[node->id] = level;
    defined_[level].push_back(node);
  }

  /// Returns the level of the innermost block that an operand comes from. A floating node stays in
  /// scope until that one ends, so it is verified once.
  size_t check_operands(const Node* node) {
    if (stack_is_low()) return on_new_stack([&] { return check_operands(node); });
    size_t innermost = 0;
    for (const Nodes* operands : {&node->args, &node->shape}) {
      for (const Node* operand : *operands) {
        expect(operand->graph == &graph_, node, "uses a value of another graph");
        if (levels_[operand->id] == kOutOfScope) {
          const bool bound_here = operand->op == Op::Index && is_loop(node->op);
          expect(operand->floats || operand->op == Op::TileSize || bound_here, node,
                 "uses a value that is not in scope");
          const size_t level = check_operands(operand);
          if (bound_here) continue;
          define(operand, level);
        }
        innermost = std::max(innermost, levels_[operand->id]);
      }
    }
    for (const Node* extent : node->shape) {
      expect(extent->dtype == DType::Int64 && extent->rank() == 0, node, "has a malformed extent");
    }
    check_types(node);
    return innermost;
  }

  /// All that a loop or a branch is given, and gives, has the types of its results.
  void check_passed_values(const Node* owner) const {
    const auto expect_like_results = [&](NodeSpan values, const Node* node) {
      const auto alike = [](const Node* value, const Node* result) {
        return value->dtype == result->dtype &&
               (value->op == Op::Undefined || value->rank() == result->rank());
      };
      expect(std::ranges::equal(values, owner->results, alike), node,
             "passes values that do not match the results");
    };
    if (is_loop(owner->op)) {
      expect_like_results(owner->initial_values(), owner);
      expect_like_results(owner->blocks[0].parameters, owner);
    }
    for (const Node* terminator : terminators_of(owner))
      expect_like_results(terminator->values(), terminator);
    for (const Block& block : owner->blocks) {
      expect(ends_in_terminator(block) || owner->results.empty(), owner,
             "has a block that does not yield");
    }
  }

  void expect_broadcasts(const Node* node, const Node* operand) const {
    expect(operand->rank() == 0 || operand->rank() == node->rank(), node,
           "has an operand of another rank");
  }

  void check_types(const Node* node) const {
    const Op op = node->op;
    const Signature& signature = info(op).operands;
    const size_t required = arity(op) + signature.required();
    expect(signature.is_variadic() ? node->args.size() >= required : node->args.size() == required,
           node, "has the wrong number of operands");
    if (is_elementwise(op)) {
      const DType type = node->args.back()->dtype;
      for (int i = 0; i < arity(op); ++i) {
        expect_broadcasts(node, node->args[i]);
        const DType wanted = op == Op::Select && i == 0 ? DType::Bool : type;
        expect(node->args[i]->dtype == wanted, node, "mixes types");
      }
      expect(is_conversion(op) || op == Op::Select || type == arithmetic_type(type), node,
             "computes in a 16-bit float");
    } else if (op == Op::Load || op == Op::Store) {
      expect(node->coordinates().size() == extents(node->memory()).size(), node,
             "lacks a coordinate for each axis");
      for (const Node* coordinate : node->coordinates()) {
        expect(coordinate->dtype == DType::Int64, node, "has a coordinate that is not int64");
      }
      for (size_t i = 1; i < node->args.size(); ++i) expect_broadcasts(node, node->args[i]);
    } else if (op == Op::Dot) {
      for (const Node* operand : node->args)
        expect(operand->rank() == node->rank(), node, "has an operand of another rank");
    } else if (op == Op::If || op == Op::Check) {
      expect(node->condition()->dtype == DType::Bool, node, "has a condition that is not boolean");
    }
    if (op == Op::Store || op == Op::Write) {
      const DType held = node->memory()->dtype;
      expect(node->stored()->dtype ==
                 (node->update() == Update::Assign ? held : arithmetic_type(held)),
             node, "writes a value of another type");
    }
  }

  const Graph& graph_;
  std::string_view stage_;
  std::vector<size_t> levels_;  ///< By node: how many blocks are around the one that defines it.
  std::vector<std::vector<const Node*>> defined_;  ///< By level.
};

}  // namespace

void verify(const Graph& graph, std::string_view stage) {
  Verifier(graph, stage).visit(graph.body, nullptr, false);
}

}  // namespace tilewright::ir
