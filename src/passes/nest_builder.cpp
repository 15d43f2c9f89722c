#include "passes/nest_builder.h"

namespace tilewright::passes {

using namespace ir;

Node* NestBuilder::pin(Node node) {
  node.where = where_;
  return graph_.append(*block_, std::move(node));
}

Block NestBuilder::within(const std::function<void()>& fill) {
  Block block = {{}, graph_.new_scope()};
  Block* outer = std::exchange(block_, &block);
  fill();
  block_ = outer;
  return block;
}

Node* NestBuilder::buffer(DType dtype, const Nodes& shape) {
  return pin({.op = Op::Buffer, .dtype = dtype, .shape = shape});
}

Nodes NestBuilder::read(Nodes buffers, const Nodes& at) const {
  for (Node*& buffer : buffers) {
    buffer =
        graph_.intern({.op = Op::Read,
                       .dtype = buffer->dtype,
                       .args = {buffer, graph_.boolean(true), flatten(graph_, at, buffer->shape)}});
  }
  return buffers;
}

std::vector<Node> NestBuilder::write(const Nodes& buffers, const Nodes& at,
                                     const Nodes& values) const {
  std::vector<Node> sinks;
  for (Node* buffer : buffers) {
    sinks.push_back({.op = Op::Write,
                     .dtype = buffer->dtype,
                     .args = {buffer, graph_.boolean(true), flatten(graph_, at, buffer->shape),
                              cast(values[sinks.size()], buffer->dtype)},
                     .attributes = attr::Write{}});
  }
  return sinks;
}

Node* NestBuilder::nest(const Nodes& shape, const Sinks& sinks) {
  Nodes at;
  Nodes extents;
  for (Node* extent : shape) {
    at.push_back(is_constant(extent, 1) ? zero()
                                        : nest_axis(graph_, static_cast<int>(extents.size())));
    if (!is_constant(extent, 1)) extents.push_back(extent);
  }
  // A nest without axes may have only one sink.
  if (extents.empty()) extents = {graph_.integer(1)};
  const Block body = within([&] {
    for (const Node& sink : sinks(at)) pin(sink);
  });
  return pin({.op = Op::Nest, .shape = extents, .blocks = {body}});
}

void NestBuilder::loop(Node* start, Node* stop, int64_t step,
                       const std::function<void(Node*)>& body) {
  Node* index = graph_.add(
      {.op = Op::Index, .dtype = DType::Int64, .args = {start, stop, graph_.integer(step)}},
      graph_.new_scope());
  pin({.op = Op::For, .args = {index}, .blocks = {within([&] { body(index); })}});
}

void NestBuilder::only_if(Node* condition, const std::function<void()>& fill) {
  if (is_constant(condition, false)) return;
  if (is_constant(condition, true)) return fill();
  pin({.op = Op::If, .args = {condition}, .blocks = {within(fill), {}}});
}

}  // namespace tilewright::passes
