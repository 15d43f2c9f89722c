#include <algorithm>
#include <cmath>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "support/interrupt.h"
#include "support/text.h"
#include "timeline/chart.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::timeline {
namespace {

// In pixels.
constexpr int kPlotWidth = 960;
constexpr int kPadding = 16;
constexpr int kGap = 8;
constexpr int kLineHeight = 20;
constexpr int kBaseline = 14;  // from the top of a line
constexpr int kRowPitch = kLineHeight + 4;
constexpr int kCurveHeight = 48;
constexpr int kLowCurveHeight = 32;
constexpr int kSwatch = 12;
constexpr int kCharacterWidth = 7;  // a generous guess: the viewer chooses the font

// Light enough to carry dark labels.
constexpr std::string_view kKindColours[] = {"#8ec1ea", "#f5b971", "#8fd3b0", "#d5a6d9", "#f0e178",
                                             "#f09c96", "#a9b0e8", "#c4d98a", "#d2b79b", "#c3c9d0"};
constexpr std::string_view kInk = "#1f2933";
constexpr std::string_view kFaint = "#d9dee4";
constexpr std::string_view kIdle = "#f3f5f7";
constexpr std::string_view kAlarm = "#c0392b";

int text_width(std::string_view text) { return display_width(text) * kCharacterWidth; }

/// Round times from 0 to `makespan`, at most eleven.
std::vector<double> tick_times(double makespan) {
  std::vector<double> times{0};
  const double decade = std::pow(10, std::floor(std::log10(makespan)) - 1);
  if (!std::isnormal(decade)) return times;
  double step = decade;
  for (const double factor : {2, 5, 10}) {
    if (makespan / step > 10) step = decade * factor;
  }
  for (int tick = 1; tick <= makespan / step + 1e-9; ++tick) times.push_back(tick * step);
  return times;
}

/// The lowest, highest and last level of a pool within one column.
struct LevelRange {
  int column;
  double low;
  double high;
  double last;
};

std::vector<LevelRange> level_ranges(const PoolUse& use, const TimeAxis& axis) {
  std::vector<LevelRange> found;
  for (size_t at = 0; at < use.curve.size(); ++at) {
    poll_interrupt(at);
    const auto [time, level] = use.curve[at];
    const int column = axis.column(time);
    if (found.empty() || found.back().column != column) found.push_back({column, INFINITY, 0, 0});
    LevelRange& range = found.back();
    // A dip that lasts no time is hidden, but such a spike is shown, since it may be the peak.
    const bool lasts = at + 1 == use.curve.size() || use.curve[at + 1].time > time;
    if (lasts) range.low = std::min(range.low, level);
    range.high = std::max(range.high, level);
    range.last = level;
  }
  return found;
}

/// Writes the picture from the top down.
class SvgWriter {
 public:
  SvgWriter(const Schedule& schedule, const RenderOptions& options)
      : schedule_(schedule),
        timeline_(schedule.timeline),
        options_(options),
        axis_{schedule.makespan, kPlotWidth},
        left_(kPadding + widest_label() * kCharacterWidth + kGap),
        right_(left_ + kPlotWidth) {}

  std::string write() {
    draw_heading();
    draw_legend();
    draw_rows();
    draw_axis();
    if (options_.compact_memory) {
      draw_pools_compactly();
    } else {
      timeline_.pools().for_each([&](PoolId pool, const Pool&) { draw_pool(pool); });
    }

    const int width = right_ + kGap + right_margin_ + kPadding;
    const int height = y_ + kPadding;
    return cat("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
               "' viewBox='0 0 ", width, " ", height,
               "' font-family='Helvetica, Arial, sans-serif' font-size='12' fill='", kInk, "'>\n",
               "<rect width='", width, "' height='", height, "' fill='white'/>\n", body_,
               "</svg>\n");
  }

 private:
  int widest_label() const {
    int widest = widest_resource_label(timeline_);
    for (const Pool& pool : timeline_.pools()) {
      if (options_.compact_memory) widest = std::max(widest, display_width(pool.name));
    }
    return widest;
  }

  /// Kinds past the palette share its last colour.
  std::string colour_of(KindId kind) const {
    if (const KindStyle* style = style_of(timeline_.kinds()[kind], options_)) {
      return xml_text(style->colour);
    }
    return std::string(kKindColours[std::min<size_t>(kind.index, std::size(kKindColours) - 1)]);
  }

  void draw_heading() {
    if (!options_.title.empty()) {
      text(left_, options_.title, " font-size='16' font-weight='bold'");
      y_ += kRowPitch;
    }
    text(left_, makespan_text(schedule_, options_),
         schedule_.deadlocked() ? cat(" fill='", kAlarm, "'") : "");
    y_ += kLineHeight;
  }

  void draw_legend() {
    int x = left_;
    const auto entry = [&](std::string_view name, std::string_view colour, int swatch_height) {
      const int width = kSwatch + kGap / 2 + text_width(name);
      if (x > left_ && x + width > right_) {
        x = left_;
        y_ += kLineHeight;
      }
      box(x, y_ + (kLineHeight - swatch_height) / 2, kSwatch, swatch_height, colour);
      text(x + kSwatch + kGap / 2, name);
      x += width + kPadding;
    };

    const IdTable<Kind>& kinds = timeline_.kinds();
    const size_t colours = std::size(kKindColours);
    for (const KindId id : legend_order(kinds, options_)) {
      const std::string& name = kinds[id].name;
      if (const KindStyle* style = style_of(kinds[id], options_)) {
        if (style->meaning.empty()) continue;
        entry(name == style->meaning ? name : cat(name, " ", style->meaning), colour_of(id),
              kSwatch);
      } else if (id.index < colours) {
        const bool shared = id.index == colours - 1 && kinds.size() > colours;
        entry(shared ? "others" : name, colour_of(id), kSwatch);
      }
    }
    entry("critical path", kInk, 2);
    if (!options_.note.empty()) entry(options_.note, "none", 0);
    y_ += kLineHeight + kGap;
  }

