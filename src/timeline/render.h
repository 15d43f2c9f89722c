#pragma once

// Pictures of a schedule. After a deadlock they show the tasks that ran. Names may hold any bytes:
// they are always shown as text, never obeyed as markup or terminal controls.

#include <string>
#include <vector>

#include "timeline/schedule.h"

namespace tilewright::timeline {

/// How to show one kind of task.
struct KindStyle {
  std::string kind;
  std::string meaning;  ///< For the legend, which leaves the kind out if this is empty.
  std::string colour;
};

struct RenderOptions {
  std::string title = {};
  std::string time_unit = {};  ///< Follows each time, as in "ms" or "modelled cycles".

  int text_columns = 72;             ///< The width of the time axis, without the labels beside it.
  double microseconds_per_unit = 1;  ///< Trace viewers need real time, in whole nanoseconds.

  std::vector<KindStyle> styles = {};  ///< In the legend's order. Other kinds follow.
  std::string note = {};               ///< Ends the legend.
  int text_bands = 1;                  ///< The text wraps into this many bands of `text_columns`.
  bool compact_memory = false;         ///< For many similar pools: short curves, all on one scale.
};

/// A row for each resource. A task is its kind's letter, its number if that fits, and "=" to its
/// end. Idle time is ".", or ":" where it hides tasks shorter than a column.
///
///     rank 0  F1==F2==....B1==F3==B2==F4==B3==....B4==   80% busy
///     rank 1  ....F1==B1==F2==B2==F3==B3==F4==B4==....   80% busy
///             0                                     10
std::string render_text(const Schedule& schedule, const RenderOptions& options = {});

/// A standalone picture, with the critical path underlined and a curve for each pool. Detail finer
/// than a pixel is dropped, so its size does not grow with the number of tasks.
std::string render_svg(const Schedule& schedule, const RenderOptions& options = {});

/// Every task, as Chrome trace JSON for Perfetto: groups are processes, resources are threads and
/// pools are counters.
std::string render_trace(const Schedule& schedule, const RenderOptions& options = {});

}  // namespace tilewright::timeline
