#include "ir/builder/typing.h"

#include <algorithm>

#include "ir/printer.h"

namespace tilewright::ir {
namespace {

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

/// The lowest type that both promote to. It holds every integer of both, so uint8 and int8 meet in
/// int16.
DType common_type(DType a, DType b) {
  const auto accepts = [](const detail::TypeInfo& type, DType operand) {
    return type.promotion >= detail::info(operand).promotion &&
           range_of(type.dtype).contains(range_of(operand));
  };
  const detail::TypeInfo* lowest = &detail::info(DType::Float64);
  for (const detail::TypeInfo& type : detail::kTypes) {
    if (type.promotion < lowest->promotion && accepts(type, a) && accepts(type, b)) lowest = &type;
  }
  return lowest->dtype;
}

/// Counts a scalar operation against the kernel's size limit. Equal scalars are one node, which
/// keeps the first source line that computes it, for the checker's messages.
Node* with_location(Node* scalar) {
  if (!is_elementwise(scalar->op)) return scalar;
  builder().count_operation();
  if (scalar->where.file.empty()) scalar->where = builder().where;
  return scalar;
}

Node* with_rank(Node* x, int rank) {
  if (x->rank() == 0 || x->rank() == rank) return x;
  Nodes shape(rank - x->rank(), builder().graph.integer(1));
  shape.insert(shape.end(), x->shape.begin(), x->shape.end());
  return reshaped(x, shape);
}

}  // namespace

DType settled(Type type) { return type.weak && is_float(type.dtype) ? DType::Float32 : type.dtype; }

Type promote(Type a, Type b) {
  if (a.weak != b.weak) {
    if (a.weak) std::swap(a, b);
    return {arithmetic_type(category(b.dtype) > category(a.dtype) ? settled(b) : a.dtype), false};
  }
  return {arithmetic_type(common_type(a.dtype, b.dtype)), a.weak};
}

Node* convert(Node* x, DType dtype) {
  if (x->dtype == dtype) return x;
  if (x->rank() == 0) return with_location(cast(x, dtype));
  return builder().pin({.op = Op::Cast, .dtype = dtype, .args = {x}, .shape = x->shape});
}

void require_fits(const Tile& x, DType dtype) {
  if (!Access::weak(x) || !is_integer(x.dtype()) || !is_integer(dtype)) return;
  Node* value = node_of(x);
  const Range limits = range_of(dtype);
  if (limits.contains(value->range)) return;
  Node* fits = both(less_equal(value->graph->integer(limits.low), value),
                    less_equal(value, value->graph->integer(limits.high)));
  const std::string problem =
      cat(" does not fit in ", name_of(dtype), "; widen the tile that it meets with .to(tw.int64)");
  if (is_constant(fits, false)) builder().fail(describe(value), problem);
  check(fits, Message() << value << problem);
}

Node* elementwise(Op op, Nodes args) {
  Nodes shape = broadcast_together(args);
  if (shape.empty()) return with_location(compute(op, args));
  const DType dtype = is_comparison(op) ? DType::Bool : args.back()->dtype;
  return builder().pin(
      {.op = op, .dtype = dtype, .args = std::move(args), .shape = std::move(shape)});
}

Node* equate(Node* a, Node* b, const std::string& problem) {
  Builder& in = builder();
  a = in.resolve(a);
  b = in.resolve(b);
  if (a == b) return a;
  Node* same = compute(Op::Eq, {a, b});
  if (is_constant(same, false))
    in.fail(problem, ": ", describe(a), " and ", describe(b), " differ");
  const auto name = [](Message& message, Node* extent) -> Message& {
    return extent->op == Op::Const ? message << extent
                                   : message << describe(extent) << " = " << extent;
  };
  Message message;
  name(name(message << problem << ": ", a) << " but ", b);
  check(same, message);
  if (b->op == Op::Const || (a->op == Op::Dim && b->range.high < a->range.high)) std::swap(a, b);
  // Tiles whose extents are one node can share a nest.
  const bool says_no_more = b->op == Op::Dim || (b->uniform && b->range.contains(a->range));
  if (says_no_more && a->uniform && !varies_with(a, b)) in.learn(b, a);
  return a;
}

Nodes broadcast_together(Nodes& args) {
  Nodes shape;
  for (const Node* arg : args) {
    const std::string problem = cat(
        "shapes ", describe(shape), " and ", describe(arg->shape),
        " do not broadcast (only an axis known to be 1 does: add one with None or keepdims=True)");
    if (arg->shape.size() > shape.size()) {
      shape.insert(shape.begin(), arg->shape.size() - shape.size(), builder().graph.integer(1));
    }
    auto joint = shape.end() - arg->rank();
    for (Node* extent : arg->shape) {
      if (is_constant(*joint, 1)) {
        *joint = extent;
      } else if (!is_constant(extent, 1)) {
        *joint = equate(*joint, extent, problem);
      }
      ++joint;
    }
  }
  for (Node*& arg : args) arg = with_rank(arg, static_cast<int>(shape.size()));
  return shape;
}

Node* fit(Node* x, Nodes& shape, const std::string& role) {
  const std::string problem =
      cat(role, " of shape ", describe(x->shape), " does not fit ", describe(shape));
  Nodes trimmed = x->shape;
  while (trimmed.size() > shape.size()) {
    if (!is_constant(trimmed.front(), 1)) builder().mismatch(problem, ": it has too many axes");
    trimmed.erase(trimmed.begin());
  }
  x = with_rank(reshaped(x, trimmed), static_cast<int>(shape.size()));
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!is_constant(x->shape[axis], 1)) shape[axis] = equate(x->shape[axis], shape[axis], problem);
  }
  return x;
}