  void draw_rows() {
    std::vector<bool> critical(timeline_.tasks().size());
    for (const TaskId task : schedule_.critical_path) critical[task.index] = true;

    std::string_view group_above;
    lay_out_bars(schedule_, axis_).for_each([&](ResourceId resource, const std::vector<Bar>& bars) {
      const std::string& group = timeline_.resources()[resource].group;
      if (resource.index > 0 && group != group_above) y_ += kGap;
      group_above = group;

      text(left_ - kGap, timeline_.label(resource), " text-anchor='end'");
      box(left_, y_, kPlotWidth, kLineHeight, kIdle);
      for (const Bar& bar : bars) draw_bar(bar, critical[bar.task.index]);
      text(right_ + kGap, busy_text(schedule_, resource));
      y_ += kRowPitch;
    });
  }

  void draw_bar(const Bar& bar, bool critical) {
    poll_interrupt();
    const Task& task = timeline_.tasks()[bar.task];
    const int x = left_ + bar.begin;
    const int columns = bar.end - bar.begin;
    // Bars that are wide enough leave a gap of one pixel before the next bar.
    const double width = bar.is_narrow() ? 0.5 : columns - (columns > 3 ? 1 : 0);
    const std::string label = timeline_.label(bar.task);

    body_ += cat("<g><title>", xml_text(label), ": ", number_text(schedule_.start[bar.task]),
                 " to ", number_text(schedule_.finish(bar.task)), "</title>\n");
    box(x, y_, width, kLineHeight, colour_of(task.kind));
    if (critical) box(x, y_ + kLineHeight - 2, width, 2, kInk);
    const std::string number = task.number == kUnnumbered ? "" : std::to_string(task.number);
    const std::string& shown = text_width(label) < width ? label : number;
    if (!shown.empty() && text_width(shown) < width) {
      text(x + columns / 2, shown, " text-anchor='middle' font-size='11'");
    }
    body_ += "</g>\n";
  }

  void draw_axis() {
    box(left_, y_, kPlotWidth, 1, kFaint);
    y_ += 4;
    for (const double time : tick_times(schedule_.makespan)) {
      const int x = left_ + axis_.column(time);
      box(x, y_ - 4, 1, 5, kInk);
      text(x, number_text(time), " text-anchor='middle'");
    }
    y_ += kLineHeight;
    if (options_.time_unit.empty()) return;
    text(left_ + kPlotWidth / 2, options_.time_unit, " text-anchor='middle'");
    y_ += kLineHeight;
  }

  void draw_pool(PoolId pool) {
    y_ += kGap;
    text(left_, peak_text(schedule_, pool));
    y_ += kLineHeight;
    draw_curve(schedule_.pools[pool], schedule_.pools[pool].peak, kCurveHeight);
    y_ += kCurveHeight;
  }

  void draw_pools_compactly() {
    double top = 0;
    for (const PoolUse& use : schedule_.pools) top = std::max(top, use.peak);
    schedule_.pools.for_each([&](PoolId pool, const PoolUse& use) {
      y_ += kGap;
      draw_curve(use, top, kLowCurveHeight);
      y_ += kLowCurveHeight - kLineHeight;
      const std::string peak = cat("peak ", number_text(use.peak));
      text(left_ - kGap, timeline_.pools()[pool].name, " text-anchor='end'");
      text(right_ + kGap, peak);
      right_margin_ = std::max(right_margin_, text_width(peak));
      y_ += kLineHeight;
    });
  }

  void draw_curve(const PoolUse& use, double top, int height) {
    box(left_, y_, kPlotWidth, height, kIdle);
    const int floor = y_ + height;
    const auto height_of = [&](double level) {
      return number_text(floor - (top > 0 ? level / top * height : 0));
    };

    std::string path = cat("M", left_, " ", floor);
    for (const auto& [column, low, high, last] : level_ranges(use, axis_)) {
      path += cat("H", left_ + column);
      if (low != high) path += cat("V", height_of(high), "V", height_of(low));
      path += cat("V", height_of(last));
    }
    body_ +=
        cat("<path d='", path, "H", right_, "V", floor, "' fill='#c9d6e3' stroke='#52708f'/>\n");
  }

  void box(int x, int y, double width, int height, std::string_view colour) {
    body_ += cat("<rect x='", x, "' y='", y, "' width='", width, "' height='", height, "' fill='",
                 colour, "'/>\n");
  }

  /// Writes on the current line.
  void text(int x, std::string_view content, std::string_view attributes = {}) {
    body_ += cat("<text x='", x, "' y='", y_ + kBaseline, "'", attributes, ">", xml_text(content),
                 "</text>\n");
  }

  const Schedule& schedule_;
  const Timeline& timeline_;
  const RenderOptions& options_;
  const TimeAxis axis_;
  const int left_;
  const int right_;
  int right_margin_ = text_width("100% busy");
  int y_ = kPadding;
  std::string body_;
};

}  // namespace

std::string render_svg(const Schedule& schedule, const RenderOptions& options) {
  return SvgWriter(schedule, options).write();
}

}  // namespace tilewright::timeline
