#pragma once

// Decodes and tidies the text of schedule files, which editors and spreadsheets save in many forms.

#include <string>
#include <string_view>

namespace tilewright::pipeline {

/// UTF-8 with "\n" for line ends, from UTF-8, UTF-16 or UTF-32 with or without a byte order mark.
/// Unusual spaces and quotes become plain ones. Bytes that are not UTF-8 are read as Latin-1.
std::string decode(std::string_view bytes);

std::string_view trimmed(std::string_view text);
std::string upper_case(std::string_view text);

/// The start of a user's text, in quotes and safe to print.
std::string excerpt(std::string_view text);

}  // namespace tilewright::pipeline
