// Subscripts, loads and stores.

#include "tilewright/memory.h"

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"
#include "tilewright/staging.h"

namespace tilewright {

using ir::builder;
using ir::Node;
using ir::node_of;
using ir::Nodes;
using ir::Op;

namespace {

template <class Kind>
bool is(const Index& index) {
  return std::holds_alternative<Kind>(index);
}

/// `index` with its ellipsis, written or implied, spelled out as slices.
Indices spelled_out(Indices index, const Node* source, int rank) {
  const auto ellipses = std::count_if(index.begin(), index.end(), is<Ellipsis>);
  const auto used =
      std::ssize(index) - ellipses - std::count_if(index.begin(), index.end(), is<NewAxis>);
  if (ellipses > 1) builder().fail("a subscript can hold only one ...");
  if (used > rank) {
    builder().mismatch("too many indices: ", ir::describe(source), " has ", rank,
                       rank == 1 ? " axis" : " axes", ", not ", used);
  }
  auto place = std::find_if(index.begin(), index.end(), is<Ellipsis>);
  if (place != index.end()) place = index.erase(place);
  index.insert(place, rank - used, all);
  return index;
}

/// Counts a literal negative position from the end. One that is computed stays as it is.
Node* from_end(Node* position, Node* extent) {
  return ir::constant_value(position).value_or(0) < 0 ? ir::add(position, extent) : position;
}

/// Where a subscript points, by NumPy's rules, as the operands of a Load or a Store.
class Subscript {
 public:
  Subscript(Node* source, const Indices& written)
      : source_(source), extents_(builder().valid_extents(source)) {
    coordinates_.resize(extents_.size());
    int axis = 0;
    for (const Index& index : spelled_out(written, source, static_cast<int>(extents_.size()))) {
      if (is<NewAxis>(index)) {
        shape.push_back(builder().graph.integer(1));
      } else if (const auto* span = std::get_if<Span>(&index)) {
        add_run(axis++, node_of(span->start()), node_of(span->size()), 1);
      } else if (const auto* slice = std::get_if<Slice>(&index)) {
        add_slice(axis++, *slice);
      } else {
        add_pick(axis++, std::get<Tile>(index));
      }
    }
    place_gathers();
    if (shape.size() > kMaxRank) builder().fail("a tile has at most ", kMaxRank, " axes");
    for (const Run& run : runs_) {
      coordinates_[run.axis] = ir::ramp(run.start, shape[run.place], run.step, run.place, rank());
    }
  }

  /// Whether it only adds axes of extent 1.
  bool takes_everything() const { return whole_axes_.size() == extents_.size(); }

  bool gathers() const { return !gathered_.empty(); }

  Node access(Op op, Node* mask) const {
    Nodes args = coordinates_;
    args.insert(args.begin(), {source_, mask});
    return {.op = op, .dtype = source_->dtype, .args = args, .shape = shape, .axes = whole_axes_};
  }

  Node* mask(const std::optional<Tile>& where) {
    if (!where) return builder().graph.boolean(true);
    if (where->dtype() != DType::Bool) {
      builder().mismatch("where= must be boolean, not ", name_of(where->dtype()),
                         "; compare it with 0");
    }
    return ir::fit(node_of(*where), shape, "a mask");
  }

  Nodes shape;

 private:
  struct Run {
    int axis;
    int place;
    Node* start;
    int64_t step;
  };

  int rank() const { return static_cast<int>(shape.size()); }

  void add_run(int axis, Node* start, Node* size, int64_t step) {
    if (ir::is_constant(start, 0) && step == 1 && size == extents_[axis])
      whole_axes_.push_back(axis);
    if (ir::constant_value(size).value_or(0) > 0) {
      refuse_if_outside(axis, start);
      refuse_if_outside(axis, ir::add(start, ir::mul(ir::add(size, -1), step)));
    }
    runs_.push_back({axis, rank(), start, step});
    shape.push_back(size);
  }

  void add_slice(int axis, const Slice& slice) {
    Node* extent = extents_[axis];
    const auto bound = [&](const std::optional<Tile>& given, Node* otherwise) {
      return given ? from_end(ir::integer_scalar(*given, "the bound of a slice"), extent)
                   : otherwise;
    };
    ir::Graph& graph = builder().graph;
    Node* start = bound(slice.start, slice.step > 0 ? graph.integer(0) : ir::add(extent, -1));
    Node* stop = bound(slice.stop, slice.step > 0 ? extent : graph.integer(-1));
    if (slice.stop && !ir::constant_value(node_of(*slice.stop))) {
      // It would give an empty tile without a word, where NumPy counts from the end.
      Node* zero = graph.integer(0);
      ir::check(ir::either(ir::less_equal(zero, stop), ir::less(ir::add(stop, extent), zero)),
                ir::Message() << "this slice stops at " << stop
                              << ", but only a literal counts from the end; add the axis's size");
    }
    const bool whole = !slice.start && !slice.stop && std::abs(slice.step) == 1;
    add_run(axis, start, whole ? extent : ir::range_length(start, stop, slice.step), slice.step);
  }

