#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "ir/builder/typing.h"
#include "passes/bounds.h"
#include "passes/merging.h"

namespace tilewright::passes {
namespace {

using namespace ir;

// Vector code takes the C++ compiler longer. This also bounds the recursion.
constexpr size_t kMostBatched = 256;

class Batching {
 public:
  Batching(Node* index, Node* wide)
      : graph_(*index->graph), index_(index), size_(tile_extent(wide)) {
    at_first_.bind(index, wide);
  }

  /// Finds the values that differ between iterations, and says whether all can be batched.
  bool plan(const Block& body) {
    varying_ = {index_};
    return !contains(
        body, [&](const Node* node) { return !plan(node) || varying_.size() > kMostBatched; });
  }

  /// `outer` holds what has been batched before the block.
  void batch(Block& block, const std::map<std::pair<Node*, int>, Node*>& outer = {}) {
    auto lifted = outer;
    for (Node* node : std::exchange(block.nodes, {})) {
      for (Block& inner : node->blocks) batch(inner, lifted);
      if (varying_.contains(node)) batch(node, {block, lifted, node->where});
      block.nodes.push_back(node);
    }
  }

 private:
  /// Where the tiles that replace scalar arithmetic go.
  struct Place {
    Block& block;
    std::map<std::pair<Node*, int>, Node*>& lifted;
    const Location& where;
  };

  bool varies(Node* value) {
    if (!value->floats || value->scope < index_->scope) return varying_.contains(value);
    bool found = false;
    size_t visited = 0;
    walk_while(value, [&](const Node* node) {
      found |= varying_.contains(node);
      too_large_ |= ++visited > kMostBatched;
      return !too_large_;
    });
    return found;
  }

  bool any_varies(NodeSpan values) {
    return std::ranges::any_of(values, [&](Node* value) { return varies(value); });
  }

  bool plan(const Node* node) {
    if (node->op == Op::Print || node->find<attr::Staged>() || any_varies(node->shape))
      return false;
    if (node->op == Op::For) return !any_varies(node->index()->args);
    // A store that is the same in every iteration might count them.
    if (node->op == Op::Store && node->memory()->op == Op::Tensor &&
        !any_varies(node->coordinates()))
      return false;
    if (node->op != Op::Buffer && !any_varies(node->args)) return !too_large_;
    varying_.insert(node);
    for (Node* operand : node->args) {
      bool chooses_a_tensor = false;
      walk_uses(operand, Op::Tensor, [&](Node* tensor) { chooses_a_tensor |= varies(tensor); });
      if (chooses_a_tensor || (operand->floats && any_varies(operand->shape))) return false;
    }
    const OpKind kind = kind_of(node->op);
    return !too_large_ &&
           (is_elementwise(node->op) || kind == OpKind::Rearrangement || kind == OpKind::Storage ||
            node->op == Op::Reduce || node->op == Op::Check);
  }

  void batch(Node* node, const Place& place) {
    const int rank = node->rank();
    const bool is_access = node->op == Op::Load || node->op == Op::Store;
    const bool has_batched_memory = is_access && varies(node->memory());
    for (Node*& operand : node->args) {
      const bool is_memory = is_access && &operand == node->args.data();
      if (is_memory && !has_batched_memory) continue;
      const bool keeps_own_rank = is_memory || node->op == Op::Reshape;
      const int own_rank = operand->rank() - varying_.contains(operand) * (operand != index_);
      operand = lift(operand, keeps_own_rank ? own_rank : rank, place);
    }
    if (has_batched_memory)
      node->prepend(Role::Coordinate, ramp(graph_.integer(0), size_, 1, 0, rank + 1));
    node->shape.insert(node->shape.begin(), size_);
    if (node->op == Op::Reduce) {
      for (int& axis : node->get<attr::Reduction>().axes) ++axis;
    } else if (node->op == Op::Permute) {
      std::vector<int>& order = node->get<attr::Permutation>().order;
      for (int& axis : order) ++axis;
      order.insert(order.begin(), 0);
    }
  }

  /// `value` as an operand of a node that had `rank` axes, and now has one more.
  Node* lift(Node* value, int rank, const Place& place) {
    const bool varying = varies(value);
    if (value->rank() == (varying ? rank + 1 : 0) && !(varying && value->floats)) return value;
    Node*& known = place.lifted[{value, rank}];
    if (known) return known;
    Nodes shape(rank + 1, graph_.integer(1));
    const auto pin = [&](Op op, const Nodes& args) {
      if (varying) shape[0] = size_;
      return graph_.append(
          place.block,
          {.op = op, .dtype = value->dtype, .args = args, .shape = shape, .where = place.where});
    };
    if (const auto* run = value->find<attr::Ramp>()) {
      Node* length = shape[run->axis + 1] = value->shape[run->axis];
      if (!varying) return known = ramp(value->start(), length, run->step, run->axis + 1, rank + 1);
      Node* start = lift(value->start(), rank, place);
      Node* steps = ramp(graph_.integer(0), length, run->step, run->axis + 1, rank + 1);
      return known = is_constant(length, 1) ? start : pin(Op::Add, {start, steps});
    }
    if (!value->floats && value != index_) {
      if (!varying) std::ranges::copy(value->shape, shape.begin() + 1);
      return known = pin(Op::Reshape, {value});
    }
    if (const std::optional<int64_t> step = step_of(value))
      return known = ramp(at_first_(value), size_, *step, 0, rank + 1);
    Nodes args = value->args;
    for (Node*& operand : args) operand = lift(operand, rank, place);
    return known = pin(value->op, args);
  }

  /// How much a scalar grows from each iteration to the next, if that is a constant.
  std::optional<int64_t> step_of(Node* value) {
    bool uses_data = false;
    walk_while(value, [&](const Node* node) {
      return !(uses_data |= node != index_ && varying_.contains(node));
    });
    const Node* rate = uses_data ? nullptr : slope(value, index_);
    return rate ? constant_value(rate) : std::nullopt;
  }

  Graph& graph_;
  Node* index_;
  Node* size_;
  Substitution at_first_;
  std::unordered_set<const Node*> varying_;  ///< The index, and pinned nodes.
  bool too_large_ = false;
};

}  // namespace

bool batch_iterations(Node* loop, Node* index, Node* wide) {
  Batching batching(index, wide);
  if (!batching.plan(loop->blocks[0])) return false;
  batching.batch(loop->blocks[0]);
  return true;
}

}  // namespace tilewright::passes
