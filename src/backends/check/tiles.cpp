#include "backends/check/tiles.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>

#include "support/text.h"

namespace tilewright::check {
namespace {

using ir::Node;
using ir::Op;

/// Calls `use` with a function that combines two elements, without rounding a sum.
template <class Use>
void with_combiner(Op op, DType dtype, Use use) {
  if (!is_float(dtype)) {
    if (op == Op::Add)
      return use([](Scalar a, Scalar b) {
        return Scalar{static_cast<int64_t>(uint64_t{0} + a.integer + b.integer)};
      });
    return use(
        [op](Scalar a, Scalar b) { return (a.integer < b.integer) == (op == Op::Min) ? a : b; });
  }
  if (op == Op::Add) return use([](Scalar a, Scalar b) { return Scalar::of(a.real() + b.real()); });
  if (op == Op::Min)
    return use(
        [](Scalar a, Scalar b) { return a.real() < b.real() || std::isnan(a.real()) ? a : b; });
  use([](Scalar a, Scalar b) { return a.real() > b.real() || std::isnan(a.real()) ? a : b; });
}

void round_sums(Value& sums, DType dtype) {
  if (!is_float(dtype)) return;
  for (Scalar& sum : sums.data) sum = ir::convert(sum, DType::Float64, dtype);
}

void elementwise(const Node* node, Inputs inputs, Value& result) {
  for (Rows row(result.shape); row; ++row) {
    Operand operands[3];
    for (size_t i = 0; i < inputs.size(); ++i) operands[i] = row.of(*inputs[i]);
    ir::evaluate(node->op, node->args.back()->dtype, node->dtype, operands, row.length,
                 &result.data[row.first]);
  }
}

/// Fills each row of `result` from the operand that `source` gives for it.
template <class Source>
void copy_rows(Value& result, Source source) {
  for (Rows row(result.shape); row; ++row) {
    const Operand from = source(row);
    for (int64_t i = 0; i < row.length; ++i) result.data[row.first + i] = from[i];
  }
}

void permute(const Value& x, const std::vector<int>& axes, Value& result) {
  const Extents strides = dense_strides(x.shape);
  copy_rows(result, [&](const Rows& row) {
    const Scalar* first = x.data.data();
    for (size_t axis = 0; axis < axes.size(); ++axis) first += row.at[axis] * strides[axes[axis]];
    return Operand{first, strides[axes.back()]};
  });
}

void reduce(const Node* node, const Value& x, Value& result) {
  std::fill(result.data.begin(), result.data.end(), ir::identity(node->combiner(), node->dtype));
  with_combiner(node->combiner(), node->dtype, [&](auto combine) {
    for (Rows row(x.shape); row; ++row) {
      const Operand target = row.of(result);
      Scalar* totals = &result.data[target.data - result.data.data()];
      const Scalar* terms = &x.data[row.first];
      if (target.stride == 0) {
        *totals = std::accumulate(terms, terms + row.length, *totals, combine);
      } else {
        std::transform(totals, totals + row.length, terms, totals, combine);
      }
    }
  });
  round_sums(result, node->dtype);
}

void running_sum(const Node* node, const Value& x, Value& result) {
  const int64_t stride = dense_strides(x.shape)[node->axis()];
  const int64_t length = x.shape[node->axis()];
  with_combiner(Op::Add, node->dtype, [&](auto add) {
    for (int64_t i = 0; i < std::ssize(x.data); ++i) {
      result.data[i] =
          add(i / stride % length == 0 ? Scalar{} : result.data[i - stride], x.data[i]);
    }
  });
  round_sums(result, node->dtype);
}

void argsort(int axis, const Value& keys, Value& result) {
  if (result.data.empty()) return;
  const int64_t stride = dense_strides(keys.shape)[axis];
  const int64_t length = keys.shape[axis];
  const int64_t kept = result.shape[axis];
  Extents order(length);
  for (int64_t line = 0; line < std::ssize(keys.data) / length; ++line) {
    poll_interrupt(line);
    const auto place = [&](int64_t i, int64_t extent) {
      return (line / stride * extent + i) * stride + line % stride;
    };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return keys.data[place(a, length)].integer < keys.data[place(b, length)].integer;
    });
    for (int64_t i = 0; i < kept; ++i) result.data[place(i, kept)] = {order[i]};
  }
}

/// The start of one matrix of `x`, whose leading axes broadcast to those of `at`.
const Scalar* matrix_at(const Value& x, const Extents& at) {
  int64_t matrix = 0;
  for (size_t axis = 0; axis + 2 < at.size(); ++axis)
    matrix = matrix * x.shape[axis] + (x.shape[axis] == 1 ? 0 : at[axis]);
  return x.data.data() + matrix * x.shape.end()[-2] * x.shape.back();
}