  void add_pick(int axis, const Tile& pick) {
    if (!is_integer(pick.dtype())) {
      builder().mismatch("an index must be an integer, not ", name_of(pick.dtype()),
                         is_float(pick.dtype())
                             ? "; divide with // or convert with .to(tw.int64)"
                             : "; select lanes with the where= of tw.load and tw.store");
    }
    Node* position = ir::convert(node_of(pick), DType::Int64);
    if (ir::Access::weak(pick)) position = from_end(position, extents_[axis]);
    refuse_if_outside(axis, position);
    coordinates_[axis] = position;
    if (pick.rank() > 0) gathered_.push_back(axis);
    pick_places_.push_back(rank());
  }

  // The size of a tensor is the caller's affair, and is checked at the launch.
  void refuse_if_outside(int axis, const Node* position) const {
    const auto at = ir::constant_value(position);
    const auto extent = ir::constant_value(extents_[axis]);
    if (source_->op != Op::Tensor && !source_->is_staged() && at && extent &&
        (*at < 0 || *at >= *extent)) {
      builder().fail("index ", *at, " is out of range for axis ", axis, " of a tile of shape ",
                     ir::describe(extents_));
    }
  }

  // Index tiles broadcast together. Their axes go where they stand if they are adjacent, else
  // first.
  void place_gathers() {
    Nodes picks;
    for (const int axis : gathered_) picks.push_back(coordinates_[axis]);
    const Nodes joint = ir::broadcast_together(picks);
    if (joint.empty()) return;
    const int place = pick_places_.front() == pick_places_.back() ? pick_places_.front() : 0;
    shape.insert(shape.begin() + place, joint.begin(), joint.end());
    for (Run& run : runs_) run.place += run.place >= place ? static_cast<int>(joint.size()) : 0;
    for (size_t i = 0; i < picks.size(); ++i) {
      Nodes placed(shape.size(), builder().graph.integer(1));
      std::copy(picks[i]->shape.begin(), picks[i]->shape.end(), placed.begin() + place);
      coordinates_[gathered_[i]] = ir::reshaped(picks[i], placed);
    }
  }

  Node* source_;
  Nodes extents_;
  Nodes coordinates_;
  std::vector<Run> runs_;
  std::vector<int> gathered_;
  std::vector<int> pick_places_;
  std::vector<int> whole_axes_;
};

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
  access.update = how;
  builder().pin(std::move(access));
}

/// Filling the whole of a staged buffer sets its valid extent, along the axes that do not
/// broadcast.
void resize_to_hold(const Tensor& target, const Indices& index, const Nodes& shape,
                    bool broadcasts) {
  Node* buffer = node_of(target);
  const auto is_whole = [](const Index& entry) {
    const auto* slice = std::get_if<Slice>(&entry);
    return is<Ellipsis>(entry) || (slice && !slice->start && !slice->stop && slice->step == 1);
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
  Node* position = from_end(ir::integer_scalar(index, "the index of a list"), count);
  ir::check(
      ir::both(ir::less_equal(builder().graph.integer(0), position), ir::less(position, count)),
      ir::Message() << "index " << position << " is out of range for " << list.name
                    << ", a list of length " << count);
  return ir::Access::wrap<Tensor>(builder().graph.intern(
      {.op = Op::Tensor, .dtype = list.dtype, .args = {position}, .number = count->number}));
}

Part::Part(const Tensor& tensor, const Indices& index)
    : Tile(load(tensor, index)), tensor_(tensor), index_(index) {}

// NOLINTBEGIN(misc-unconventional-assign-operator)
void Part::operator=(const Tile& value) && {
  // This turned out to be a target, so the load that indexing made is withdrawn.
  if (node_->op == Op::Load) std::erase(builder().block().nodes, node_.get());
  store(tensor_, index_, value);
}

void Part::operator=(const Part& value) && { std::move(*this) = static_cast<const Tile&>(value); }
// NOLINTEND(misc-unconventional-assign-operator)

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
Variable& Variable::operator*=(const Tile& value) { return *this = get() * value; }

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
  fetch.number = deliver.number = 1;
  deliver.args.push_back(builder().pin(std::move(fetch)));
  builder().pin(std::move(deliver));
}

void atomic_add(const Tensor& tensor, const Indices& index, const Tile& value,
                const std::optional<Tile>& where) {
  update(ir::Update::AtomicAdd, tensor, index, value, where);
}

}  // namespace tilewright
