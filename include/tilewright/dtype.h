#pragma once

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

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  constexpr int kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

/// The name that NumPy and PyTorch use.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                         "int64", "float16", "bfloat16", "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

/// The type in which arithmetic on `dtype` is done.
constexpr DType arithmetic_type(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16 ? DType::Float32 : dtype;
}

}  // namespace tilewright
