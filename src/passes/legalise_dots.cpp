// A Dot may have operands of any types, and an accumulator. This gives it the form that a
// processor's MatMul takes: today, operands of one type and no accumulator.

#include <utility>

#include "ir/arith.h"
#include "passes/passes.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

bool rearranges(const Node* tile) { return kind_of(tile->op) == OpKind::Rearrangement; }

/// The type that `tile` had before the kernel's author converted it to float32, or else its own.
DType type_before_widening(const Node* tile) {
  if (tile->dtype != DType::Float32) return tile->dtype;
  while (rearranges(tile)) tile = tile->input();
  return tile->op == Op::Cast ? tile->args[0]->dtype : tile->dtype;
}

/// `tile` without that conversion.
Node* narrowed(Node* tile, Block& block) {
  if (stack_is_low()) return on_new_stack([&] { return narrowed(tile, block); });
  if (tile->dtype != DType::Float32) return tile;
  if (!rearranges(tile)) return tile->args[0];
  Node copy = *tile;
  copy.set(Role::Input, narrowed(tile->input(), block));
  copy.dtype = copy.input()->dtype;
  return tile->graph->append(block, std::move(copy));
}

/// Tensor cores take two 16-bit tiles of one type. Any other product is of the result's type.
void convert_operands(Node* dot, Processor processor, Block& block) {
  const DType type = type_before_widening(dot->left());
  const bool on_tensor_cores = processor == Processor::Gpu && dot->dtype == DType::Float32 &&
                               is_half(type) && type == type_before_widening(dot->right());
  for (const Role role : {Role::Left, Role::Right}) {
    Node* operand = dot->operand(role);
    dot->set(role, on_tensor_cores ? narrowed(operand, block)
                                   : append_cast(block, operand, dot->dtype, dot->where));
  }
}

/// The node itself becomes the sum, so that its users need not change.
void split_off_accumulator(Node* dot, Block& block) {
  Node product = *dot;
  product.args = {dot->left(), dot->right()};
  Node* accumulator = dot->operand(Role::Accumulator);
  Node* term = dot->graph->append(block, std::move(product));
  dot->graph->redefine(dot, {.op = Op::Add, .args = {accumulator, term}});
}

}  // namespace

void legalise_dots(Graph& graph, Processor processor) {
  rewrite(graph.body, [&](Node* node, Block& block) {
    if (node->op == Op::Dot) convert_operands(node, processor, block);
    if (!node->operands(Role::Accumulator).empty()) split_off_accumulator(node, block);
  });
}

}  // namespace tilewright::passes
