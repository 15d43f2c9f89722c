#include "backends/source/spelling.h"

#include <cmath>
#include <limits>

#include "support/text.h"

namespace tilewright::source {
namespace {

using ir::is_half;
using ir::Op;

// The preludes are text, so they cannot read the table of types.
static_assert(detail::kTypes.size() == 10,
              "teach both preludes to load and store the new type, and give it a TW_ code in "
              "cpu/prelude/tensor.h");

/// Types narrower than 32 bits are widened in registers.
std::string_view lane_type(DType dtype) {
  return size_of(dtype) < 4 ? (is_float(dtype) ? "f32" : "i32") : storage_type(dtype);
}

std::string wrapped(const std::string& x, DType dtype) {
  return is_integer(dtype) && size_of(dtype) < 4 ? cat("wrap<", storage_type(dtype), ">(", x, ")")
                                                 : x;
}

std::string as_mask(const std::string& comparison, int lanes) {
  return lanes == 1 ? comparison : cat("convert<i32>(", comparison, ")");
}

std::string converted(const std::string& x, DType to) {
  return cat("convert<", lane_type(to), ">(", x, ")");
}

std::string spell_cast(const std::string& x, DType from, DType to, int lanes) {
  if (to == DType::Bool) return as_mask(x + " != 0", lanes);
  if (from == DType::Bool) return converted(lanes == 1 ? x : x + " & 1", to);
  if (is_half(to)) {
    const bool fits_float = is_float(from) ? from != DType::Float64 : size_of(from) < 4;
    return cat(
        "rounded<", storage_type(to), ">(",
        fits_float ? converted(x, to) : cat("round_to_odd(", converted(x, DType::Float64), ")"),
        ")");
  }
  if (is_float(from) && !is_float(to)) {
    const ir::Range limits = ir::range_of(to);
    return cat("saturate<", lane_type(to), ">(", x, ", ", literal({limits.low}, to), ", ",
               literal({limits.high}, to), ")");
  }
  return wrapped(converted(x, to), to);
}

std::string nan_literal(ir::Scalar value, DType dtype) {
  if (value.integer == ir::Scalar::of(std::numeric_limits<double>::quiet_NaN()).integer)
    return cat("not_a_number<", lane_type(dtype), ">()");
  const DType integer = dtype == DType::Float64 ? DType::Int64 : DType::Int32;
  const ir::Operand operand = {&value};
  ir::Scalar bits;
  ir::evaluate(Op::Bitcast, dtype, integer, &operand, 1, &bits);
  return cat("as<", lane_type(dtype), ">(", literal(bits, integer), ")");
}

}  // namespace

std::string_view storage_type(DType dtype) { return detail::info(dtype).source_name; }

std::string value_type(DType dtype, int lanes) {
  if (lanes > 1) return cat("Vec<", lane_type(dtype), ", ", lanes, ">");
  return dtype == DType::Bool ? "bool" : std::string(lane_type(dtype));
}

std::string literal(ir::Scalar value, DType dtype) {
  if (dtype == DType::Bool) return value.integer ? "true" : "false";
  if (!is_float(dtype)) {
    const std::string digits =
        value.integer == INT64_MIN ? cat(-INT64_MAX, " - 1") : cat(value.integer);
    return cat(lane_type(dtype), "(", digits, ")");
  }
  const char* suffix = dtype == DType::Float64 ? "" : "f";
  const double real = value.real();
  if (std::isnan(real)) return nan_literal(value, arithmetic_type(dtype));
  const std::string magnitude = std::isinf(real)
                                    ? cat("infinity<", lane_type(dtype), ">()")
                                    : ir::to_text(ir::Scalar::of(std::abs(real)), dtype) + suffix;
  return std::signbit(real) ? "(-" + magnitude + ")" : magnitude;
}

std::string spell(Op op, DType from, DType to, const std::vector<std::string>& operands,
                  int lanes) {
  if (op == Op::Cast) return spell_cast(operands[0], from, to, lanes);
  if (op == Op::Bitcast)
    return cat("bitcast<", storage_type(from), ", ", storage_type(to), ">(", operands[0], ")");
  const std::string_view symbol = info(op).symbol;
  const std::string text = !(info(op).flags & ir::kInfix)
                               ? cat(name_of(op), "(", join(operands, ", "), ")")
                           : arity(op) == 1 ? cat(symbol, operands[0])
                                            : cat(operands[0], " ", symbol, " ", operands[1]);
  if (is_comparison(op)) return as_mask(text, lanes);
  return op == Op::Min || op == Op::Max || op == Op::Select ? text : wrapped(text, to);
}

ir::Node* value_to_write(const ir::Node* write) {
  ir::Node* value = write->stored();
  const bool rounds = value->op == Op::Cast && value->floats && is_half(value->dtype) &&
                      value->args[0]->dtype == DType::Float32;
  return rounds ? value->args[0] : value;
}

std::string_view function_for(ir::Update update) {
  switch (update) {
    case ir::Update::Assign: return "write";
    case ir::Update::Add: return "add_to";
    case ir::Update::AtomicAdd: return "atomic_add_to";
    case ir::Update::AtomicMax: return "device::atomic_max";
    case ir::Update::Accumulate:
    case ir::Update::AccumulateTile: break;
  }
  throw InternalError("an accumulation was not lowered");
}

}  // namespace tilewright::source
