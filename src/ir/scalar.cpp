#include "ir/scalar.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Rounds to the nearest value of a float type, with ties to even.
double round_to(double x, DType dtype) {
  if (dtype == DType::Float64 || x == 0 || !std::isfinite(x)) return x;
  if (dtype == DType::Float32) return static_cast<float>(x);
  const detail::TypeInfo& type = detail::info(dtype);
  const int last_place = std::max(std::ilogb(x), 1 - type.max_exponent) - type.digits + 1;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place);
  return std::ilogb(rounded) <= type.max_exponent ? rounded : std::copysign(kInfinity, x);
}

/// The one value within `limits` that has the same low bits as `x`.
int64_t wrap_to(uint64_t x, Range limits) {
  const auto low = static_cast<uint64_t>(limits.low);
  return static_cast<int64_t>(((x - low) & (limits.high - low)) + low);
}

int64_t saturate_to(double x, DType dtype) {
  const Range limits = range_of(dtype);
  if (std::isnan(x)) return 0;
  if (x <= static_cast<double>(limits.low)) return limits.low;
  return x >= static_cast<double>(limits.high) ? limits.high : static_cast<int64_t>(x);
}

template <class Real>
Real real_mod(Real a, Real b) {
  const Real rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(Real{0}, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// Dividing after removing the remainder keeps a == b * (a // b) + a % b, as in Python.
template <class Real>
Real real_floordiv(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = std::fmod(a, b);
  const Real quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (quotient == 0) return std::copysign(Real{0}, a / b);
  const Real whole = std::floor(quotient);
  return quotient - whole > Real{0.5} ? whole + 1 : whole;
}

uint64_t integer_floordiv(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return static_cast<uint64_t>(a) * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

uint64_t integer_pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto factor = static_cast<uint64_t>(base);
  for (auto rest = static_cast<uint64_t>(exponent); rest != 0; rest >>= 1, factor *= factor) {
    if (rest & 1) result *= factor;
  }
  return result;
}

// Float32 is computed in double and then rounded. A double has more than twice the digits of a
// float, so rounding twice is harmless.
void evaluate_real(Op op, DType dtype, Operand a, Operand b, int64_t count, Scalar* results) {
  const bool single = dtype == DType::Float32;
  const auto each = [&](auto f) {
    for (int64_t i = 0; i < count; ++i) {
      const auto result = f(a[i].real(), b[i].real());
      if constexpr (std::is_same_v<decltype(result), const bool>) {
        results[i] = {result};
      } else {
        results[i] = Scalar::of(single ? static_cast<float>(result) : result);
      }
    }
  };
  using R = double;
  // The checker spends much of its time on exp, which is faster in single precision.
  if (op == Op::Exp && single) return each([](R x, R) { return std::exp(static_cast<float>(x)); });
  if (const auto function = info(op).evaluate) return each([&](R x, R) { return function(x); });
  switch (op) {
    case Op::Neg: return each([](R x, R) { return -x; });
    case Op::Abs: return each([](R x, R) { return std::abs(x); });
    case Op::Add: return each([](R x, R y) { return x + y; });
    case Op::Sub: return each([](R x, R y) { return x - y; });
    case Op::Mul: return each([](R x, R y) { return x * y; });
    case Op::Div: return each([](R x, R y) { return x / y; });
    case Op::FloorDiv:
      return each(
          [&](R x, R y) { return single ? real_floordiv<float>(x, y) : real_floordiv(x, y); });
    case Op::Mod: return each(real_mod<R>);
    case Op::Pow: return each([](R x, R y) { return std::pow(x, y); });
    case Op::Min: return each([](R x, R y) { return y < x || std::isnan(y) ? y : x; });
    case Op::Max: return each([](R x, R y) { return y > x || std::isnan(y) ? y : x; });
    case Op::Eq: return each([](R x, R y) { return x == y; });
    case Op::Ne: return each([](R x, R y) { return x != y; });
    case Op::Lt: return each([](R x, R y) { return x < y; });
    case Op::Le: return each([](R x, R y) { return x <= y; });
    default: throw InternalError(cat(name_of(op), " of floats"));
  }
}

void evaluate_integer(Op op, DType dtype, Operand a, Operand b, int64_t count, Scalar* results) {
  const Range limits = range_of(dtype);
  const auto each = [&](auto f) {
    for (int64_t i = 0; i < count; ++i)
      results[i] = {wrap_to(f(a[i].integer, b[i].integer), limits)};
  };
  using I = int64_t;
  using U = uint64_t;  // overflow wraps
  switch (op) {
    case Op::Neg: return each([](U x, U) { return -x; });
    case Op::Abs: return each([](I x, I) { return x < 0 ? -static_cast<U>(x) : x; });
    case Op::Not: return each([](U x, U) { return ~x; });
    case Op::Add: return each([](U x, U y) { return x + y; });
    case Op::Sub: return each([](U x, U y) { return x - y; });
    case Op::Mul: return each([](U x, U y) { return x * y; });
    case Op::FloorDiv: return each(integer_floordiv);
    case Op::Mod: return each([](I x, I y) { return y == 0 ? 0 : x - integer_floordiv(x, y) * y; });
    case Op::Pow: return each(integer_pow);
    case Op::Min: return each([](I x, I y) { return std::min(x, y); });
    case Op::Max: return each([](I x, I y) { return std::max(x, y); });
    case Op::And: return each([](U x, U y) { return x & y; });
    case Op::Or: return each([](U x, U y) { return x | y; });
    case Op::Xor: return each([](U x, U y) { return x ^ y; });
    case Op::Shl: return each([](U x, U y) { return y < 64 ? x << y : 0; });
    case Op::Shr: return each([](I x, U y) { return x >> std::min<U>(y, 63); });
    case Op::Eq: return each([](I x, I y) { return x == y; });
    case Op::Ne: return each([](I x, I y) { return x != y; });
    case Op::Lt: return each([](I x, I y) { return x < y; });
    case Op::Le: return each([](I x, I y) { return x <= y; });
    default: throw InternalError(cat(name_of(op), " of integers"));
  }
}

template <class T>
T read_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write_as(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

// The processor's conversions would make a signalling NaN quiet, so a NaN's bits are moved by hand.

constexpr int kDoubleFraction = 52;

int fraction_bits(DType dtype) { return detail::info(dtype).digits - 1; }

/// `value`, which was decoded from `bits`, with the fraction of those if it is NaN.
Scalar with_payload(double value, uint64_t bits, DType dtype) {
  if (!std::isnan(value)) return Scalar::of(value);
  const uint64_t sign = bits >> (8 * size_of(dtype) - 1) << 63;
  const uint64_t fraction = bits << (64 - fraction_bits(dtype)) >> (64 - kDoubleFraction);
  return {static_cast<int64_t>(sign | std::bit_cast<uint64_t>(kInfinity) | fraction)};
}

uint32_t encode_nan(Scalar value, DType dtype) {
  const int kept = fraction_bits(dtype);
  const uint32_t sign = 1U << (8 * size_of(dtype) - 1);
  const uint32_t fraction = value.integer >> (kDoubleFraction - kept) & ((1U << kept) - 1);
  const uint32_t exponent = (sign - 1) >> kept << kept;
  return (value.integer < 0 ? sign : 0) | exponent | (fraction ? fraction : 1U << (kept - 1));
}

uint16_t encode_float16(double x) {
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isinf(x)) return sign | 0x7C00;
  // The leading 1 of a normal number carries into the exponent's field.
  const int exponent = x == 0 ? -14 : std::max(std::ilogb(x), -14);
  return sign |
         (((exponent + 14) << 10) + static_cast<int>(std::ldexp(std::abs(x), 10 - exponent)));
}

double decode_float16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double magnitude = std::ldexp(exponent ? fraction + 1024 : fraction, std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction ? std::numeric_limits<double>::quiet_NaN() : kInfinity;
  return bits >> 15 ? -magnitude : magnitude;
}

}  // namespace

void evaluate(Op op, DType from, DType to, const Operand* operands, int64_t count,
              Scalar* results) {
  const Operand first = operands[0];
  const Operand last = operands[arity(op) - 1];
  if (op == Op::Select) {
    for (int64_t i = 0; i < count; ++i) results[i] = first[i].integer ? operands[1][i] : last[i];
  } else if (op == Op::Cast) {
    for (int64_t i = 0; i < count; ++i) results[i] = convert(first[i], from, to);
  } else if (op == Op::Bitcast) {
    for (int64_t i = 0; i < count; ++i) {
      char bytes[sizeof(Scalar)];
      write_element(bytes, from, first[i]);
      results[i] = read_element(bytes, to);
    }
  } else if (is_float(from)) {
    evaluate_real(op, from, first, last, count, results);
  } else {
    evaluate_integer(op, to, first, last, count, results);
  }
}

Scalar convert(Scalar value, DType from, DType to) {
  if (is_float(from)) {
    if (to == DType::Bool) return {value.real() != 0};
    return is_float(to) ? Scalar::of(round_to(value.real(), to))
                        : Scalar{saturate_to(value.real(), to)};
  }
  if (to == DType::Bool) return {value.integer != 0};
  if (to == DType::Float32) return Scalar::of(static_cast<float>(value.integer));
  return is_float(to) ? Scalar::of(round_to(static_cast<double>(value.integer), to))
                      : Scalar{wrap_to(value.integer, range_of(to))};
}

Scalar identity(Op combiner, DType dtype) {
  if (combiner == Op::Add) return {0};
  if (is_float(dtype)) return Scalar::of(combiner == Op::Max ? -kInfinity : kInfinity);
  return {combiner == Op::Max ? range_of(dtype).low : range_of(dtype).high};
}

Scalar read_element(const void* address, DType dtype) {
  switch (dtype) {
    case DType::Bool: return {read_as<uint8_t>(address) != 0};
    case DType::UInt8: return {read_as<uint8_t>(address)};
    case DType::Int8: return {read_as<int8_t>(address)};
    case DType::Int16: return {read_as<int16_t>(address)};
    case DType::Int32: return {read_as<int32_t>(address)};
    case DType::Int64: return {read_as<int64_t>(address)};
    case DType::Float16: {
      const auto bits = read_as<uint16_t>(address);
      return with_payload(decode_float16(bits), bits, dtype);
    }
    case DType::BFloat16: {
      const uint32_t bits = read_as<uint16_t>(address);
      return with_payload(std::bit_cast<float>(bits << 16), bits, dtype);
    }
    case DType::Float32:
      return with_payload(read_as<float>(address), read_as<uint32_t>(address), dtype);
    case DType::Float64: return Scalar::of(read_as<double>(address));
  }
  throw InternalError("unknown element type");
}

void write_element(void* address, DType dtype, Scalar value) {
  if (is_float(dtype) && dtype != DType::Float64 && std::isnan(value.real())) {
    const uint32_t bits = encode_nan(value, dtype);
    return is_half(dtype) ? write_as<uint16_t>(address, bits) : write_as(address, bits);
  }
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8:
    case DType::Int8: return write_as<uint8_t>(address, value.integer);
    case DType::Int16: return write_as<uint16_t>(address, value.integer);
    case DType::Int32: return write_as<uint32_t>(address, value.integer);
    case DType::Int64:
    case DType::Float64: return write_as(address, value.integer);
    case DType::Float16: return write_as(address, encode_float16(value.real()));
    case DType::BFloat16:
      return write_as<uint16_t>(address,
                                std::bit_cast<uint32_t>(static_cast<float>(value.real())) >> 16);
    case DType::Float32: return write_as<float>(address, value.real());
  }
}

std::string to_text(Scalar value, DType dtype) {
  if (dtype == DType::Bool) return value.integer ? "True" : "False";
  if (!is_float(dtype)) return std::to_string(value.integer);
  if (std::isnan(value.real())) return "nan";
  char digits[32];
  char* end = dtype == DType::Float64
                  ? std::to_chars(digits, std::end(digits), value.real()).ptr
                  : std::to_chars(digits, std::end(digits), static_cast<float>(value.real())).ptr;
  const std::string text(digits, end);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

static_assert(std::ranges::all_of(detail::kTypes,
                                  [](const auto& type) { return type.digits < 64; }),
              "a Scalar and a Range hold integers as int64");

Range range_of(DType dtype) {
  const detail::TypeInfo& type = detail::info(dtype);
  if (is_float(dtype)) return {};
  const int64_t high = INT64_MAX >> (63 - type.digits);
  return {type.kind == detail::TypeKind::Signed ? -high - 1 : 0, high};
}

}  // namespace tilewright::ir
