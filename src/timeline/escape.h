#pragma once

// Names come from users, and may contain any bytes. These functions escape them for display, and
// always return valid UTF-8: an invalid byte becomes U+FFFD. Numbers ignore the locale.

#include <string>
#include <string_view>

namespace tilewright::timeline {

/// One line that is safe on a terminal: characters that would move the cursor, change colours or
/// reorder the line are spelled out, as in "\u001b".
std::string printable(std::string_view text);

/// `printable`, between single quotes.
std::string in_quotes(std::string_view text);

/// `printable`, for the content of an XML element or attribute.
std::string xml_text(std::string_view text);

/// A JSON string, quotes included, that parses back to `text`.
std::string json_string(std::string_view text);

/// The columns that `printable(text)` takes in a fixed-width font. Knows the common wide and
/// combining ranges, not all of Unicode.
int display_width(std::string_view text);

/// Six significant digits, or all the whole digits of a larger number, so that bytes stay exact.
std::string number_text(double value);

}  // namespace tilewright::timeline
