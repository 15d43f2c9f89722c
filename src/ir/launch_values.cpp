#include "ir/launch_values.h"

#include <algorithm>

#include "support/stack.h"

namespace tilewright::ir {

std::span<const TensorView> tensors_of(const Argument& argument) {
  if (const auto* tensor = std::get_if<TensorView>(&argument)) return {tensor, 1};
  if (const auto* list = std::get_if<std::vector<TensorView>>(&argument)) return *list;
  return {};
}

Scalar scalar_of(const Argument& argument) {
  if (const auto* integer = std::get_if<int64_t>(&argument)) return {*integer};
  if (const auto* real = std::get_if<double>(&argument)) return Scalar::of(*real);
  if (const auto* flag = std::get_if<bool>(&argument)) return {*flag};
  return {};
}

int LaunchValues::add(const Node* node) {
  if (stack_is_low()) return on_new_stack([&] { return add(node); });
  if (node->op == Op::TileSize) return add(node->input());
  if (node->op == Op::Tensor)
    return add(node->args.empty() ? node->graph->integer(0) : node->member());
  if (const auto known = slots_.find(node); known != slots_.end()) return known->second;
  if (!node->uniform) throw InternalError("a launch check depends on a run-time value");
  Step step = {node->op, node->dtype, node->dtype};
  for (size_t i = 0; i < node->args.size(); ++i) {
    step.operands[i] = add(node->args[i]);
    step.from = node->args[i]->dtype;
  }
  if (node->op == Op::Const) step.constant = node->value();
  if (node->find<attr::Parameter>()) step.parameter = node->parameter();
  if (node->op == Op::Dim) {
    step.parameter = node->memory()->parameter();
    step.axis = node->axis();
  }
  uses_position_ |= node->op == Op::Position;
  steps_.push_back(step);
  return slots_[node] = size() - 1;
}

void LaunchValues::evaluate(std::span<const Argument> arguments, Scalar* values,
                            int64_t position) const {
  Scalar* result = values;
  for (const Step& step : steps_) {
    switch (step.op) {
      case Op::Const: *result = step.constant; break;
      case Op::Position: *result = {position}; break;
      case Op::Argument: *result = scalar_of(arguments[step.parameter]); break;
      case Op::Count: *result = {std::ssize(tensors_of(arguments[step.parameter]))}; break;
      case Op::Dim: {
        const auto tensors = tensors_of(arguments[step.parameter]);
        const int64_t member = values[step.operands[0]].integer;
        *result = {
            tensors[std::clamp<int64_t>(member, 0, std::ssize(tensors) - 1)].shape[step.axis]};
        break;
      }
      default: {
        const Operand operands[] = {
            {values + step.operands[0]}, {values + step.operands[1]}, {values + step.operands[2]}};
        ir::evaluate(step.op, step.from, step.to, operands, 1, result);
      }
    }
    ++result;
  }
}

Scalar launch_value(const Node* node, std::span<const Argument> arguments, int64_t position) {
  LaunchValues program;
  const int slot = program.add(node);
  std::vector<Scalar> values(program.size());
  program.evaluate(arguments, values.data(), position);
  return values[slot];
}

}  // namespace tilewright::ir