Value converted(Value x, DType from, DType to) {
  if (from == to) return x;
  for (Scalar& element : x.data) element = ir::convert(element, from, to);
  return x;
}

void dot(const Value& a, const Value& b, DType dtype, Value& result) {
  const int64_t depth = a.shape.back();
  std::fill(result.data.begin(), result.data.end(), Scalar{});
  for (Rows row(result.shape); row; ++row) {
    const Scalar* left = matrix_at(a, row.at) + row.at.end()[-2] * depth;
    const Scalar* right = matrix_at(b, row.at);
    Scalar* sums = &result.data[row.first];
    for (int64_t k = 0; k < depth; ++k, right += row.length) {
      poll_interrupt(k);
      const double factor = left[k].real();
      for (int64_t j = 0; j < row.length; ++j)
        sums[j] = Scalar::of(sums[j].real() + factor * right[j].real());
    }
  }
  round_sums(result, dtype);
}

/// Finite is 0, infinite 1, and NaN 2. A result that ranks above its inputs is reported.
int severity(Scalar value, DType dtype) {
  return !is_float(dtype) ? 0 : std::isnan(value.real()) ? 2 : std::isinf(value.real()) ? 1 : 0;
}

}  // namespace

int64_t volume(const Extents& shape) {
  if (std::ranges::count(shape, 0) > 0) return 0;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > ir::kMaxExtent)
      throw std::bad_alloc();
  }
  return count;
}

Extents dense_strides(const Extents& shape) {
  Extents strides(shape.size());
  uint64_t stride = 1;  // may wrap where another axis is empty
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis])
    strides[axis] = static_cast<int64_t>(stride);
  return strides;
}

Extents unflatten(int64_t flat, const Extents& shape) {
  Extents index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

std::string index_text(const Extents& index) {
  return "[" + (index.empty() ? "()" : join(index, ", ")) + "]";
}

int64_t compute_tile(const Node* node, Inputs inputs, Value& result) {
  const Value& x = *inputs[0];
  const int64_t count = std::ssize(result.data);
  switch (node->op) {
    case Op::Ramp:
      for (int64_t i = 0; i < count; ++i) {
        result.data[i] = {static_cast<int64_t>(
            x.data[0].integer + static_cast<uint64_t>(i) * node->get<ir::attr::Ramp>().step)};
      }
      return 0;
    case Op::Broadcast: copy_rows(result, [&](const Rows& row) { return row.of(x); }); return 0;
    case Op::Reshape: result.data = x.data; return 0;
    case Op::Permute: permute(x, node->get<ir::attr::Permutation>().order, result); return 0;
    case Op::Reduce: reduce(node, x, result); return std::ssize(x.data);
    case Op::CumSum: running_sum(node, x, result); return count;
    case Op::ArgSort: argsort(node->axis(), x, result); return std::ssize(x.data);
    case Op::Dot:
      dot(converted(x, node->left()->dtype, node->dtype),
          converted(*inputs[1], node->right()->dtype, node->dtype), node->dtype, result);
      return 2 * count * x.shape.back();
    default: elementwise(node, inputs, result); return is_conversion(node->op) ? 0 : count;
  }
}

std::string find_new_nonfinite(const Node* node, Inputs inputs, const Value& result) {
  const bool is_sum = node->op == Op::CumSum || node->op == Op::Dot ||
                      (node->op == Op::Reduce && node->combiner() == Op::Add);
  if (!is_sum && !is_elementwise(node->op)) return "";
  int worst_term = 0;
  for (size_t k = 0; k < inputs.size() && is_sum; ++k) {
    for (const Scalar term : inputs[k]->data)
      worst_term = std::max(worst_term, severity(term, node->args[k]->dtype));
  }
  for (Rows row(result.shape); row; ++row) {
    for (int64_t i = 0; i < row.length; ++i) {
      const Scalar value = result.data[row.first + i];
      if (severity(value, node->dtype) <= worst_term) continue;
      int cause = 0;
      std::vector<std::string> operands;
      for (size_t k = 0; k < inputs.size() && !is_sum; ++k) {
        cause = std::max(cause, severity(row.of(*inputs[k])[i], node->args[k]->dtype));
        operands.push_back(ir::to_text(row.of(*inputs[k])[i], node->args[k]->dtype));
      }
      if (severity(value, node->dtype) <= cause) continue;
      const std::string_view name = node->op == Op::Cast ? name_of(node->dtype) : name_of(node->op);
      const std::string problem = cat(is_sum ? "a sum" : cat(name, "(", join(operands, ", "), ")"),
                                      " is ", ir::to_text(value, node->dtype));
      if (result.shape.empty()) return problem;
      return cat(problem, ", at element ", index_text(unflatten(row.first + i, result.shape)),
                 " of the tile");
    }
  }
  return "";
}

}  // namespace tilewright::check
