#include "timeline/id.h"

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::timeline {

void refuse_unknown_id(std::string_view noun, uint32_t index, size_t count) {
  if (index == Id<void>::kNone) throw ArgumentError(cat("timeline: the ", noun, " id is unset"));
  throw ArgumentError(cat("timeline: there is no ", noun, " ", index, "; ids count from 0, and ",
                          count, count == 1 ? " has" : " have", " been added"));
}

void refuse_too_many(std::string_view noun) {
  throw ArgumentError(
      cat("timeline: cannot add another ", noun, "; the limit is ", Id<void>::kNone));
}

}  // namespace tilewright::timeline
