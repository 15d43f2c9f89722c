#include "timeline/escape.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "support/text.h"

namespace tilewright::timeline {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// C0 and C1 controls, line separators, bidirectional controls, and the two that XML forbids.
constexpr CodeRange kControls[] = {{0, 0x1f},        {0x7f, 0x9f},     {0x200e, 0x200f},
                                   {0x2028, 0x202e}, {0x2066, 0x2069}, {0xfffe, 0xffff}};
constexpr CodeRange kZeroWidth[] = {{0x300, 0x36f}, {0x200b, 0x200d}, {0xfe00, 0xfe0f}};
constexpr CodeRange kDoubleWidth[] = {{0x1100, 0x115f},  {0x2e80, 0xa4cf}, {0xac00, 0xd7a3},
                                      {0xf900, 0xfaff},  {0xff00, 0xff60}, {0x1f300, 0x1faff},
                                      {0x20000, 0x3fffd}};
constexpr CodeRange kUnicode[] = {{0, 0xd7ff}, {0xe000, 0x10ffff}};

bool is_in(std::span<const CodeRange> ranges, char32_t code) {
  return std::any_of(ranges.begin(), ranges.end(),
                     [&](CodeRange range) { return range.first <= code && code <= range.last; });
}

struct Character {
  char32_t code;
  std::string_view bytes;
};

/// Removes the first character of `text`, or one byte if it does not begin with valid UTF-8.
Character take_character(std::string_view& text) {
  constexpr Character kReplacement{0xfffd, "\xef\xbf\xbd"};
  constexpr char32_t kLeastOfLength[] = {0, 0, 0x80, 0x800, 0x10000};

  const std::string_view whole = text;
  const auto lead = static_cast<uint8_t>(whole[0]);
  text.remove_prefix(1);
  if (lead < 0x80) return {lead, whole.substr(0, 1)};

  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > whole.size()) return kReplacement;
  char32_t code = lead & (0x7f >> length);
  for (const char byte : whole.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return kReplacement;
    code = (code << 6) | (byte & 0x3f);
  }
  if (code < kLeastOfLength[length] || !is_in(kUnicode, code)) return kReplacement;
  text.remove_prefix(length - 1);
  return {code, whole.substr(0, length)};
}

/// Appends the character, or for a control its escape, which JSON reads too.
void append_visibly(std::string& text, const Character& character) {
  if (!is_in(kControls, character.code)) {
    text += character.bytes;
    return;
  }
  text += "\\u";
  for (const int shift : {12, 8, 4, 0}) text += "0123456789abcdef"[(character.code >> shift) & 15];
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) append_visibly(shown, take_character(text));
  return shown;
}

std::string in_quotes(std::string_view text) { return cat("'", printable(text), "'"); }

std::string xml_text(std::string_view text) {
  std::string xml;
  for (const char byte : printable(text)) {
    switch (byte) {
      case '&': xml += "&amp;"; break;
      case '<': xml += "&lt;"; break;
      case '>': xml += "&gt;"; break;
      case '"': xml += "&quot;"; break;
      case '\'': xml += "&apos;"; break;
      default: xml += byte;
    }
  }
  return xml;
}

std::string json_string(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const Character character = take_character(text);
    if (character.code == '"' || character.code == '\\') json += '\\';
    append_visibly(json, character);
  }
  return json + '"';
}

int display_width(std::string_view text) {
  const std::string shown = printable(text);
  int width = 0;
  for (std::string_view rest = shown; !rest.empty();) {
    const char32_t code = take_character(rest).code;
    if (!is_in(kZeroWidth, code)) width += is_in(kDoubleWidth, code) ? 2 : 1;
  }
  return width;
}

std::string number_text(double value) {
  const bool in_full = std::abs(value) >= 1e5 && std::abs(value) < 1e15;
  return in_full ? std::to_string(std::llround(value)) : cat(value);
}

}  // namespace tilewright::timeline
