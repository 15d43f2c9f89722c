#include "support/units.h"

#include <cmath>
#include <iomanip>
#include <optional>
#include <sstream>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

constexpr std::string_view kPrefixes = "kmgtp";
constexpr double kMostBytes = 0x1p62;

/// The bytes in one `unit`, which is in lower case.
std::optional<double> bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t prefix = kPrefixes.find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string_view rest = unit.substr(1);
  if (rest == "b") return std::pow(1000, prefix + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024, prefix + 1);
  return std::nullopt;
}

std::optional<int64_t> read_size(std::string_view text) {
  std::string plain;
  for (const char letter : text) {
    if (letter != '_') plain += std::tolower(letter, std::locale::classic());
  }
  // The unit is split off first, since some libraries take the "b" of "512b" for a digit.
  const size_t split = std::min(plain.find_first_not_of(" \t\n0123456789.e+"), plain.size());
  std::istringstream words(plain.insert(split, " "));
  words.imbue(std::locale::classic());
  double number = 0;
  std::string unit, surplus;
  if (!(words >> number)) return std::nullopt;
  words >> unit >> surplus;
  const std::optional<double> scale = bytes_in(unit);
  if (!scale || !surplus.empty() || std::signbit(number) || number * *scale > kMostBytes) {
    return std::nullopt;
  }
  if (*scale == 1 && number != std::floor(number)) return std::nullopt;  // "0.5" means a share
  return std::llround(number * *scale);
}

}  // namespace

int64_t parse_bytes(std::string_view text, std::string_view name) {
  if (const std::optional<int64_t> bytes = read_size(text)) return *bytes;
  throw ArgumentError(cat(name, " is ", std::quoted(text),
                          R"(; give a whole number of bytes, or a size such as "2GB", "1.5 GiB")",
                          R"( or "512m")"));
}

double parse_bandwidth(std::string_view text, std::string_view name) {
  if (text.ends_with("/s")) text.remove_suffix(2);
  return static_cast<double>(parse_bytes(text, name));
}

std::string size_text(double bytes) {
  if (bytes < 1024) return cat(std::llround(bytes), " B");
  const size_t power = std::min<size_t>(std::log2(bytes) / 10, kPrefixes.size());
  const double number = bytes / std::pow(1024, power);
  return cat(std::setprecision(number < 999.5 ? 3 : 4), number, " ", "KMGTP"[power - 1], "iB");
}

std::string time_text(double seconds) {
  if (seconds < 1) return cat(std::fixed, std::setprecision(1), seconds * 1e3, " ms");
  return cat(std::fixed, std::setprecision(2), seconds, " s");
}

}  // namespace tilewright
