// Loads, stores and copies.

#include "tilewright/memory.h"

#include <algorithm>

#include "ir/builder/subscript.h"
#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "tilewright/staging.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Nodes, ir::Op, ir::Subscript;

namespace {

void update(ir::Update how, const Tensor& tensor, const Indices& index, const Tile& value,
            const std::optional<Tile>& where) {
  builder().refuse_if_shared(node_of(tensor));
  Subscript subscript(node_of(tensor), index);
  DType dtype = tensor.dtype();
  if (how != ir::Update::Assign) {
    if (dtype == DType::Bool || (is_float(value.dtype()) && !is_float(dtype))) {
      builder().mismatch("cannot add ", name_of(value.dtype()), " values to ",
                         ir::describe(node_of(tensor)), ", which is ", name_of(dtype));
    }
    dtype = arithmetic_type(dtype);
  }
  Node* mask = subscript.mask(where);
  Node* stored = ir::fit(ir::convert(node_of(value), dtype), subscript.shape, "a value");
  Node access = subscript.access(Op::Store, mask);
  access.args.push_back(stored);
  access.get<ir::attr::MemoryAccess>().update = how;
  builder().pin(std::move(access));
}

/// Filling the whole of a staged buffer sets its valid extent, along the axes that do not
/// broadcast.
void resize_to_hold(const Tensor& target, const Indices& index, const Nodes& shape,
                    bool broadcasts) {
  Node* buffer = node_of(target);
  const auto is_whole = [](const Index& entry) {
    const auto* slice = std::get_if<Slice>(&entry);
    return std::holds_alternative<Ellipsis>(entry) ||
           (slice && !slice->start && !slice->stop && slice->step == 1);
  };
  if (!buffer->is_staged() || std::ssize(shape) > buffer->rank() ||
      !std::all_of(index.begin(), index.end(), is_whole))
    return;
  Nodes valid = builder().valid_extents(buffer);
  for (size_t i = 0, axis = valid.size() - shape.size(); i < shape.size(); ++i, ++axis) {
    Node* capacity = buffer->shape[axis];
    if ((broadcasts && ir::is_constant(shape[i], 1)) || ir::is_constant(capacity, 1)) continue;
    ir::check(ir::less_equal(shape[i], capacity),
              ir::Message() << shape[i]
                            << cat(" elements along axis ", axis, " do not fit in ",
                                   ir::describe(buffer), ", which holds ")
                            << capacity);
    valid[axis] = shape[i];
  }
  builder().note_valid_extents(buffer, valid);
  valid.insert(valid.begin(), buffer);
  builder().pin({.op = Op::Resize, .args = valid});
}

Tensor buffer_like(const Tile& value) {
  const Node* x = node_of(value);
  return ir::Access::wrap<Tensor>(
      builder().pin({.op = Op::Buffer, .dtype = x->dtype, .shape = x->shape}),
      ir::Access::weak(value));
}

}  // namespace

void FirstIndex::note(const Location& where) { builder().where = where; }

Tile Tile::at(const Indices& index) const {
  Node* x = ir::convert(node_of(*this), ir::settled(ir::type_of(*this)));
  Subscript subscript(x, index);
  if (subscript.takes_everything()) return ir::strong(ir::reshaped(x, subscript.shape));
  return ir::strong(builder().pin(subscript.access(Op::Load, builder().graph.boolean(true))));
}

DType Tensor::dtype() const { return node_->dtype; }
int Tensor::rank() const { return static_cast<int>(ir::extents(node_.get()).size()); }
std::vector<Tile> Tensor::shape() const { return ir::sizes_of(node_of(*this)); }
Tile Tensor::shape(int axis) const { return shape()[ir::checked_axis(axis, rank())]; }

Tile TensorList::size() const { return ir::weak(builder().resolve(node_of(*this))); }

Tensor TensorList::operator[](const Tile& index) const {
  Node* count = node_of(*this);
  const ir::Parameter& list = ir::parameter_of(count);
  Node* position = ir::from_end(ir::integer_scalar(index, "the index of a list"), count);
  ir::check(
      ir::both(ir::less_equal(builder().graph.integer(0), position), ir::less(position, count)),
      ir::Message() << "index " << position << " is out of range for " << list.name
                    << ", a list of length " << count);
  return ir::Access::wrap<Tensor>(
      builder().graph.parameter(Op::Tensor, count->parameter(), position));
}

Part::Part(const Tensor& tensor, const Indices& index)
    : Tile(load(tensor, index)), tensor_(tensor), index_(index) {}

// NOLINTBEGIN(misc-unconventional-assign-operator)
void Part::operator=(const Tile& value) && {
  // This turned out to be a target, so the load that indexing made is withdrawn.
  Nodes& statements = builder().block().nodes;
  const auto made = std::find(statements.rbegin(), statements.rend(), node_.get());
  if (node_->op == Op::Load && made != statements.rend()) statements.erase(made.base() - 1);
  store(tensor_, index_, value);
}

