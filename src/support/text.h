#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace tilewright {

/// Concatenates the arguments, each formatted as a stream would print it.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // generated code must not gain thousands separators
  (text << ... << parts);
  return text.str();
}

/// `show(item)` for each item, with `separator` between them.
template <class Items, class Show>
std::string join(const Items& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += cat(show(item));
    first = false;
  }
  return text;
}

template <class Items>
std::string join(const Items& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return item; });
}

/// Items as Python writes a tuple: "()", "(3,)", "(3, 4)".
template <class Items, class Show>
std::string tuple_text(const Items& items, Show show) {
  return cat("(", join(items, ", ", show), std::size(items) == 1 ? ",)" : ")");
}

template <class Items>
std::string tuple_text(const Items& items) {
  return tuple_text(items, [](const auto& item) { return item; });
}

}  // namespace tilewright
