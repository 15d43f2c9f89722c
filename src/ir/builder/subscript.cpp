#include "ir/builder/subscript.h"

#include <algorithm>

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright::ir {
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
    builder().mismatch("too many indices: ", describe(source), " has ", rank,
                       rank == 1 ? " axis" : " axes", ", not ", used);
  }
  auto place = std::find_if(index.begin(), index.end(), is<Ellipsis>);
  if (place != index.end()) place = index.erase(place);
  index.insert(place, rank - used, all);
  return index;
}

}  // namespace

Node* from_end(Node* position, Node* extent) {
  return constant_value(position).value_or(0) < 0 ? add(position, extent) : position;
}

Subscript::Subscript(Node* source, const Indices& written)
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
    coordinates_[run.axis] = ramp(run.start, shape[run.place], run.step, run.place, rank());
  }
}

Node Subscript::access(Op op, Node* mask) const {
  Nodes args = coordinates_;
  args.insert(args.begin(), {source_, mask});
  return {.op = op,
          .dtype = source_->dtype,
          .args = args,
          .shape = shape,
          .attributes = attr::MemoryAccess{whole_axes_}};
}

Node* Subscript::mask(const std::optional<Tile>& where) {
  if (!where) return builder().graph.boolean(true);
  if (where->dtype() != DType::Bool) {
    builder().mismatch("where= must be boolean, not ", name_of(where->dtype()),
                       "; compare it with 0");
  }
  return fit(node_of(*where), shape, "a mask");
}

void Subscript::add_run(int axis, Node* start, Node* size, int64_t step) {
  if (is_constant(start, 0) && step == 1 && size == extents_[axis]) whole_axes_.push_back(axis);
  if (constant_value(size).value_or(0) > 0) {
    refuse_if_outside(axis, start);
    refuse_if_outside(axis, add(start, mul(add(size, -1), step)));
  }
  runs_.push_back({axis, rank(), start, step});
  shape.push_back(size);
}

void Subscript::add_slice(int axis, const Slice& slice) {
  Node* extent = extents_[axis];
  const auto bound = [&](const std::optional<Tile>& given, Node* otherwise) {
    return given ? from_end(integer_scalar(*given, "the bound of a slice"), extent) : otherwise;
  };
  Graph& graph = builder().graph;
  Node* start = bound(slice.start, slice.step > 0 ? graph.integer(0) : add(extent, -1));
  Node* stop = bound(slice.stop, slice.step > 0 ? extent : graph.integer(-1));
  if (slice.stop && !constant_value(node_of(*slice.stop))) {
    // It would give an empty tile without a word, where NumPy counts from the end.
    Node* zero = graph.integer(0);
    check(either(less_equal(zero, stop), less(add(stop, extent), zero)),
          Message() << "this slice stops at " << stop
                    << ", but only a literal counts from the end; add the axis's size");
  }
  const bool whole = !slice.start && !slice.stop && std::abs(slice.step) == 1;
  add_run(axis, start, whole ? extent : range_length(start, stop, slice.step), slice.step);
}

void Subscript::add_pick(int axis, const Tile& pick) {
  if (!is_integer(pick.dtype())) {
    builder().mismatch("an index must be an integer, not ", name_of(pick.dtype()),
                       is_float(pick.dtype())
                           ? "; divide with // or convert with .to(tw.int64)"
                           : "; select lanes with the where= of tw.load and tw.store");
  }
  Node* position = convert(node_of(pick), DType::Int64);
  if (Access::weak(pick)) position = from_end(position, extents_[axis]);
  refuse_if_outside(axis, position);
  coordinates_[axis] = position;
  if (pick.rank() > 0) gathered_.push_back(axis);
  pick_places_.push_back(rank());
}

// The size of a tensor is the caller's affair, and is checked at the launch.
void Subscript::refuse_if_outside(int axis, const Node* position) const {
  const auto at = constant_value(position);
  const auto extent = constant_value(extents_[axis]);
  if (source_->op != Op::Tensor && !source_->is_staged() && at && extent &&
      (*at < 0 || *at >= *extent)) {
    builder().fail("index ", *at, " is out of range for axis ", axis, " of a tile of shape ",
                   describe(extents_));
  }
}

// Index tiles broadcast together. Their axes go where they stand if they are adjacent, else
// first.
void Subscript::place_gathers() {
  Nodes picks;
  for (const int axis : gathered_) picks.push_back(coordinates_[axis]);
  const Nodes joint = broadcast_together(picks);
  if (joint.empty()) return;
  const int place = pick_places_.front() == pick_places_.back() ? pick_places_.front() : 0;
  shape.insert(shape.begin() + place, joint.begin(), joint.end());
  for (Run& run : runs_) run.place += run.place >= place ? static_cast<int>(joint.size()) : 0;
  for (size_t i = 0; i < picks.size(); ++i) {
    Nodes placed(shape.size(), builder().graph.integer(1));
    std::copy(picks[i]->shape.begin(), picks[i]->shape.end(), placed.begin() + place);
    coordinates_[gathered_[i]] = reshaped(picks[i], placed);
  }
}

}  // namespace tilewright::ir
