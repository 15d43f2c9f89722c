#include "offload/fit_report.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "support/text.h"
#include "support/units.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::offload {
namespace {

constexpr int kChartColumns = 64, kChartRows = 6;
constexpr double kMebibyte = 1 << 20;

}  // namespace

FitReport::FitReport(Report report, const MemoryCap& cap)
    : memory(cap.bytes()),
      peak(cap.peak()),
      least(cap.base() + cap.demand().least),
      seconds(report.seconds),
      predicted_seconds(report.predicted_seconds),
      other(cap.base()),
      activations(std::move(report)) {
  for (const MemorySample& sample : cap.samples()) {
    if (sample.growth > temporary) {
      temporary = sample.growth;
      temporary_site_ = sample.site;
    }
    curve_.push_back({sample.seconds, sample.peak, sample.idle + sample.in_use,
                      sample.site.in_backward ? "backward" : "forward"});
  }
}

void FitReport::describe_model(int64_t weight_bytes, int64_t gradient_bytes, int64_t held,
                               std::span<const std::string> modules) {
  weights = weight_bytes;
  gradients = gradient_bytes;
  other = std::max<int64_t>(other - weights - held, 0);
  if (temporary_site_.module < std::ssize(modules))
    temporary_module = modules[temporary_site_.module];
}

void FitReport::describe_optimizer(int64_t state, int64_t moved, int64_t held, std::string note) {
  least += (note.empty() ? 0 : state) - held;
  optimizer_state = state;
  optimizer_state_moved = moved;
  optimizer_note = std::move(note);
}

void FitReport::add_optimizer_step(double duration, double predicted, double wait, int64_t highest,
                                   int64_t needed) {
  curve_.push_back(
      {std::max(seconds, curve_.empty() ? 0 : curve_.back().seconds), highest, 0, "optimizer"});
  optimizer_seconds = duration;
  optimizer_wait = wait;
  seconds += duration;
  if (predicted_seconds) *predicted_seconds += predicted;
  peak = std::max(peak, highest);
  least = std::max(least, needed);
}

std::string FitReport::temporary_text() const {
  return cat(timeline::printable(temporary_module),
             temporary_site_.in_backward ? ", in backward" : ", in forward");
}

std::string FitReport::explain_shortage() const {
  const int64_t state = optimizer_note.empty() ? 0 : optimizer_state;
  return cat("the step does not fit in ", size_text(memory), ", and used ", size_text(peak),
             ". The least that would do is ", std::llround(std::ceil(least / kMebibyte)),
             " MiB, for ", size_text(weights), " of weights, ", size_text(gradients),
             " of gradients, ",
             state ? cat(size_text(state), " of optimizer state that cannot move, ") : "",
             size_text(other), " that the program holds besides, and temporaries of up to ",
             size_text(temporary), " (", temporary_text(), ")");
}

/// Each column shows the highest usage in its time, and below it the first letter of its phase.
std::string FitReport::chart() const {
  std::vector<int64_t> highest(kChartColumns);
  std::string phases(kChartColumns, ' '), text;
  const auto column = [&](double time) {
    return std::clamp(static_cast<int>(time / seconds * kChartColumns), 0, kChartColumns - 1);
  };
  int64_t low = peak;
  for (size_t at = 0; at < curve_.size(); ++at) {
    const int last = column(at + 1 < curve_.size() ? curve_[at + 1].seconds : seconds);
    for (int each = column(curve_[at].seconds); each <= last; ++each) {
      highest[each] = std::max(highest[each], curve_[at].usage);
      phases[each] = curve_[at].phase[0];
    }
    low = std::min(low, curve_[at].usage);
  }
  for (int row = kChartRows; row > 0; --row) {
    const double level = low + (peak - low) * (row - 1.0) / kChartRows;
    const bool is_labelled = row == kChartRows || row == 1;
    text += cat("\n", std::setw(12), is_labelled ? size_text(row == 1 ? low : peak) : "", " |");
    for (const int64_t usage : highest) text += usage >= level ? '#' : ' ';
  }
  return cat(text, "\n", std::string(14, ' '), phases);
}

std::string FitReport::summary() const {
  if (curve_.empty() || seconds <= 0) return "No training step has run yet.";
  const auto row = [](const char* name, int64_t bytes, const std::string& note = "") {
    return cat("\n  ", std::left, std::setw(19), name, std::right, std::setw(10), size_text(bytes),
               note.empty() ? "" : "  ", note);
  };
  const Report& saved = activations;
  const int64_t kept = saved.bytes_saved - saved.bytes_moved - saved.bytes_recomputed;
  std::string state;
  if (!optimizer_note.empty()) state = cat("all kept: ", timeline::printable(optimizer_note));
  if (optimizer_state_moved > 0) {
    state = cat("and ", size_text(optimizer_state_moved), " moved, for waits of ",
                time_text(optimizer_wait));
  }
  return cat(
      "Step ", saved.step, " peaked at ", size_text(peak), " of ", size_text(memory), " and took ",
      time_text(seconds),
      predicted_seconds ? cat(" (predicted ", time_text(*predicted_seconds), ")") : "",
      ". It needs at least ", size_text(least),
      ".\nIn memory, each at its largest:", row("weights", weights),  //
      row("gradients", gradients),                                    //
      row("optimizer state", optimizer_state - optimizer_state_moved, state),
      row("saved activations", saved.peak_resident),
      row("largest temporary", temporary, temporary_text()),  //
      row("everything else", other),                          //
      "\nOf ", size_text(saved.bytes_saved), " of saved activations:", row("kept", kept),
      row("moved", saved.bytes_moved,
          cat("for waits of ", time_text(saved.forward_wait + saved.backward_wait))),
      row("recomputed", saved.bytes_recomputed, cat("in ", time_text(saved.recompute_seconds))),
      "\nMemory through forward, backward and the optimizer's step:", chart());
}

std::string FitReport::svg() const {
  timeline::Timeline work;
  const auto step = work.add_resource("step");
  const auto usage = work.add_pool("memory, MiB"), saved = work.add_pool("saved activations, MiB");
  double start = 0;
  for (size_t at = 0; at < curve_.size(); ++at) {
    const bool is_last = at + 1 == curve_.size();
    if (!is_last && std::string_view(curve_[at + 1].phase) == curve_[at].phase) continue;
    const double end = std::max(start, is_last ? seconds : curve_[at + 1].seconds);
    work.add_task(step, end - start, curve_[at].phase);
    start = end;
  }
  timeline::Schedule schedule = simulate(std::move(work));
  schedule.critical_path.clear();
  for (const Point& point : curve_) {
    for (const auto& [pool, bytes] : {std::pair(usage, point.usage), {saved, point.activations}}) {
      timeline::PoolUse& use = schedule.pools[pool];
      use.curve.push_back({point.seconds, std::round(bytes / kMebibyte)});
      use.peak = std::max(use.peak, use.curve.back().level);
    }
  }
  return render_svg(
      schedule, {.title = cat("step ", activations.step, ", under a cap of ", size_text(memory)),
                 .time_unit = "s"});
}

}  // namespace tilewright::offload
