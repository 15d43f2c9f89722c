#include "offload/report.h"

#include "support/text.h"
#include "support/units.h"
#include "timeline/render.h"

namespace tilewright::offload {

std::string Report::summary() const {
  if (step == 0) return "Nothing has been saved for backward yet.";
  const auto traffic = [](int64_t bytes, std::optional<double> bandwidth) {
    return cat(size_text(bytes),
               bytes && bandwidth ? cat(" at ", size_text(*bandwidth), "/s") : "");
  };
  const auto wait = [](double measured, std::optional<double> predicted) {
    return cat(time_text(measured),
               predicted ? cat(" (predicted ", time_text(*predicted), ")") : "");
  };
  std::string text =
      cat("Step ", step, " saved ", size_text(bytes_saved), " of activations and took ",
          time_text(seconds),  //
          "\n  peak resident   ", size_text(peak_resident), " of a budget of ", size_text(budget),
          "\n  written         ", traffic(bytes_written, write_bandwidth),  //
          "\n  read            ", traffic(bytes_read, read_bandwidth),      //
          "\n  reloads         ", prefetched, " prefetched, ", misses, " on demand",
          "\n  forward waited  ", wait(forward_wait, predicted_forward_wait),  //
          "\n  backward waited ", wait(backward_wait, predicted_backward_wait));
  if (bytes_recomputed > 0) {
    text += cat("\n  recomputed      ", size_text(bytes_recomputed), " in ",
                time_text(recompute_seconds));
  }
  if (!stayed.empty()) text += "\nStayed, outside the budget:";
  for (const auto& [reason, bytes] : stayed) text += cat("\n  ", size_text(bytes), " ", reason);
  if (!largest.empty()) text += "\nLargest:";
  for (const auto& [name, bytes, moved, recomputed] : largest) {
    text += cat("\n  ", size_text(bytes), " ", name,
                recomputed ? ", recomputed"
                : moved    ? ", moved"
                           : ", kept");
  }
  return text;
}

std::string Report::trace() const {
  return render_trace(
      *schedule, {.title = cat("step ", step), .time_unit = "s", .microseconds_per_unit = 1e6});
}

}  // namespace tilewright::offload
