#pragma once

// Layout and captions that the text and the SVG renderers share.

#include <string>
#include <vector>

#include "timeline/render.h"

namespace tilewright::timeline {

/// Cuts the makespan into equal columns: characters, or pixels.
struct TimeAxis {
  double makespan;
  int columns;

  /// The boundary between columns that is nearest to `time`, from 0 to `columns`.
  int column(double time) const;
};

/// A task's columns, from `begin` up to `end`.
struct Bar {
  TaskId task;
  int begin;
  int end;

  bool is_narrow() const { return begin == end; }
};

/// Each resource's bars, left to right. A column keeps at most one bar that is narrower than a
/// column, and tasks that take no time have no bar.
IdTable<Resource, std::vector<Bar>> lay_out_bars(const Schedule& schedule, const TimeAxis& axis);

/// The style that `options` give `kind`, if any.
const KindStyle* style_of(const Kind& kind, const RenderOptions& options);

/// Every kind: those that have a style in the order of the styles, and then the rest.
std::vector<KindId> legend_order(const IdTable<Kind>& kinds, const RenderOptions& options);

int widest_resource_label(const Timeline& timeline);

/// "makespan 12 ms"
std::string makespan_text(const Schedule& schedule, const RenderOptions& options);

/// "80% busy"
std::string busy_text(const Schedule& schedule, ResourceId resource);

/// "local memory: peak 3"
std::string peak_text(const Schedule& schedule, PoolId pool);

}  // namespace tilewright::timeline
