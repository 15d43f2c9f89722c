#include "pipeline/decode.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"
#include "timeline/escape.h"

namespace tilewright::pipeline {
namespace {

using namespace std::string_view_literals;

struct Encoding {
  size_t width;
  bool big_endian;
};

/// Schedules start with ASCII, so without a byte order mark the zero bytes show the encoding.
Encoding detect(std::string_view bytes) {
  const auto zero = [&](size_t at) { return at < bytes.size() && bytes[at] == 0; };
  if (zero(0) && zero(1)) return {4, true};
  if (zero(2) && zero(3)) return {4, false};
  if (zero(0) || bytes.starts_with("\xfe\xff")) return {2, true};
  if (zero(1) || bytes.starts_with("\xff\xfe")) return {2, false};
  return {1, false};
}

char32_t take_unit(std::string_view& bytes, Encoding encoding) {
  if (bytes.size() < encoding.width) {
    throw ScheduleError(cat("the file seems to be UTF-", 8 * encoding.width,
                            " but ends in the middle of a character; was it cut short?"));
  }
  char32_t unit = 0;
  for (size_t at = 0; at < encoding.width; ++at) {
    unit =
        unit << 8 | static_cast<uint8_t>(bytes[encoding.big_endian ? at : encoding.width - 1 - at]);
  }
  bytes.remove_prefix(encoding.width);
  return unit;
}

char32_t take_character(std::string_view& bytes, Encoding encoding) {
  const char32_t first = take_unit(bytes, encoding);
  if (encoding.width > 1 || first < 0xc2 || first > 0xf4) return first;
  const size_t more = std::countl_one(static_cast<uint8_t>(first)) - 1;
  char32_t character = first & (0x3f >> more);
  for (size_t at = 0; at < more; ++at) {
    if (at == bytes.size() || (bytes[at] & 0xc0) != 0x80) return first;
    character = character << 6 | (bytes[at] & 0x3f);
  }
  bytes.remove_prefix(more);
  return character;
}

void append(std::string& text, char32_t c) {
  constexpr auto kInvisible = U"\ufeff\u200b\u200e\u200f\u2060"sv;
  constexpr auto kSpaces = U"\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"sv;
  if (c < 0x80) {
    text += static_cast<char>(c);
  } else if (kSpaces.find(c) != kSpaces.npos) {
    text += ' ';
  } else if (c == U'\u201c' || c == U'\u201d') {
    text += '"';
  } else if (kInvisible.find(c) == kInvisible.npos) {
    const int more = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
    text += static_cast<char>(0xff80 >> more | c >> 6 * more);
    for (int at = more; at-- > 0;) text += static_cast<char>(0x80 | (c >> 6 * at & 0x3f));
  }
}

}  // namespace

std::string decode(std::string_view bytes) {
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\xd0\xcf\x11\xe0")) {
    throw ScheduleError("the file is a workbook or an archive, not text; save it as CSV");
  }
  const Encoding encoding = detect(bytes);
  std::string text;
  text.reserve(bytes.size() / encoding.width);
  for (char32_t previous = 0; !bytes.empty();) {
    poll_interrupt(bytes.size() / encoding.width);
    const char32_t character = take_character(bytes, encoding);
    const bool after_return = std::exchange(previous, character) == '\r';
    if (after_return && character == '\n') continue;
    append(text, character == '\r' ? '\n' : character);
  }
  if (text.ends_with('\x1a')) text.pop_back();  // DOS's end of file
  return text;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::string upper_case(std::string_view text) {
  std::string upper(text);
  for (char& c : upper) {
    if (c >= 'a' && c <= 'z') c = static_cast<char>(c - 'a' + 'A');
  }
  return upper;
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 40;
  if (text.size() <= kLongest) return timeline::in_quotes(text);
  return timeline::in_quotes(cat(text.substr(0, kLongest), "..."));
}

}  // namespace tilewright::pipeline
