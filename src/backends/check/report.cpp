#include <algorithm>

#include "backends/check/model.h"
#include "backends/check/tiles.h"
#include "support/text.h"
#include "timeline/render.h"

namespace tilewright {
namespace {

const timeline::RenderOptions kLabels = {.title = "Modelled timeline, not a measurement",
                                         .time_unit = "modelled us"};

}  // namespace

double CheckReport::modelled_seconds() const { return schedule_->makespan * 1e-6; }

std::map<std::string, double> CheckReport::modelled_busy_seconds() const {
  std::map<std::string, double> busy;
  for (const char* engine : check::kEngineNames) busy[engine] = 0;
  schedule_->timeline.resources().for_each([&](auto id, const timeline::Resource& engine) {
    busy[engine.name] = std::max(busy[engine.name], schedule_->resources[id].busy * 1e-6);
  });
  return busy;
}

std::string CheckReport::summary() const {
  const auto gap = [](const Unwritten& output) {
    return cat(output.count, " of ", output.name, ", the first at ",
               check::index_text(output.first));
  };
  return cat("bytes moved:    ", bytes_read + bytes_written, " (", bytes_read, " read, ",
             bytes_written, " written)\n", "arithmetic:     ", operations, " operations\n",
             "scratch used:   ", scratch_bytes, " bytes a core\n",
             "never written:  ", unwritten.empty() ? "nothing" : join(unwritten, "; ", gap), "\n",
             "modelled time:  ", schedule_->makespan, " us (from the device model, not measured)");
}

std::string CheckReport::timeline() const { return timeline::render_text(*schedule_, kLabels); }
std::string CheckReport::svg() const { return timeline::render_svg(*schedule_, kLabels); }
std::string CheckReport::trace() const { return timeline::render_trace(*schedule_, kLabels); }

}  // namespace tilewright