void Part::operator=(const Part& value) && { std::move(*this) = static_cast<const Tile&>(value); }
// NOLINTEND(misc-unconventional-assign-operator)

void Part::operator+=(const Tile& value) && { store(tensor_, index_, *this + value); }
void Part::operator-=(const Tile& value) && { store(tensor_, index_, *this - value); }
void Part::operator*=(const Tile& value) && { store(tensor_, index_, *this * value); }
void Part::operator/=(const Tile& value) && { store(tensor_, index_, *this / value); }

Variable::Variable(const Tile& initial) : Tensor(buffer_like(initial)) { *this = initial; }

Tile Variable::get() const { return ir::Access::wrap<Tile>(node_of(load(*this, {})), weak_); }

Variable& Variable::operator=(const Tile& value) {
  if (is_float(value.dtype()) && !is_float(dtype())) {
    builder().fail("cannot assign ", name_of(value.dtype()), " to a Variable of ", name_of(dtype()),
                   "; give it a floating-point first value");
  }
  store(*this, {}, value);
  return *this;
}

Variable& Variable::operator+=(const Tile& value) { return *this = get() + value; }
Variable& Variable::operator-=(const Tile& value) { return *this = get() - value; }
Variable& Variable::operator*=(const Tile& value) { return *this = get() * value; }
Variable& Variable::operator/=(const Tile& value) { return *this = get() / value; }

Tile load(const Tensor& tensor, const Indices& index, const std::optional<Tile>& where,
          const std::optional<Tile>& other) {
  if (node_of(tensor)->is_staged()) builder().refuse_if_shared(node_of(tensor));
  Subscript subscript(node_of(tensor), index);
  Node* mask = subscript.mask(where);
  Node* loaded = builder().pin(subscript.access(Op::Load, mask));
  if (!where || !other) return ir::strong(loaded);
  if (is_float(other->dtype()) && !is_float(tensor.dtype())) {
    builder().fail("other= is ", name_of(other->dtype()), ", which ", ir::describe(node_of(tensor)),
                   " cannot hold; use tw.where on the loaded tile");
  }
  Node* filler = ir::fit(node_of(other->to(tensor.dtype())), subscript.shape, "other=");
  return ir::strong(ir::elementwise(Op::Select, {mask, loaded, filler}));
}

void store(const Tensor& tensor, const Indices& index, const Tile& value,
           const std::optional<Tile>& where) {
  if (!where) resize_to_hold(tensor, index, node_of(value)->shape, true);
  update(ir::Update::Assign, tensor, index, value, where);
}

void accumulate(const Tensor& tensor, const Indices& index, const Tile& value,
                const std::optional<Tile>& where) {
  const bool parallel = builder().parallel_loop() && node_of(tensor)->op == Op::Tensor;
  if (parallel && node_of(tensor)->scope != 0) {
    builder().fail(
        "accumulate needs the same tensor in every iteration; choose it before the parallel "
        "loop, or use tw.atomic_add");
  }
  update(parallel ? ir::Update::Accumulate : ir::Update::Add, tensor, index, value, where);
}

void copy_async(const View& target, const View& source, const Location& where) {
  builder().where = where;
  Node* to = node_of(target.memory);
  Node* from = node_of(source.memory);
  if (to->is_staged() ? from->op != Op::Tensor : to->op != Op::Tensor || !from->is_staged()) {
    builder().fail(
        "copy_async moves data between a tensor and a scratch or queue buffer, not from ",
        ir::describe(from), " to ", ir::describe(to), "; assign instead");
  }
  if (to->dtype != from->dtype) {
    builder().mismatch("a copy does not convert, but ", ir::describe(from), " is ",
                       name_of(from->dtype), " and ", ir::describe(to), " is ", name_of(to->dtype));
  }
  builder().refuse_if_shared(to->is_staged() ? to : from);
  const Subscript reading(from, source.index);
  resize_to_hold(target.memory, target.index, reading.shape, false);
  const Subscript writing(to, target.index);
  const std::string problem =
      cat("cannot copy shape ", ir::describe(reading.shape), " to ", ir::describe(writing.shape));
  if (reading.gathers() || writing.gathers())
    builder().fail("a view takes spans, slices and integers, but no index tiles");
  if (reading.shape.size() != writing.shape.size()) builder().mismatch(problem);
  for (size_t axis = 0; axis < reading.shape.size(); ++axis)
    ir::equate(reading.shape[axis], writing.shape[axis], problem);

  Node fetch = reading.access(Op::Load, builder().graph.boolean(true));
  Node deliver = writing.access(Op::Store, builder().graph.boolean(true));
  fetch.get<ir::attr::MemoryAccess>().async = deliver.get<ir::attr::MemoryAccess>().async = true;
  deliver.args.push_back(builder().pin(std::move(fetch)));
  builder().pin(std::move(deliver));
}

void atomic_add(const Tensor& tensor, const Indices& index, const Tile& value,
                const std::optional<Tile>& where) {
  update(ir::Update::AtomicAdd, tensor, index, value, where);
}

}  // namespace tilewright
