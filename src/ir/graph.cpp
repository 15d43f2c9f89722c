#include "ir/graph.h"

#include <algorithm>
#include <unordered_set>

#include "ir/memo.h"
#include "ir/range.h"
#include "support/interrupt.h"
#include "support/stack.h"

namespace tilewright::ir {
namespace {

std::vector<int64_t> key_of(const Node& node) {
  std::vector<int64_t> key = {static_cast<int64_t>(node.op),
                              static_cast<int64_t>(node.dtype),
                              node.value.integer,
                              node.number,
                              std::ssize(node.args),
                              node.rank()};
  for (const Node* arg : node.args) key.push_back(arg->id);
  for (const Node* extent : node.shape) key.push_back(extent->id);
  key.insert(key.end(), node.axes.begin(), node.axes.end());
  return key;
}

}  // namespace

Node* Graph::add(Node node, int scope) {
  node.graph = this;
  node.id = size();
  node.scope = scope;
  node.floats = false;
  node.uniform = node.op == Op::TileSize;
  node.range = infer_range(node);
  node.operations.reset().set(static_cast<size_t>(node.op));
  return &nodes_.emplace_back(std::move(node));
}

Node* Graph::intern(Node node) {
  Node*& known = interned_[key_of(node)];
  if (known) return known;
  Nodes inputs = node.args;
  inputs.insert(inputs.end(), node.shape.begin(), node.shape.end());
  constexpr int kNestScope = 1 << 30;
  int scope = node.op == Op::Axis ? kNestScope + static_cast<int>(node.number) : 0;
  bool uniform = node.op != Op::Axis && node.op != Op::Read && node.op != Op::Ramp;
  for (const Node* input : inputs) {
    scope = std::max(scope, input->scope);
    uniform = uniform && input->uniform;
  }
  known = add(std::move(node), scope);
  known->floats = true;
  known->uniform = uniform;
  for (const Node* input : inputs) known->operations |= input->operations;
  return known;
}

Node* Graph::constant(Scalar value, DType dtype) {
  return intern({.op = Op::Const, .dtype = dtype, .value = value});
}

std::shared_ptr<Graph> Graph::clone() const {
  auto copy = std::make_shared<Graph>(*this);
  copy->memos.clear();
  const auto redirect = [&](Nodes& nodes) {
    for (Node*& node : nodes) node = &copy->nodes_[node->id];
  };
  for (Node& node : copy->nodes_) {
    node.graph = copy.get();
    redirect(node.args);
    redirect(node.shape);
    for (Block& block : node.blocks) redirect(block.nodes);
  }
  for (auto& entry : copy->interned_) entry.second = &copy->nodes_[entry.second->id];
  redirect(copy->body.nodes);
  return copy;
}

std::optional<int64_t> constant_value(const Node* node) {
  if (node->op != Op::Const || is_float(node->dtype)) return std::nullopt;
  return node->value.integer;
}

const Parameter& parameter_of(const Node* tensor) {
  return tensor->graph->parameters[tensor->number];
}

Nodes extents(Node* node) {
  if (node->op != Op::Tensor) return node->shape;
  Graph& graph = *node->graph;
  const Parameter& parameter = parameter_of(node);
  if (parameter.kind == Parameter::Kind::List && !parameter.ragged) {
    // The first tensor speaks for all, which makes their shape known before the launch.
    node = graph.intern({.op = Op::Tensor,
                         .dtype = node->dtype,
                         .args = {graph.integer(0)},
                         .number = node->number});
  }
  Nodes dims;
  for (int axis = 0; axis < parameter.rank; ++axis) {
    dims.push_back(
        graph.intern({.op = Op::Dim, .dtype = DType::Int64, .args = {node}, .number = axis}));
  }
  return dims;
}

void walk(const Block& block, const std::function<void(Node*)>& visit) {
  poll_interrupt();
  if (stack_is_low()) return on_new_stack([&] { return walk(block, visit); });
  for (Node* node : block.nodes) {
    visit(node);
    for (const Block& inner : node->blocks) walk(inner, visit);
  }
}

void walk_while(Node* root, const std::function<bool(Node*)>& enter) {
  poll_interrupt();
  std::unordered_set<Node*> seen = {root};
  Nodes pending = {root};
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (!enter(node) || !node->floats) continue;
    for (const Nodes* inputs : {&node->args, &node->shape}) {
      for (Node* input : *inputs) {
        if (seen.insert(input).second) pending.push_back(input);
      }
    }
  }
}

void walk_expression(Node* root, const std::function<void(Node*)>& visit) {
  walk_while(root, [&](Node* node) {
    visit(node);
    return true;
  });
}

void walk_uses(Node* root, Op op, const std::function<void(Node*)>& visit) {
  if (!root->uses(op)) return;
  walk_while(root, [&](Node* node) {
    if (node->op == op) visit(node);
    return node->uses(op);
  });
}

bool varies_with(const Node* node, const Node* input) {
  if (node == input) return true;
  // A floating node is made after its operands, and in their scope or a deeper one.
  if (!node->floats || node->id < input->id || node->scope < input->scope) return false;
  return memoised(node, input->id, [&] {
    const auto varies = [&](const Node* operand) { return varies_with(operand, input); };
    return std::any_of(node->args.begin(), node->args.end(), varies) ||
           std::any_of(node->shape.begin(), node->shape.end(), varies);
  });
}

bool depends_on(Node* root, const std::function<bool(const Node*)>& wanted) {
  bool found = false;
  walk_expression(root, [&](Node* node) { found = found || wanted(node); });
  return found;
}

bool contains(const Block& block, const std::function<bool(const Node*)>& wanted) {
  bool found = false;
  walk(block, [&](Node* node) { found = found || wanted(node); });
  return found;
}

}  // namespace tilewright::ir
