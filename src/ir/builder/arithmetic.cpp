// Element-wise operations: their types, and those that are made of others.

#include <cmath>
#include <limits>

#include "ir/builder/typing.h"

namespace tilewright {

using ir::builder;
using ir::Node;
using ir::node_of;
using ir::Op;
using ir::Type;
using ir::type_of;

namespace {

Tile make(Op op, Type type, std::initializer_list<Tile> operands) {
  // Wrapping an operand of the others gives what wrapping their result would.
  const bool needs_exact = op == Op::FloorDiv || op == Op::Mod || op == Op::Pow || op == Op::Min ||
                           op == Op::Max || op == Op::Shl || op == Op::Shr;
  ir::Nodes args;
  for (const Tile& operand : operands) {
    if (needs_exact) ir::require_fits(operand, type.dtype);
    args.push_back(ir::convert(node_of(operand), type.dtype));
  }
  return ir::Access::wrap<Tile>(ir::elementwise(op, std::move(args)), type.weak);
}

Type meet(const Tile& a, const Tile& b) { return ir::promote(type_of(a), type_of(b)); }

Type as_float(Type type) { return ir::promote(type, {DType::Float64, true}); }

Type numeric(Type type, const char* spelling) {
  if (type.dtype != DType::Bool) return type;
  if (type.weak) return {DType::Int64, true};
  builder().fail(spelling,
                 " is not defined on booleans; use & | ^ ~, or convert with .to(tw.int32)");
}

Type bits(Type type, const char* spelling) {
  if (is_float(type.dtype)) {
    builder().mismatch(spelling, " needs integers or booleans, not ", name_of(type.dtype),
                       "; put comparisons in parentheses, as in (a < b) & (c < d)");
  }
  return type;
}

Tile real_function(Op op, const Tile& x) { return make(op, as_float(type_of(x)), {x}); }

/// `op`, or on boolean tiles the `logical` operation that PyTorch takes it for.
Tile numeric_or_logical(Op op, Op logical, const Tile& a, const Tile& b) {
  const Type type = meet(a, b);
  if (type.dtype == DType::Bool && !type.weak) return make(logical, type, {a, b});
  return make(op, numeric(type, ""), {a, b});
}

Tile compare(Op op, const Tile& a, const Tile& b) {
  Type type = meet(a, b);
  if (type.dtype == DType::Bool) type.dtype = DType::Int32;
  // A Python integer must not wrap into a narrow type just to be compared.
  for (const Tile* side : {&a, &b}) {
    if (is_integer(type.dtype) && !ir::range_of(type.dtype).contains(node_of(*side)->range)) {
      type.dtype = DType::Int64;
    }
  }
  return make(op, type, {a, b});
}

std::optional<double> number_in(const Tile& x) {
  const Node* node = node_of(x);
  if (node->op != Op::Const) return std::nullopt;
  return ir::convert(node->value, node->dtype, DType::Float64).real();
}

Tile shift_right_unsigned(const Tile& x, int count) {
  return (x >> count) & ((int64_t{1} << (64 - count)) - 1);
}

// The output function of SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's constants.
Tile scramble(Tile z) {
  z = (z ^ shift_right_unsigned(z, 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ shift_right_unsigned(z, 27)) * 0x94D049BB133111EBU;
  return z ^ shift_right_unsigned(z, 31);
}

}  // namespace

Tile Tile::integer_literal(int64_t value, bool boolean) {
  return ir::weak(builder().graph.constant({value}, boolean ? DType::Bool : DType::Int64));
}

Tile Tile::real_literal(double value) {
  return ir::weak(builder().graph.constant(ir::Scalar::of(value), DType::Float64));
}

DType Tile::dtype() const { return node_->dtype; }
Tile Tile::to(DType dtype) const { return ir::strong(ir::convert(node_of(*this), dtype)); }

Tile operator-(const Tile& x) { return make(Op::Neg, numeric(meet(x, x), "-"), {x}); }
Tile operator+(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Add, Op::Or, a, b); }
Tile operator*(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Mul, Op::And, a, b); }
Tile operator-(const Tile& a, const Tile& b) {
  return make(Op::Sub, numeric(meet(a, b), "-"), {a, b});
}
Tile operator/(const Tile& a, const Tile& b) { return make(Op::Div, as_float(meet(a, b)), {a, b}); }
Tile operator%(const Tile& a, const Tile& b) {
  return make(Op::Mod, numeric(meet(a, b), "%"), {a, b});
}

Tile floor_divide(const Tile& a, const Tile& b) {
  return make(Op::FloorDiv, numeric(meet(a, b), "//"), {a, b});
}

Tile cdiv(const Tile& a, const Tile& b) {
  const Type type = numeric(meet(a, b), "cdiv");
  if (is_float(type.dtype)) return -floor_divide(-a, b);
  // Negating would overflow at the least integer, and has no meaning for uint8.
  return floor_divide(a, b) + (a % b != 0);
}

