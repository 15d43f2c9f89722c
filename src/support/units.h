#pragma once

// Sizes and times, as people write them.

#include <cstdint>
#include <string>
#include <string_view>

namespace tilewright {

/// The bytes in a size: "2GB" and "2 gb" count in thousands, "1.5 GiB" and "512m" in 1024s.
/// Any other text is an `ArgumentError` that names the option `name`.
int64_t parse_bytes(std::string_view text, std::string_view name);

/// The bytes a second in a size that may end in "/s", as "2GB/s" does.
double parse_bandwidth(std::string_view text, std::string_view name);

/// As in "1.5 MiB".
std::string size_text(double bytes);

/// As in "12.5 ms".
std::string time_text(double seconds);

}  // namespace tilewright
