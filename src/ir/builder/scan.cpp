// Scans by the author's own function. It is recorded in a block of its own, on scalars, and what it
// computed from them then becomes floating expressions.

#include "ir/scan.h"

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "support/stack.h"

namespace tilewright::ir {
namespace {

using Combine = std::function<Tiles(Tiles, Tiles)>;

/// One call of the function.
struct Combination {
  Block block;  ///< Its parameters are the earlier components, and then the later ones.
  Nodes results;
  std::vector<DType> types;  ///< For each component, one that holds its input and its result.

  Combination(const Combine& combine, const std::vector<DType>& given) {
    Builder& in = builder();
    const Location where = in.where;
    in.inside(in.graph.add({.op = Op::Scan}, 0), block, [&] {
      const Tiles earlier = add_parameters(given);
      const Tiles later = add_parameters(given);
      const Tiles returned = combine(earlier, later);
      in.where = where;
      if (returned.size() != given.size()) {
        in.fail("combine must return one value for each tile of the scan, which is ", given.size(),
                ", not ", returned.size());
      }
      for (size_t i = 0; i < given.size(); ++i) {
        const Type held = {given[i], false};
        const Type result = type_of(returned[i]);
        types.push_back(result == held ? held.dtype : promote(held, result).dtype);
        require_fits(returned[i], types[i]);
        results.push_back(convert(node_of(returned[i]), types[i]));
      }
    });
  }

  Tiles add_parameters(const std::vector<DType>& given) {
    Tiles tiles;
    for (const DType dtype : given) {
      Node* parameter = builder().graph.add({.op = Op::Carried, .dtype = dtype}, block.scope);
      tiles.push_back(strong(block.parameters.emplace_back(parameter)));
    }
    return tiles;
  }
};

Node* stretched(Node* x, const Nodes& shape) {
  if (x->shape == shape) return x;
  return builder().pin({.op = Op::Broadcast, .dtype = x->dtype, .args = {x}, .shape = shape});
}

/// Sorts the statements of a Combination. Those that use its parameters become scalar expressions,
/// and the others are moved ahead of the scan.
class ScanFunction {
 public:
  ScanFunction(const Block& block, Nodes shape, int axis)
      : block_(block), shape_(std::move(shape)), axis_(axis) {
    for (size_t i = 0; i < block.parameters.size(); ++i)
      scalars_[block.parameters[i]] = scan_element(builder().graph, i, block.parameters[i]->dtype);
    for (Node* statement : block.nodes) take(statement);
  }

  /// One element of `value`, in terms of the scan's Elements.
  Node* scalar(Node* value) {
    if (stack_is_low()) return on_new_stack([&] { return scalar(value); });
    if (const auto known = scalars_.find(value); known != scalars_.end()) return known->second;
    if (!varies(value)) {
      Node* outer = moved_(value);
      if (outer->rank() == 0) return outer;
      Node*& element = captures_[outer];
      return element ? element : element = capture(outer);
    }
    Nodes args;
    if (!is_elementwise(value->op) && !only_stretches(value)) refuse(value);
    for (Node* operand : value->args) args.push_back(scalar(operand));
    Node* result = is_elementwise(value->op) ? compute_like(value, args) : args[0];
    if (result->floats && is_elementwise(result->op) && result->where.file.empty())
      result->where = value->where;
    return scalars_[value] = result;
  }

  Nodes captured;

 private:
  void take(Node* statement) {
    // A conditional expression on scalars leaves an empty branch, beside its Select.
    const auto is_work = [](const Node* node) { return node->op != Op::If; };
    if (!contains({{statement}}, is_work)) return;
    if (has_effect(statement->op) && statement->op != Op::Check) refuse(statement);
    const auto varying = [&](Node* operand) { return varies(operand); };
    if (std::ranges::any_of(statement->args, varying) ||
        std::ranges::any_of(statement->shape, varying)) {
      varies_[statement] = true;
      scalar(statement);
      return;
    }
    if (statement->is_memory()) refuse(statement);
    Node copy = *statement;
    copy.args = moved_(copy.args);
    copy.shape = moved_(copy.shape);
    moved_.bind(statement, builder().graph.append(builder().block(), std::move(copy)));
  }

