// Scratch, queues, and the loop that gives each core a share.

#include "tilewright/staging.h"

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Op;

namespace {

constexpr int64_t kDeepestQueue = 64;

Node* use_queue(const Queue& queue, const Location& where) {
  builder().where = where;
  builder().refuse_if_shared(node_of(queue));
  return node_of(queue);
}

Tensor take(Op op, Node* queue) {
  return ir::Access::wrap<Tensor>(
      builder().pin({.op = op, .dtype = queue->dtype, .args = {queue}, .shape = queue->shape}));
}

void give(Op op, const Node* queue, const Tensor& buffer) {
  Node* slot = node_of(buffer);
  if (slot->op == Op::Scratch || !slot->is_staged() || slot->queue() != queue) {
    builder().fail("cannot ", name_of(op), " ", ir::describe(slot),
                   " here; a buffer goes back to the queue that it came from");
  }
  builder().pin({.op = op, .args = {slot}});
}

}  // namespace

void split(const Tile& length, const Tile& align, const Tile& cores,
           const std::function<void(Span)>& body, const Location& where) {
  builder().where = where;
  const Tile unit = ir::weak(ir::integer_scalar(align, "align"));
  const Tile count = ir::weak(ir::integer_scalar(cores, "cores"));
  require((unit > 0) & (count > 0),
          {"split needs a positive align and cores, not ", unit, " and ", count}, where);
  const Tile units = cdiv(ir::weak(ir::integer_scalar(length, "a length")), maximum(unit, 1));
  tiles({length, maximum(cdiv(units, maximum(count, 1)), 1) * unit}, body, where);
}

Tensor scratch(const Shape& shape, DType dtype, const Location& where) {
  builder().where = where;
  Node* buffer = builder().pin({.op = Op::Scratch, .dtype = dtype, .shape = ir::extents_of(shape)});
  builder().note_valid_extents(buffer, buffer->shape);
  return ir::Access::wrap<Tensor>(buffer);
}

Queue::Queue(const Shape& shape, DType dtype, int64_t depth, const Location& where) {
  builder().where = where;
  if (depth < 1 || depth > kDeepestQueue)
    builder().fail("the depth of a queue is 1 to ", kDeepestQueue, ", not ", depth);
  Node* queue = builder().pin({.op = Op::Queue,
                               .dtype = dtype,
                               .shape = ir::extents_of(shape),
                               .attributes = ir::attr::Queue{depth}});
  static_cast<Handle&>(*this) = ir::strong(queue);
}

Tensor Queue::acquire(const Location& where) const {
  const Tensor buffer = take(Op::Acquire, use_queue(*this, where));
  builder().note_valid_extents(node_of(buffer), node_->shape);
  return buffer;
}

Tensor Queue::pop(const Location& where) const { return take(Op::Pop, use_queue(*this, where)); }

void Queue::push(const Tensor& buffer, const Location& where) const {
  give(Op::Push, use_queue(*this, where), buffer);
}

void Queue::release(const Tensor& buffer, const Location& where) const {
  give(Op::Release, use_queue(*this, where), buffer);
}

void barrier(const Location& where) {
  builder().where = where;
  builder().pin({.op = Op::Barrier});
}

}  // namespace tilewright
