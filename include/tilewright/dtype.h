#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tilewright {

/// Element types. Float16 and BFloat16 are for storage: arithmetic on them is Float32.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

namespace detail {

enum class TypeKind : uint8_t { Boolean, Unsigned, Signed, Float };

/// The facts about an element type. The order of DType means nothing.
struct TypeInfo {
  DType dtype;
  std::string_view name;
  TypeKind kind;
  int bytes;
  int digits;        ///< Binary digits of the magnitude, or of a float's significand.
  int max_exponent;  ///< A finite float is below 2^(max_exponent + 1).
  int promotion;     ///< Two types meet in one whose number is at least as high as theirs.
  DType arithmetic;
  std::string_view source_name;  ///< In generated C++ and CUDA.
  int c_code;                    ///< tw_tensor::dtype, in exported kernels. It must never change.
  int dlpack_code;               ///< DLDataType::code.
};

// This is a switch, so that the library does not compile while a type lacks its row.
constexpr TypeInfo type_row(DType t) {
  using enum DType;
  using enum TypeKind;
  // clang-format off
  switch (t) {
    // The columns are the fields of TypeInfo.
    case Bool:     return {t, "bool",     Boolean,  1,  1,    0,  0, Bool,    "b8",   0, 6};
    case UInt8:    return {t, "uint8",    Unsigned, 1,  8,    0,  1, UInt8,   "u8",   1, 1};
    case Int8:     return {t, "int8",     Signed,   1,  7,    0,  1, Int8,    "i8",   2, 0};
    case Int16:    return {t, "int16",    Signed,   2, 15,    0,  2, Int16,   "i16",  3, 0};
    case Int32:    return {t, "int32",    Signed,   4, 31,    0,  3, Int32,   "i32",  4, 0};
    case Int64:    return {t, "int64",    Signed,   8, 63,    0,  4, Int64,   "i64",  5, 0};
    case Float16:  return {t, "float16",  Float,    2, 11,   15,  5, Float32, "f16",  6, 2};
    case BFloat16: return {t, "bfloat16", Float,    2,  8,  127,  5, Float32, "bf16", 7, 4};
    case Float32:  return {t, "float32",  Float,    4, 24,  127,  6, Float32, "f32",  8, 2};
    case Float64:  return {t, "float64",  Float,    8, 53, 1023,  7, Float64, "f64",  9, 2};
  }
  // clang-format on
  return {};
}

constexpr size_t count_types() {
  size_t count = 0;
  while (type_row(static_cast<DType>(count)).bytes > 0) ++count;
  return count;
}

inline constexpr auto kTypes = [] {
  std::array<TypeInfo, count_types()> rows = {};
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = type_row(static_cast<DType>(i));
  return rows;
}();

constexpr const TypeInfo& info(DType dtype) { return kTypes[static_cast<size_t>(dtype)]; }

}  // namespace detail

constexpr bool is_float(DType dtype) { return detail::info(dtype).kind == detail::TypeKind::Float; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }

/// Bytes in one element.
constexpr int size_of(DType dtype) { return detail::info(dtype).bytes; }

/// The name that NumPy and PyTorch use.
constexpr std::string_view name_of(DType dtype) { return detail::info(dtype).name; }

/// The type in which arithmetic on `dtype` is done.
constexpr DType arithmetic_type(DType dtype) { return detail::info(dtype).arithmetic; }

}  // namespace tilewright
