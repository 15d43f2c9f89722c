// A Dot may have operands of any types, and an accumulator. This gives it the form that a
// processor's MatMul takes. The CPU converts narrow operands as it packs them, and adds to memory.
// A GPU takes operands of one type, and adds only to a whole buffer, which it may keep in
// registers.

#include <algorithm>

#include "ir/builder/typing.h"
#include "passes/bounds.h"
#include "passes/lower_products.h"
#include "passes/passes.h"
#include "support/stack.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr std::ptrdiff_t kLongestSearch = 256;  // statements; it keeps the pass linear

bool rearranges(const Node* tile) { return kind_of(tile->op) == OpKind::Rearrangement; }

/// `tile` before it was rearranged.
const Node* source_of(const Node* tile) {
  while (rearranges(tile)) tile = tile->input();
  return tile;
}

/// The type that `tile` had before the kernel's author converted it to float32, or else its own.
DType type_before_widening(const Node* tile) {
  const Node* source = source_of(tile);
  return tile->dtype == DType::Float32 && source->op == Op::Cast ? source->args[0]->dtype
                                                                 : tile->dtype;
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

void convert_operands(Node* dot, Processor processor, Block& block) {
  const bool on_tensor_cores = suits_tensor_cores(dot);
  for (const Role role : {Role::Left, Role::Right}) {
    Node* operand = dot->operand(role);
    const DType type = type_before_widening(operand);
    const Node* source = source_of(operand);
    const bool can_be_packed = size_of(type) < 4 && type != DType::Bool &&
                               is_plain_view(source->op == Op::Cast ? source->args[0] : source);
    const bool stays_narrow = dot->dtype == DType::Float32 &&
                              (processor == Processor::Gpu ? on_tensor_cores : can_be_packed);
    dot->set(role, stays_narrow ? narrowed(operand, block)
                                : append_cast(block, operand, dot->dtype, dot->where));
  }
}

/// Whether a MatMul can write what `store` does: a whole Dot, to contiguous rows.
bool stores_a_product(const Node* store, const Layout& layout) {
  if (store->op != Op::Store || store->stored()->op != Op::Dot) return false;
  const Node* dot = store->stored();
  const Node* unit = layout.unit_coordinate(store);
  const auto is_not_broadcast = [](const Node* from, const Node* to) {
    return !is_constant(from, 1) || is_constant(to, 1);
  };
  return store->update() == Update::Assign && is_constant(store->mask(), true) &&
         dot->scope == store->scope && std::ranges::all_of(store->coordinates(), is_regular) &&
         is_unit_ramp(unit) && unit->get<attr::Ramp>().axis == dot->rank() - 1 &&
         std::ranges::equal(dot->shape, store->shape, is_not_broadcast);
}

bool is_shallow(const Node* dot) { return dot->left()->shape.back()->range.high <= kDeepestTile; }

bool suits_registers(const Node* store) {
  const Node* memory = store->memory();
  return memory->op == Op::Buffer && !memory->find<attr::Staged>() &&
         memory->rank() == store->rank() &&
         std::ssize(store->get<attr::MemoryAccess>().whole_axes) == store->rank() &&
         is_shallow(store->stored());
}

/// Whether, at the end of `block`, the elements of `store` hold `value` already.
bool holds(const Node* store, const Node* value, const Block& block, const Layout& layout) {
  if (value->op != Op::Load || value->memory() != store->memory() ||
      !is_constant(value->mask(), true) || !same_elements(value, store))
    return false;
  const auto may_change_it = [&](const Node* node) {
    return node->op == Op::Store && layout.may_alias(node->memory(), store->memory());
  };
  const auto end = block.nodes.rbegin() + std::min(std::ssize(block.nodes), kLongestSearch);
  const auto found = std::find_if(block.nodes.rbegin(), end, [&](Node* node) {
    return node == value || contains({{node}}, may_change_it);
  });
  return found != end && *found == value;
}

/// `store` now takes a copy of its Dot, which stands just before it.
void compute_in_place(Node* store, Block& block, const Layout& layout) {
  Graph& graph = *store->stored()->graph;
  Node dot = *store->stored();
  std::erase(block.nodes, store->stored());
  for (Node* accumulator : dot.operands(Role::Accumulator)) {
    Node start = *store;
    start.set(Role::Stored, accumulator);
    if (!holds(store, accumulator, block, layout)) graph.append(block, std::move(start));
    store->get<attr::MemoryAccess>().update = Update::Add;
  }
  dot.args = {dot.left(), dot.right()};
  dot.attributes = attr::InPlace{};
  store->set(Role::Stored, graph.append(block, std::move(dot)));
}

/// Tensor cores add to their result for nothing, so the Dot becomes a load of where they did.
void accumulate_in_a_buffer(Node* dot, Block& block, const Layout& layout) {
  Graph& graph = *dot->graph;
  Node* buffer = graph.append(
      block, {.op = Op::Buffer, .dtype = dot->dtype, .shape = dot->shape, .where = dot->where});
  Node store = whole_access(Op::Store, buffer, dot->shape, dot->where);
  store.args.push_back(dot);
  compute_in_place(&store, block, layout);
  graph.append(block, std::move(store));
  graph.redefine(dot, whole_access(Op::Load, buffer, dot->shape, dot->where));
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

bool suits_tensor_cores(const Node* dot) {
  const DType left = type_before_widening(dot->left());
  return is_half(left) && left == type_before_widening(dot->right());
}

void legalise_dots(Graph& graph, const Layout& layout, Processor processor) {
  const std::vector<int> users = count_users(graph);
  rewrite(graph.body, [&](Node* node, Block& block) {
    if (stores_a_product(node, layout) && (processor == Processor::Cpu || suits_registers(node)) &&
        users[node->stored()->id] == 1)
      compute_in_place(node, block, layout);
  });
  rewrite(graph.body, [&](Node* node, Block& block) {
    if (processor == Processor::Gpu && !node->operands(Role::Accumulator).empty() &&
        suits_tensor_cores(node) && is_shallow(node))
      accumulate_in_a_buffer(node, block, layout);
  });
  rewrite(graph.body, [&](Node* node, Block& block) {
    if (node->op == Op::Dot) convert_operands(node, processor, block);
    if (!node->operands(Role::Accumulator).empty()) split_off_accumulator(node, block);
  });
}

}  // namespace tilewright::passes
