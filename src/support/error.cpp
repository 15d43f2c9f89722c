#include "tilewright/error.h"

#include <algorithm>

#include "support/text.h"

namespace tilewright {

std::string Location::annotate(const std::string& message) const {
  if (file.empty()) return message;
  std::string text = cat(file, ":", line, ": ", message);
  const size_t indent = source.find_first_not_of(" \t");
  if (indent == std::string::npos) return text;
  const int offset = std::max(column - static_cast<int>(indent), 0);
  return cat(text, "\n    ", source.substr(indent), "\n    ", std::string(offset, ' '),
             std::string(std::max(end_column - column, 1), '^'));
}

}  // namespace tilewright