Tile pow(const Tile& base, const Tile& exponent) {
  const Type type = numeric(meet(base, exponent), "**");
  const Tile x = ir::Access::wrap<Tile>(ir::convert(node_of(base), type.dtype), type.weak);
  const std::optional<double> power = number_in(exponent);
  if (power == 1) return x;
  if (power == 2) return x * x;
  if (power == 3) return x * x * x;
  if (power == 4) return (x * x) * (x * x);
  if (is_float(type.dtype)) {
    if (power == 0.5) return sqrt(x);
    if (power == -0.5) return rsqrt(x);
    if (power == -1) return 1 / x;
    if (power == -2) return 1 / (x * x);
  } else if (power && *power < 0) {
    builder().fail("an integer has no negative integer power; write the exponent as a float");
  } else if (type.weak) {
    // Python would give a float, and the type cannot wait for the value.
    ir::check(node_of(exponent >= 0), ir::Message()
                                          << "an integer has no negative integer power, here "
                                          << node_of(exponent) << "; write the base as a float");
  }
  return make(Op::Pow, type, {x, exponent});
}

Tile operator~(const Tile& x) { return make(Op::Not, bits(type_of(x), "~"), {x}); }
Tile operator!(const Tile& x) { return make(Op::Not, {DType::Bool, type_of(x).weak}, {x}); }
Tile operator&(const Tile& a, const Tile& b) {
  return make(Op::And, bits(meet(a, b), "&"), {a, b});
}
Tile operator|(const Tile& a, const Tile& b) { return make(Op::Or, bits(meet(a, b), "|"), {a, b}); }
Tile operator^(const Tile& a, const Tile& b) {
  return make(Op::Xor, bits(meet(a, b), "^"), {a, b});
}

Tile operator<<(const Tile& a, const Tile& count) {
  return make(Op::Shl, numeric(bits(meet(a, count), "<<"), "<<"), {a, count});
}

Tile operator>>(const Tile& a, const Tile& count) {
  return make(Op::Shr, numeric(bits(meet(a, count), ">>"), ">>"), {a, count});
}

Tile operator==(const Tile& a, const Tile& b) { return compare(Op::Eq, a, b); }
Tile operator!=(const Tile& a, const Tile& b) { return compare(Op::Ne, a, b); }
Tile operator<(const Tile& a, const Tile& b) { return compare(Op::Lt, a, b); }
Tile operator<=(const Tile& a, const Tile& b) { return compare(Op::Le, a, b); }
Tile operator>(const Tile& a, const Tile& b) { return compare(Op::Lt, b, a); }
Tile operator>=(const Tile& a, const Tile& b) { return compare(Op::Le, b, a); }

Tile where(const Tile& condition, const Tile& chosen, const Tile& otherwise) {
  Type type = meet(chosen, otherwise);
  if (condition.rank() > 0) type = {ir::settled(type), false};
  ir::require_fits(chosen, type.dtype);
  ir::require_fits(otherwise, type.dtype);
  Node* result = ir::elementwise(Op::Select, {ir::convert(node_of(condition), DType::Bool),
                                              ir::convert(node_of(chosen), type.dtype),
                                              ir::convert(node_of(otherwise), type.dtype)});
  return ir::Access::wrap<Tile>(result, type.weak);
}

Tile minimum(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Min, Op::And, a, b); }
Tile maximum(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Max, Op::Or, a, b); }

Tile clamp(const Tile& x, const std::optional<Tile>& low, const std::optional<Tile>& high) {
  const Tile raised = low ? maximum(x, *low) : x;
  return high ? minimum(raised, *high) : raised;
}

Tile abs(const Tile& x) { return make(Op::Abs, numeric(meet(x, x), "abs"), {x}); }
Tile floor(const Tile& x) { return is_float(x.dtype()) ? real_function(Op::Floor, x) : x; }
Tile sqrt(const Tile& x) { return real_function(Op::Sqrt, x); }
Tile rsqrt(const Tile& x) { return 1 / sqrt(x); }
Tile exp(const Tile& x) { return real_function(Op::Exp, x); }
Tile log(const Tile& x) { return real_function(Op::Log, x); }
Tile log1p(const Tile& x) { return real_function(Op::Log1p, x); }
Tile tanh(const Tile& x) { return real_function(Op::Tanh, x); }
Tile sigmoid(const Tile& x) { return real_function(Op::Sigmoid, x); }
Tile erf(const Tile& x) { return real_function(Op::Erf, x); }
Tile sin(const Tile& x) { return real_function(Op::Sin, x); }
Tile cos(const Tile& x) { return real_function(Op::Cos, x); }

Tile logaddexp(const Tile& a, const Tile& b) {
  const Type type = as_float(meet(a, b));
  const Tile high = make(Op::Max, type, {a, b});
  const Tile low = make(Op::Min, type, {a, b});
  // The difference of two equal infinities would be NaN.
  const Tile equal = low == high;
  return high + log1p(exp(where(equal, 0, low) - where(equal, 0, high)));
}

Tile random(const Tile& seed, const Tile& index) {
  if (!is_integer(seed.dtype()) || !is_integer(index.dtype())) {
    builder().fail("random needs an integer seed and index, not ", name_of(seed.dtype()), " and ",
                   name_of(index.dtype()));
  }
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15U;
  const Tile stream = scramble(seed.to(DType::Int64) + kGolden);
  const Tile word = scramble(stream + (index.to(DType::Int64) + 1) * kGolden);
  return shift_right_unsigned(word, 40).to(DType::Int32).to(DType::Float32) * 0x1p-24;
}

}  // namespace tilewright
