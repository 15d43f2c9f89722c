// Reductions, running sums and matrix products.

#include <algorithm>
#include <limits>
#include <numeric>

#include "ir/builder/typing.h"
#include "ir/printer.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Nodes, ir::Op;

namespace {

std::vector<int> sorted_axes(const Axes& axes, int rank) {
  std::vector<int> chosen(axes ? 0 : rank);
  std::iota(chosen.begin(), chosen.end(), 0);
  for (const int axis : axes.value_or(std::vector<int>{}))
    chosen.push_back(ir::checked_axis(axis, rank));
  std::sort(chosen.begin(), chosen.end());
  if (std::adjacent_find(chosen.begin(), chosen.end()) != chosen.end()) {
    builder().fail("an axis is given twice in ", tuple_text(*axes));
  }
  return chosen;
}

/// Drops the axes that a reduction left with extent 1, unless they are to be kept.
Tile squeezed(const Tile& x, const Axes& axes, bool keep) {
  if (keep) return x;
  Nodes shape = node_of(x)->shape;
  const std::vector<int> gone = sorted_axes(axes, x.rank());
  for (auto axis = gone.rbegin(); axis != gone.rend(); ++axis) shape.erase(shape.begin() + *axis);
  return ir::strong(ir::reshaped(node_of(x), shape));
}

Tile reduce(Op combiner, const Tile& tile, const Axes& axes, bool keep) {
  Node* x = node_of(tile);
  const std::vector<int> chosen = sorted_axes(axes, x->rank());
  Nodes shape = x->shape;
  for (const int axis : chosen) shape[axis] = builder().graph.integer(1);
  if (shape != x->shape) {
    x = builder().pin({.op = Op::Reduce,
                       .dtype = x->dtype,
                       .args = {x},
                       .shape = shape,
                       .attributes = ir::attr::Reduction{combiner, chosen}});
  }
  return squeezed(ir::strong(x), axes, keep);
}

Tile as_summand(const Tile& x) {
  return x.to(is_float(x.dtype()) ? arithmetic_type(x.dtype()) : DType::Int64);
}
Tile as_real(const Tile& x) {
  return x.to(x.dtype() == DType::Float64 ? DType::Float64 : DType::Float32);
}

Tile extreme(Op combiner, const Tile& x, const Axes& axes, bool keep) {
  if (x.dtype() != DType::Bool)
    return reduce(combiner, x.to(arithmetic_type(x.dtype())), axes, keep);
  return reduce(combiner, x.to(DType::UInt8), axes, keep) != 0;
}

/// Gives `x` leading axes of extent 1 up to `rank`.
Node* padded(Node* x, int rank) {
  Nodes shape = x->shape;
  shape.insert(shape.begin(), rank - x->rank(), builder().graph.integer(1));
  return ir::reshaped(x, shape);
}

Tile matrix_product(Node* a, Node* b, DType dtype, const std::string& problem) {
  const int rank = std::max(a->rank(), b->rank());
  a = padded(a, rank);
  b = padded(b, rank);
  ir::equate(a->shape[rank - 1], b->shape[rank - 2], problem + ", whose inner sizes must be equal");
  if (!is_float(dtype)) {
    const Tile products =
        ir::strong(a).at({ellipsis, new_axis}) * ir::strong(b).at({ellipsis, new_axis, all, all});
    return sum(products, -2).to(dtype);
  }
  Nodes shape = a->shape;
  shape.back() = b->shape.back();
  for (int axis = 0; axis < rank - 2; ++axis) {
    if (ir::is_constant(shape[axis], 1)) {
      shape[axis] = b->shape[axis];
    } else if (!ir::is_constant(b->shape[axis], 1)) {
      shape[axis] =
          ir::equate(shape[axis], b->shape[axis], problem + ", whose leading sizes must be equal");
    }
  }
  return ir::strong(builder().pin({.op = Op::Dot, .dtype = dtype, .args = {a, b}, .shape = shape}));
}

}  // namespace

Tile sum(const Tile& x, const Axes& axes, bool keep) {
  return reduce(Op::Add, as_summand(x), axes, keep);
}
Tile max(const Tile& x, const Axes& axes, bool keep) { return extreme(Op::Max, x, axes, keep); }
Tile min(const Tile& x, const Axes& axes, bool keep) { return extreme(Op::Min, x, axes, keep); }

Tile mean(const Tile& x, const Axes& axes, bool keep) {
  Tile count = 1;
  for (const int axis : sorted_axes(axes, x.rank())) count = count * x.shape(axis);
  return sum(x, axes, keep) / count;
}

Tile logsumexp(const Tile& x, const Axes& axes, bool keep) {
  const Tile values = as_real(x);
  const Tile highest = stop_gradient(max(values, axes, keepdims));  // it cancels
  // Shifting by an infinity would turn it into NaN.
  const Tile shift = where(abs(highest) == std::numeric_limits<double>::infinity(), 0, highest);
  return squeezed(log(sum(exp(values - shift), axes, keepdims)) + shift, axes, keep);
}

Tile argmax(const Tile& x, std::optional<int> axis, bool keep) {
  if (!axis) return argmax(x.reshape({-1}), 0).reshape(Shape(keep ? x.rank() : 0, 1));
  const int along = ir::checked_axis(*axis, x.rank());
  Node* length = node_of(x)->shape[along];
  const Tile position =
      ir::strong(ir::ramp(builder().graph.integer(0), length, 1, along, x.rank()));
  const Tile largest = (x == max(x, along, keepdims)) | (x != x);  // NOLINT: finds NaN
  const Tile first = min(where(largest, position, INT64_MAX), along, keep);
  return where(first == INT64_MAX, -1, first);
}

Tile cumsum(const Tile& x, std::optional<int> axis) {
  if (!axis) return cumsum(x.reshape({-1}), 0);
  Node* terms = node_of(as_summand(x));
  return ir::strong(
      builder().pin({.op = Op::CumSum,
                     .dtype = terms->dtype,
                     .args = {terms},
                     .shape = terms->shape,
                     .attributes = ir::attr::Axis{ir::checked_axis(*axis, x.rank())}}));
}

Tile dot(const Tile& a, const Tile& b) {
  const std::string problem = cat("dot cannot multiply ", ir::describe(node_of(a)->shape), " by ",
                                  ir::describe(node_of(b)->shape));
  if (a.rank() == 0 || b.rank() == 0) builder().fail(problem, "; multiply by a scalar with *");
  DType dtype = ir::promote(ir::type_of(a), ir::type_of(b)).dtype;
  // Narrow integers accumulate in int32, as 16-bit floats do in float32.
  if (size_of(dtype) < 4) dtype = DType::Int32;
  const bool of_matrices = a.rank() > 1 && b.rank() > 1;
  // A Dot keeps its operands' own types, since a back end may have an instruction for them.
  const Tile left = of_matrices && is_float(dtype) ? a : a.to(dtype);
  const Tile right = of_matrices && is_float(dtype) ? b : b.to(dtype);
  if (of_matrices) return matrix_product(node_of(left), node_of(right), dtype, problem);

  // With a vector nothing is reused, so a streaming reduction beats the blocked product.
  const int inner = b.rank() == 1 ? -1 : -2;
  ir::equate(node_of(a.shape(-1)), node_of(b.shape(inner)),
             problem + ", whose inner sizes must be equal");
  return sum((b.rank() == 1 ? left : left.at({all, new_axis})) * right, inner).to(dtype);
}

}  // namespace tilewright
