#pragma once

#include <string>

namespace tilewright::offload {

/// As in "1.5 MiB".
std::string size_text(double bytes);

/// As in "12.5 ms".
std::string time_text(double seconds);

}  // namespace tilewright::offload
