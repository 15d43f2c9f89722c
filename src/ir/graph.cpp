#include "ir/graph.h"

#include <algorithm>
#include <bit>
#include <unordered_set>
#include <utility>

#include "ir/memo.h"

#include "support/interrupt.h"
#include "support/stack.h"

namespace tilewright::ir {
namespace {

size_t hash_of(const Node& node) {
  size_t hash = static_cast<size_t>(node.op);
  const auto mix = [&](size_t part) { hash = std::rotl(hash * 0x9E3779B97F4A7C15U, 29) + part; };
  for (const Node* arg : node.args) mix(arg->id);
  for (const Node* extent : node.shape) mix(extent->id);
  // Other attributes tell few nodes apart.
  if (const auto* constant = node.find<attr::Constant>()) mix(constant->value.integer);
  if (const auto* parameter = node.find<attr::Parameter>()) mix(parameter->position);
  if (const auto* ramp = node.find<attr::Ramp>()) mix(ramp->step);
  return hash;
}

bool same_value(const Node& a, const Node& b) {
  return a.op == b.op && a.dtype == b.dtype && a.args == b.args && a.shape == b.shape &&
         a.attributes == b.attributes;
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

Node* Graph::append(Block& block, Node node) {
  return block.nodes.emplace_back(add(std::move(node), block.scope));
}

Node* Graph::redefine(Node* old, Node node) {
  old->op = node.op;
  old->args = std::move(node.args);
  old->attributes = std::move(node.attributes);
  old->operations.reset().set(static_cast<size_t>(old->op));
  return old;
}

Node* Graph::intern(Node node) {
  const size_t hash = hash_of(node);
  for (auto [entry, end] = interned_.equal_range(hash); entry != end; ++entry) {
    if (same_value(nodes_[entry->second], node)) return &nodes_[entry->second];
  }
  Nodes inputs = node.args;
  inputs.insert(inputs.end(), node.shape.begin(), node.shape.end());
  constexpr int kNestScope = 1 << 30;
  int scope = node.op == Op::Axis ? kNestScope + node.axis() : 0;
  bool uniform = node.op != Op::Axis && node.op != Op::Read && node.op != Op::Ramp &&
                 node.op != Op::Element && node.op != Op::SecondRun;
  for (const Node* input : inputs) {
    scope = std::max(scope, input->scope);
    uniform = uniform && input->uniform;
  }
  Node* known = add(std::move(node), scope);
  interned_.emplace(hash, known->id);
  known->floats = true;
  known->uniform = uniform;
  for (const Node* input : inputs) known->operations |= input->operations;
  return known;
}

Node* Graph::constant(Scalar value, DType dtype) {
  return intern({.op = Op::Const, .dtype = dtype, .attributes = attr::Constant{value}});
}

Node* Graph::parameter(Op op, int position, Node* member) {
  return intern({.op = op,
                 .dtype = op == Op::Count ? DType::Int64 : parameters[position].dtype,
                 .args = member ? Nodes{member} : Nodes{},
                 .attributes = attr::Parameter{position}});
}

int Graph::add_output(Parameter parameter, Output output) {
  parameters.push_back(std::move(parameter));
  outputs.push_back(std::move(output));
  return static_cast<int>(parameters.size()) - 1;
}

Node* Graph::along_axis(Op op, Node* tensor, int axis) {
  return intern(
      {.op = op, .dtype = DType::Int64, .args = {tensor}, .attributes = attr::Axis{axis}});
}

void Graph::narrow_ranges() {
  for (Node& node : nodes_) {
    if (node.floats) node.range.narrow_to(infer_range(node));
  }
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
    redirect(node.results);
    for (Block& block : node.blocks) {
      redirect(block.nodes);
      redirect(block.parameters);
    }
  }
  redirect(copy->body.nodes);
  for (Output& output : copy->outputs) redirect(output.shape);
  return copy;
}

std::optional<int64_t> constant_value(const Node* node) {
  if (node->op != Op::Const || is_float(node->dtype)) return std::nullopt;
  return node->value().integer;
}

const Parameter& parameter_of(const Node* tensor) {
  return tensor->graph->parameters[tensor->parameter()];
}

Nodes extents(Node* node) {
  if (node->op != Op::Tensor) return node->shape;
  Graph& graph = *node->graph;
  const Parameter& parameter = parameter_of(node);
  if (const Output* output = graph.output_at(node->parameter())) {
    if (parameter.kind != Parameter::Kind::List) return output->shape;
    return extents(graph.parameter(Op::Tensor, output->like, node->member()));
  }
  if (parameter.kind == Parameter::Kind::List && !parameter.ragged) {
    // The first tensor speaks for all, which makes their shape known before the launch.
    node = graph.parameter(Op::Tensor, node->parameter(), graph.integer(0));
  }
  Nodes dims;
  for (int axis = 0; axis < parameter.rank; ++axis)
    dims.push_back(graph.along_axis(Op::Dim, node, axis));
  return dims;
}

bool has_half_bitcast(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return node.op == Op::Bitcast && size_of(node.dtype) == 2;
  });
}

Nodes terminators_of(const Node* owner) {
  Nodes found;
  for (std::vector<const Node*> pending = {owner}; !pending.empty();) {
    const Node* parent = pending.back();
    pending.pop_back();
    for (const Block& block : parent->blocks) {
      for (Node* node : block.nodes) {
        if (node->op == Op::Yield ? parent == owner : is_terminator(node->op) && is_loop(owner->op))
          found.push_back(node);
        if (node->op == Op::If && is_loop(owner->op)) pending.push_back(node);
      }
    }
  }
  return found;
}

void walk(const Block& block, const std::function<void(Node*)>& visit) {
  poll_interrupt();
  if (stack_is_low()) return on_new_stack([&] { return walk(block, visit); });
  for (Node* node : block.nodes) {
    visit(node);
    for (const Block& inner : node->blocks) walk(inner, visit);
  }
}

void rewrite(Block& block, const std::function<void(Node*, Block&)>& visit) {
  for (Node* node : std::exchange(block.nodes, {})) {
    for (Block& inner : node->blocks) rewrite(inner, visit);
    visit(node, block);
    block.nodes.push_back(node);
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

void walk_uses(Node* root, Op op, const std::function<void(Node*)>& visit) {
  if (!root->uses(op)) return;
  walk_while(root, [&](Node* node) {
    if (node->op == op) visit(node);
    return node->uses(op);
  });
}

std::vector<int> count_users(const Graph& graph) {
  std::vector<int> users(graph.size());
  walk(graph.body, [&](const Node* node) {
    for (const Node* operand : node->args) ++users[operand->id];
  });
  return users;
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

bool contains(const Block& block, const std::function<bool(const Node*)>& wanted) {
  bool found = false;
  walk(block, [&](Node* node) { found = found || wanted(node); });
  return found;
}

}  // namespace tilewright::ir