  bool varies(Node* value) {
    if (value->scope < block_.scope) return false;
    if (scalars_.contains(value)) return true;
    if (!value->floats || varies_.contains(value)) return varies_[value];
    if (stack_is_low()) return on_new_stack([&] { return varies(value); });
    const auto varying = [&](Node* operand) { return varies(operand); };
    const bool found =
        std::ranges::any_of(value->args, varying) || std::ranges::any_of(value->shape, varying);
    return varies_[value] = found;
  }

  /// Whether it repeats its input or gives it leading axes, as broadcasting does.
  bool only_stretches(const Node* node) {
    if (std::ranges::any_of(node->shape, [&](Node* extent) { return varies(extent); }))
      return false;
    if (node->op != Op::Reshape) return node->op == Op::Broadcast;
    const Nodes& from = node->input()->shape;
    return from.size() <= node->shape.size() &&
           std::equal(from.rbegin(), from.rend(), node->shape.rbegin());
  }

  Node* capture(Node* tile) {
    Nodes line = shape_;
    line[axis_] = builder().graph.integer(1);
    const int own_axis = axis_ + tile->rank() - static_cast<int>(line.size());
    if (own_axis >= 0 && !is_constant(tile->shape[own_axis], 1)) {
      builder().fail("combine uses a tile of shape ", describe(tile->shape),
                     ", which varies along the axis of the scan; scan it too, in the tuple");
    }
    captured.push_back(stretched(fit(tile, line, "combine's use of a tile"), shape_));
    return scan_element(builder().graph, block_.parameters.size() + captured.size() - 1,
                        tile->dtype);
  }

  [[noreturn]] static void refuse(const Node* node) {
    const bool is_control = !node->blocks.empty();
    throw KernelError(
        node->where.file.empty() ? builder().where : node->where,
        is_control ? "the combine of a scan cannot hold this loop or branch; choose with tw.where"
        : has_effect(node->op)
            ? "the combine of a scan runs any number of times, so it cannot store, print or "
              "assert; do that with the scan's result"
            : "the combine of a scan must be element-wise; for anything else, carry a value "
              "through a loop over range");
  }

  const Block& block_;
  const Nodes shape_;
  const int axis_;
  Substitution moved_;
  std::unordered_map<const Node*, bool> varies_;
  std::unordered_map<const Node*, Node*> scalars_;   ///< For the values that vary.
  std::unordered_map<const Node*, Node*> captures_;  ///< For the outer tiles.
};

}  // namespace
}  // namespace tilewright::ir

namespace tilewright {

Tiles scan(const std::function<Tiles(Tiles, Tiles)>& combine, const Tiles& tiles, int axis,
           bool reverse) {
  ir::Builder& in = ir::builder();
  if (tiles.empty()) in.fail("scan needs at least one tile");
  ir::ScanOperands operands;
  std::vector<DType> types;
  for (const Tile& tile : tiles) {
    operands.inputs.push_back(ir::node_of(tile));
    types.push_back(ir::settled(ir::type_of(tile)));
  }
  const ir::Nodes shape = ir::broadcast_together(operands.inputs);
  axis = ir::checked_axis(axis, static_cast<int>(shape.size()));

  // Results are combined again, so the types widen until the function keeps them.
  ir::Combination call(combine, types);
  while (call.types != types) call = ir::Combination(combine, types = call.types);
  ir::ScanFunction function(call.block, shape, axis);
  for (size_t i = 0; i < tiles.size(); ++i) {
    operands.inputs[i] = ir::stretched(ir::convert(operands.inputs[i], types[i]), shape);
    operands.combined.push_back(function.scalar(call.results[i]));
  }
  operands.captured = function.captured;

  ir::Node* node = in.pin(operands.node(shape, axis, reverse));
  Tiles results;
  for (size_t i = 0; i < tiles.size(); ++i)
    results.push_back(ir::strong(in.pin(ir::scan_component(node, i))));
  return results;
}

Tile scan(const std::function<Tile(Tile, Tile)>& combine, const Tile& x, int axis, bool reverse) {
  const auto on_one = [&](const Tiles& earlier, const Tiles& later) {
    return Tiles{combine(earlier[0], later[0])};
  };
  return scan(on_one, Tiles{x}, axis, reverse)[0];
}

}  // namespace tilewright
