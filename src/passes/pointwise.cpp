#include <algorithm>

#include "passes/bounds.h"
#include "passes/merging.h"

namespace tilewright::passes {
namespace {

using namespace ir;

/// Follows the axis that has the extent of one loop's tile through the statements of its body.
class TiledAxis {
 public:
  explicit TiledAxis(Node* index) : index_(index), size_(tile_extent(index)) {}

  bool is_pointwise(const Node* node) const {
    const int own = axis_of(node);
    if (size_->op != Op::Size || own == kIrregular || node->op == Op::Print ||
        node->find<attr::Staged>())
      return false;
    const auto all_operands = [&](auto test) { return std::ranges::all_of(node->args, test); };
    const auto aligned = [&](Node* operand) { return is_aligned(operand, own); };
    switch (node->op) {
      case Op::Load:
      case Op::Store: return is_pointwise_access(node, own);
      case Op::Buffer: return true;
      case Op::Permute: return is_oblivious(node->input());
      case Op::Reshape: return is_oblivious(node->input()) && keeps_axis(node->input(), node);
      case Op::Dot: return is_pointwise_dot(node, own);
      case Op::For:
        return !std::ranges::any_of(node->index()->args,
                                    [&](Node* bound) { return varies_with(bound, index_); });
      case Op::Scan: return node->get<attr::Scan>().axis != own && all_operands(aligned);
      case Op::ArgSort:
      case Op::CumSum: return node->axis() != own && all_operands(aligned);
      case Op::Component:
      case Op::Broadcast:
      case Op::Check:
      case Op::Reduce: return all_operands(aligned);
      default: return (own == kAbsent || is_elementwise(node->op)) && all_operands(aligned);
    }
  }

  bool is_summed_by(const Node* dot) const {
    return axis_of(dot) == kAbsent && is_aligned(dot->left(), dot->rank() - 1) &&
           is_aligned(dot->right(), dot->rank() - 2);
  }

 private:
  static constexpr int kAbsent = -1;
  static constexpr int kIrregular = -2;  ///< Its shape depends on the tile in some other way.

  int axis_of(const Node* node) const {
    int found = kAbsent;
    for (int axis = 0; axis < node->rank(); ++axis) {
      if (!varies_with(node->shape[axis], index_)) continue;
      if (node->shape[axis] != size_ || found != kAbsent) return kIrregular;
      found = axis;
    }
    return found;
  }

  /// Whether an operand's elements would be the same wherever the tiles began and ended.
  bool is_oblivious(Node* operand) const {
    if (!varies_with(operand, index_)) return true;
    return operand->op == Op::Ramp && axis_of(operand) >= 0 &&
           has_slope(operand->start(), index_, operand->get<attr::Ramp>().step);
  }

  /// Whether an operand has the axis at `axis`, or broadcasts along it.
  bool is_aligned(Node* operand, int axis) const {
    if (!is_oblivious(operand)) return false;
    if (operand->rank() == 0 || axis_of(operand) == axis) return true;
    return axis_of(operand) == kAbsent && is_constant(operand->shape[axis], 1);
  }

  bool is_pointwise_access(const Node* access, int own) const {
    Node* memory = access->memory();
    const int held = axis_of(memory);
    const Node* whole = held >= 0 ? access->coordinates()[held] : nullptr;
    if (whole && !(is_unit_ramp(whole) && is_constant(whole->start(), 0) && own >= 0 &&
                   axis_of(whole) == own))
      return false;
    // Otherwise it would count the iterations, or mix the positions in one buffer.
    const bool stores_each_position = whole || (memory->op == Op::Tensor) == (own >= 0);
    if (!is_oblivious(memory) || (access->op == Op::Store && !stores_each_position)) return false;
    for (Node* const& operand : NodeSpan(access->args).subspan(1)) {
      if (!(whole && &operand == &access->coordinates()[held]) && !is_aligned(operand, own))
        return false;
    }
    return true;
  }

  bool is_pointwise_dot(const Node* dot, int own) const {
    const int rows = dot->rank() - 2;
    const int columns = dot->rank() - 1;
    return is_aligned(dot->left(), own == columns ? kAbsent : own) &&
           is_aligned(dot->right(), own == rows ? kAbsent : own) &&
           std::ranges::all_of(dot->operands(Role::Accumulator),
                               [&](Node* total) { return is_aligned(total, own); });
  }

  /// Whether a reshape regroups only the axes on one side of this one.
  bool keeps_axis(const Node* input, const Node* reshape) const {
    if (axis_of(input) < 0 || axis_of(reshape) < 0) return axis_of(input) == axis_of(reshape);
    const Nodes from = long_extents(input->shape);
    const Nodes to = long_extents(reshape->shape);
    const auto a = std::ranges::find(from, size_);
    const auto b = std::ranges::find(to, size_);
    return std::equal(from.begin(), a, to.begin(), b) || std::equal(a, from.end(), b, to.end());
  }

  Node* index_;
  Node* size_;
};

}  // namespace

Node* with_step(const Node* index, Node* step) {
  Node wide = *index;
  wide.set(Role::Step, step);
  return index->graph->add(std::move(wide), index->scope);
}

void replace_index(Node* loop, Node* index, Node* wide) {
  Substitution replace;
  replace.bind(index, wide);
  walk({{loop}}, [&](Node* node) {
    node->args = replace(node->args);
    node->shape = replace(node->shape);
  });
}

bool is_pointwise(const Node* loop, Node* index) {
  const TiledAxis axis(index);
  return !contains(loop->blocks[0], [&](const Node* node) { return !axis.is_pointwise(node); });
}

bool only_sums_products(const Node* loop, const std::vector<int>& users) {
  const TiledAxis axis(loop->index());
  const Nodes& body = loop->blocks[0].nodes;
  const auto adds_a_product = [&](const Node* store) {
    const Node* dot = store->stored();
    if (store->memory()->op != Op::Buffer || store->update() != Update::Assign ||
        dot->op != Op::Dot || dot->operands(Role::Accumulator).empty())
      return false;
    const Node* total = dot->operand(Role::Accumulator);
    const auto uses_buffer = [&](const Node* node) {
      return std::ranges::count(node->args, store->memory()) > 0;
    };
    return total->op == Op::Load && total->memory() == store->memory() &&
           total->scope == store->scope && same_elements(total, store) &&
           is_constant(total->mask(), true) && is_constant(store->mask(), true) &&
           users[total->id] == 1 && users[dot->id] == 1 && axis.is_summed_by(dot) &&
           std::ranges::count_if(body, uses_buffer) == 2 && axis.is_pointwise(store);
  };
  const auto is_added = [&](const Node* dot) {
    return std::ranges::any_of(
        body, [&](const Node* node) { return node->op == Op::Store && node->stored() == dot; });
  };
  return std::ranges::all_of(body, [&](const Node* node) {
    if (node->op == Op::Store) return adds_a_product(node);
    return node->op == Op::Dot ? is_added(node) : !has_effect(node->op) && axis.is_pointwise(node);
  });
}

}  // namespace tilewright::passes
