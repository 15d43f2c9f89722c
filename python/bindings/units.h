#pragma once

// Arguments that take a size, either as a number or as text such as "1MiB".

#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "support/units.h"

namespace tilewright::python {

template <class Number>
using NumberOrText = std::variant<Number, std::string>;

// These parse text, and return a number as it is. The caller checks the range.

inline int64_t to_bytes(const NumberOrText<int64_t>& size, std::string_view name) {
  const auto* const text = std::get_if<std::string>(&size);
  return text ? parse_bytes(*text, name) : std::get<int64_t>(size);
}

inline double to_bandwidth(const NumberOrText<double>& bandwidth, std::string_view name) {
  const auto* const text = std::get_if<std::string>(&bandwidth);
  return text ? parse_bandwidth(*text, name) : std::get<double>(bandwidth);
}

}  // namespace tilewright::python
