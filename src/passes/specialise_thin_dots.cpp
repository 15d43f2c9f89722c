// With one row, a product uses each element of its right operand once. Packing that operand, and
// storing it first if it is computed, then costs more than the product itself. So a thin product
// becomes a sum of element-wise products, into which the operand's own computation is fused. The
// same holds for one column and the left operand.

#include <algorithm>
#include <map>

#include "ir/builder/typing.h"
#include "passes/bounds.h"
#include "passes/passes.h"

namespace tilewright::passes {
namespace {

using namespace ir;

constexpr size_t kLongestChain = 64;  // tiles; it keeps the pass linear

class ThinDots {
 public:
  ThinDots(Graph& graph, const Layout& layout) : graph_(graph), written_(graph.body, layout) {
    walk(graph.body, [&](const Node* node) { dots_ += node->op == Op::Dot; });
  }

  void visit(Node* node, Block& block) {
    const bool in_place = node->op == Op::Store && node->stored()->find<attr::InPlace>();
    if (!in_place && (node->op != Op::Dot || node->find<attr::InPlace>())) return;
    const Node* dot = in_place ? node->stored() : node;
    const Role role =
        is_converted(dot, Role::Left) && !is_converted(dot, Role::Right) ? Role::Left : Role::Right;
    Node* thin = is_thin(dot, role);
    // The second form costs compile time, which a kernel of several plain products is spared.
    if (is_constant(thin, false) || !is_movable(dot->operand(role), dot) ||
        (dots_ > 1 && !is_converted(dot, role)))
      return;
    if (in_place) {
      block.nodes.pop_back();
      node->blocks = branches(*dot, *node, role);
      graph_.redefine(node, {.op = Op::If, .args = {thin}})->shape = {};
      return;
    }
    Node* buffer = graph_.append(
        block, {.op = Op::Buffer, .dtype = dot->dtype, .shape = dot->shape, .where = dot->where});
    Node store = whole_access(Op::Store, buffer, dot->shape, dot->where);
    store.args.push_back(node);
    graph_.append(block, {.op = Op::If, .args = {thin}, .blocks = branches(*dot, store, role)});
    graph_.redefine(node, whole_access(Op::Load, buffer, dot->shape, dot->where));
  }

 private:
  static bool is_converted(const Node* dot, Role role) {
    return !is_plain_view(dot->operand(role)) || dot->operand(role)->dtype != dot->dtype;
  }

  /// Whether `tile` may be computed again just before `dot`.
  bool is_movable(const Node* tile, const Node* dot) const {
    if (tile->floats || tile->rank() == 0 || tile->scope != dot->scope) return false;
    if (tile->op != Op::Load)
      return is_elementwise(tile->op) || kind_of(tile->op) == OpKind::Rearrangement;
    const Node* memory = tile->memory();
    if (memory->op != Op::Tensor) return !memory->is_memory();
    return written_.leave_constant(memory);
  }

  Node* copy_chain(Node* tile, const Node* dot, Block& block, std::map<Node*, Node*>& copies) {
    if (const auto known = copies.find(tile); known != copies.end()) return known->second;
    if (!is_movable(tile, dot) || copies.size() >= kLongestChain) return tile;
    copies[tile] = tile;
    Node copy = *tile;
    for (Node*& operand : copy.args) operand = copy_chain(operand, dot, block, copies);
    return copies[tile] = graph_.append(block, std::move(copy));
  }

  /// Each branch computes the operand for itself, since only one of them keeps it in memory.
  std::vector<Block> branches(const Node& dot, Node store, Role role) {
    Block thin = {{}, graph_.new_scope()};
    append_sums(dot, store, role, thin);
    Block thick = {{}, graph_.new_scope()};
    std::map<Node*, Node*> copies;
    Node product = dot;
    product.set(role, copy_chain(dot.operand(role), &dot, thick, copies));
    product.attributes = attr::InPlace{};
    store.set(Role::Stored, graph_.append(thick, std::move(product)));
    graph_.append(thick, std::move(store));
    return {thin, thick};
  }

  /// A loop over the few rows, or columns. The operand has the summed axis where they are.
  void append_sums(const Node& dot, Node store, Role role, Block& block) {
    const int few = dot.rank() - (role == Role::Right ? 2 : 1);
    const int many = dot.rank() - (role == Role::Right ? 1 : 2);
    Node* zero = graph_.integer(0);
    Node* one = graph_.integer(1);
    Block body = {{}, graph_.new_scope()};
    Node* index = graph_.add(
        {.op = Op::Index, .dtype = DType::Int64, .args = {zero, dot.shape[few], one}}, body.scope);
    const auto pin = [&](Node node) {
      node.dtype = node.op == Op::Load ? node.dtype : dot.dtype;
      node.where = dot.where;
      return graph_.append(body, std::move(node));
    };

    std::map<Node*, Node*> copies;
    Node* matrix = copy_chain(dot.operand(role), &dot, body, copies);
    Node* other = role == Role::Right ? dot.left() : dot.right();
    Nodes shape = other->shape;
    shape[few] = matrix->shape[few];
    shape[many] = one;
    Node line = whole_access(Op::Load, other, shape, dot.where);
    Node** coordinates = &line.args.end()[-dot.rank()];
    coordinates[many] = std::exchange(coordinates[few], index);
    Node* vector = pin(std::move(line));

    shape = dot.shape;
    shape[few] = matrix->shape[few];
    Node* terms = pin({.op = Op::Mul,
                       .args = {append_cast(body, vector, dot.dtype, dot.where),
                                append_cast(body, matrix, dot.dtype, dot.where)},
                       .shape = shape});
    shape[few] = store.shape[few] = one;
    store.set(Role::Stored, pin({.op = Op::Reduce,
                                 .args = {terms},
                                 .shape = shape,
                                 .attributes = attr::Reduction{Op::Add, {few}}}));
    for (Node*& operand : store.args) {
      const auto* run = operand->find<attr::Ramp>();
      if (run && run->axis == few) operand = add(operand->start(), mul(index, run->step));
    }
    pin(std::move(store));
    graph_.append(block, {.op = Op::For, .args = {index}, .blocks = {body}});
  }

  Graph& graph_;
  WrittenTensors written_;
  int dots_ = 0;
};

}  // namespace

void specialise_thin_dots(Graph& graph, const Layout& layout) {
  ThinDots pass(graph, layout);
  rewrite(graph.body, [&](Node* node, Block& block) { pass.visit(node, block); });
}

}  // namespace tilewright::passes