Node* reshaped(Node* x, const Nodes& shape) {
  if (x->shape == shape) return x;
  return builder().pin({.op = Op::Reshape, .dtype = x->dtype, .args = {x}, .shape = shape});
}

Node* integer_scalar(const Tile& x, const std::string& role) {
  Node* node = node_of(x);
  if (node->rank() != 0 || !is_integer(node->dtype)) {
    builder().mismatch(
        role, " must be an integer scalar, not ", describe_type(node),
        is_float(node->dtype) ? "; divide with // or convert with .to(tw.int64)" : "");
  }
  return cast(node, DType::Int64);
}

Node* truth(const Tile& x) {
  Node* node = node_of(x);
  if (node->rank() != 0) {
    builder().fail("a condition must be a scalar, not ", describe_type(node),
                   "; choose between elements with tw.where, and combine tiles with & | ~");
  }
  return cast(node, DType::Bool);
}

Nodes extents_of(const Shape& shape) {
  if (shape.size() > kMaxRank) builder().fail("a tile has at most ", kMaxRank, " axes");
  Nodes sizes;
  for (const Extent& extent : shape) {
    Node* size = integer_scalar(extent, "an extent");
    Node* valid = less_equal(builder().graph.integer(0), size);
    if (is_constant(valid, false)) builder().fail("the extent ", describe(size), " is negative");
    check(valid, Message() << "the extent " << size << " is negative");
    sizes.push_back(max(size, int64_t{0}));
  }
  return sizes;
}

std::vector<Tile> sizes_of(Node* node) {
  std::vector<Tile> sizes;
  for (Node* extent : builder().valid_extents(node)) sizes.push_back(weak(extent));
  return sizes;
}

int checked_axis(int axis, int rank) {
  if (axis < -rank || axis >= rank)
    builder().mismatch("there is no axis ", axis, " among ", rank, " axes");
  return axis < 0 ? axis + rank : axis;
}

Node* ramp(Node* start, Node* size, int64_t step, int axis, int rank) {
  Graph& graph = *start->graph;
  Nodes shape(rank, graph.integer(1));
  shape[axis] = size;
  return graph.intern({.op = Op::Ramp,
                       .dtype = DType::Int64,
                       .args = {start},
                       .shape = std::move(shape),
                       .attributes = attr::Ramp{axis, step}});
}

Node whole_access(Op op, Node* memory, const Nodes& shape, const Location& where) {
  Graph& graph = *memory->graph;
  Nodes args = {memory, graph.boolean(true)};
  attr::MemoryAccess access;
  const auto rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < rank; ++axis) {
    args.push_back(ramp(graph.integer(0), shape[axis], 1, axis, rank));
    access.whole_axes.push_back(axis);
  }
  return {.op = op,
          .dtype = memory->dtype,
          .args = args,
          .shape = shape,
          .attributes = access,
          .where = where};
}

Node* range_length(Node* start, Node* stop, int64_t step) {
  if (step == 0 || step < -kMaxExtent || step > kMaxExtent) {
    builder().fail("a step must be non-zero and at most 2**48, not ", step);
  }
  Node* distance = max(step > 0 ? sub(stop, start) : sub(start, stop), int64_t{0});
  return max(ceildiv(distance, start->graph->integer(std::abs(step))), int64_t{0});
}

}  // namespace tilewright::ir
