// The typing rules of element-wise operations, and the functions that are composed of them.

#include <limits>

#include "ir/builder/typing.h"

namespace tilewright {

using ir::builder, ir::Node, ir::node_of, ir::Op, ir::Takes, ir::Type, ir::type_of;

namespace {

/// `op`, on operands that are first converted to `type`.
Tile make(Op op, Type type, std::initializer_list<Tile> operands) {
  ir::Nodes args;
  for (const Tile& operand : operands) {
    if (info(op).flags & ir::kExact) ir::require_fits(operand, type.dtype);
    args.push_back(ir::convert(node_of(operand), type.dtype));
  }
  return ir::Access::wrap<Tile>(ir::elementwise(op, std::move(args)), type.weak);
}

Type promoted(const Tile& a, const Tile& b) { return ir::promote(type_of(a), type_of(b)); }

/// The type in which an operation computes, given the promoted type of its operands. `symbol` names
/// the operation in errors.
Type operand_type(Type type, Takes takes, std::string_view symbol) {
  if (takes == Takes::Floats) return ir::promote(type, {DType::Float64, true});
  if (is_float(type.dtype) && (takes == Takes::Bits || takes == Takes::Integers)) {
    builder().mismatch(symbol, " needs integers or booleans, not ", name_of(type.dtype),
                       "; put comparisons in parentheses, as in (a < b) & (c < d)");
  }
  if (type.dtype == DType::Bool && (takes == Takes::Numbers || takes == Takes::Integers)) {
    if (type.weak) return {DType::Int64, true};
    builder().fail(symbol,
                   " is not defined on booleans; use & | ^ ~, or convert with .to(tw.int32)");
  }
  return type;
}

Type operand_type(Op op, const Tile& a, const Tile& b) {
  return operand_type(promoted(a, b), info(op).takes, info(op).symbol);
}

Tile unary(Op op, const Tile& x) {
  if (info(op).takes == Takes::OnlyFloats && !is_float(x.dtype())) return x;
  return make(op, operand_type(op, x, x), {x});
}

Tile binary(Op op, const Tile& a, const Tile& b) {
  return make(op, operand_type(op, a, b), {a, b});
}

/// `op`, or on boolean tiles the `logical` operation that PyTorch performs in its place.
Tile numeric_or_logical(Op op, Op logical, const Tile& a, const Tile& b) {
  return binary(promoted(a, b) == Type{DType::Bool, false} ? logical : op, a, b);
}

Tile compare(Op op, const Tile& a, const Tile& b) {
  Type type = promoted(a, b);
  if (type.dtype == DType::Bool) type.dtype = DType::Int32;
  // A Python integer must not wrap into a narrow type just to be compared.
  for (const Tile* side : {&a, &b}) {
    if (is_integer(type.dtype) && !ir::range_of(type.dtype).contains(node_of(*side)->range)) {
      type.dtype = DType::Int64;
    }
  }
  return make(op, type, {a, b});
}

std::optional<double> constant_number(const Tile& x) {
  const Node* node = node_of(x);
  if (node->op != Op::Const) return std::nullopt;
  return ir::convert(node->value(), node->dtype, DType::Float64).real();
}

/// Marks a new minimum or maximum. At a tie with a number, PyTorch's `clamp` differs from those.
Tile as_clamp(const Tile& extreme, const Tile& bound) {
  Node* node = node_of(extreme);
  if (!ir::Access::weak(bound) || !is_float(node->dtype) || node->op == Op::Const) return extreme;
  Node marked = *node;
  marked.attributes = ir::attr::Clamp{};
  node = node->floats ? builder().graph.intern(marked) : builder().graph.redefine(node, marked);
  return ir::Access::wrap<Tile>(node, ir::Access::weak(extreme));
}

Tile shift_right_unsigned(const Tile& x, int count) {
  return (x >> count) & ((int64_t{1} << (64 - count)) - 1);
}

// The output function of SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's constants.
Tile mix_bits(Tile z) {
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

Tile Tile::bitcast(DType dtype) const {
  Node* x = node_of(*this);
  if (size_of(dtype) != size_of(x->dtype)) {
    builder().mismatch("bitcast needs types of one width, but ", name_of(x->dtype), " has ",
                       8 * size_of(x->dtype), " bits and ", name_of(dtype), " has ",
                       8 * size_of(dtype), "; convert with .to() first",
                       x->dtype == DType::Float32 && size_of(dtype) == 2
                           ? ", since arithmetic on 16-bit floats gives float32"
                           : "");
  }
  if (dtype == DType::Bool && x->dtype != dtype)
    builder().mismatch("a bool cannot keep every bit of ", name_of(x->dtype), "; compare with 0");
  if (dtype == x->dtype || (!is_float(dtype) && !is_float(x->dtype))) return to(dtype);
  if (is_float(dtype) && is_float(x->dtype)) return bitcast(DType::Int16).bitcast(dtype);
  if (x->rank() == 0) return ir::strong(ir::bitcast(x, dtype));
  return ir::strong(
      builder().pin({.op = Op::Bitcast, .dtype = dtype, .args = {x}, .shape = x->shape}));
}

Tile operator-(const Tile& x) { return unary(Op::Neg, x); }
Tile operator+(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Add, Op::Or, a, b); }
Tile operator*(const Tile& a, const Tile& b) { return numeric_or_logical(Op::Mul, Op::And, a, b); }
Tile operator-(const Tile& a, const Tile& b) { return binary(Op::Sub, a, b); }
Tile operator/(const Tile& a, const Tile& b) { return binary(Op::Div, a, b); }
Tile operator%(const Tile& a, const Tile& b) { return binary(Op::Mod, a, b); }
Tile floor_divide(const Tile& a, const Tile& b) { return binary(Op::FloorDiv, a, b); }

Tile cdiv(const Tile& a, const Tile& b) {
  const Type type = operand_type(promoted(a, b), Takes::Numbers, "cdiv");
  if (is_float(type.dtype)) return -floor_divide(-a, b);
  // Negating would overflow at the least integer, and has no meaning for uint8.
  return floor_divide(a, b) + (a % b != 0);
}

Tile pow(const Tile& base, const Tile& exponent) {
  const Type type = operand_type(Op::Pow, base, exponent);
  const Tile x = ir::Access::wrap<Tile>(ir::convert(node_of(base), type.dtype), type.weak);
  const std::optional<double> power = constant_number(exponent);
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
    // For a negative exponent Python gives a float, but the type is chosen before the value is
    // known.
    ir::check(node_of(exponent >= 0), ir::Message()
                                          << "an integer has no negative integer power, here "
                                          << node_of(exponent) << "; write the base as a float");
  }
  return make(Op::Pow, type, {x, exponent});
}

Tile operator~(const Tile& x) { return unary(Op::Not, x); }
Tile operator!(const Tile& x) { return make(Op::Not, {DType::Bool, type_of(x).weak}, {x}); }
Tile operator&(const Tile& a, const Tile& b) { return binary(Op::And, a, b); }
Tile operator|(const Tile& a, const Tile& b) { return binary(Op::Or, a, b); }
Tile operator^(const Tile& a, const Tile& b) { return binary(Op::Xor, a, b); }
Tile operator<<(const Tile& a, const Tile& count) { return binary(Op::Shl, a, count); }
Tile operator>>(const Tile& a, const Tile& count) { return binary(Op::Shr, a, count); }

Tile operator==(const Tile& a, const Tile& b) { return compare(Op::Eq, a, b); }
Tile operator!=(const Tile& a, const Tile& b) { return compare(Op::Ne, a, b); }
Tile operator<(const Tile& a, const Tile& b) { return compare(Op::Lt, a, b); }
Tile operator<=(const Tile& a, const Tile& b) { return compare(Op::Le, a, b); }
Tile operator>(const Tile& a, const Tile& b) { return compare(Op::Lt, b, a); }
Tile operator>=(const Tile& a, const Tile& b) { return compare(Op::Le, b, a); }

Tile where(const Tile& condition, const Tile& chosen, const Tile& otherwise) {
  Type type = promoted(chosen, otherwise);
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
  const Tile raised = low ? as_clamp(maximum(x, *low), *low) : x;
  return high ? as_clamp(minimum(raised, *high), *high) : raised;
}

Tile abs(const Tile& x) { return unary(Op::Abs, x); }
Tile rsqrt(const Tile& x) { return 1 / sqrt(x); }

Tile detail::call_function(std::string_view name, const Tile& x) {
  for (const ir::OpInfo& row : ir::op_table::kRows) {
    if (row.name == name) return unary(row.op, x);
  }
  throw InternalError(cat("the table of operations has no function '", name, "'"));
}

Tile logaddexp(const Tile& a, const Tile& b) {
  const Type type = operand_type(promoted(a, b), Takes::Floats, "logaddexp");
  const Tile x = ir::Access::wrap<Tile>(ir::convert(node_of(a), type.dtype), type.weak);
  const Tile y = ir::Access::wrap<Tile>(ir::convert(node_of(b), type.dtype), type.weak);
  // Unlike a maximum and a minimum, one choice for both keeps every derivative right at a tie.
  const Tile rises = x < y;
  const Tile high = where(rises, y, x);
  const Tile low = where(rises, x, y);
  // The difference of two equal infinities would be NaN.
  const Tile equal = (low == high) & (abs(high) == std::numeric_limits<double>::infinity());
  return high + log1p(exp(where(equal, 0, low) - where(equal, 0, high)));
}

Tile random(const Tile& seed, const Tile& index) {
  if (!is_integer(seed.dtype()) || !is_integer(index.dtype())) {
    builder().fail("random needs an integer seed and index, not ", name_of(seed.dtype()), " and ",
                   name_of(index.dtype()));
  }
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15U;
  const Tile stream = mix_bits(seed.to(DType::Int64) + kGolden);
  const Tile word = mix_bits(stream + (index.to(DType::Int64) + 1) * kGolden);
  return shift_right_unsigned(word, 40).to(DType::Int32).to(DType::Float32) * 0x1p-24;
}

}  // namespace tilewright
