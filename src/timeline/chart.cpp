#include "timeline/chart.h"

#include <algorithm>
#include <cmath>

#include "support/text.h"
#include "timeline/escape.h"

namespace tilewright::timeline {

int TimeAxis::column(double time) const {
  return makespan > 0 ? static_cast<int>(std::lround(time / makespan * columns)) : 0;
}

IdTable<Resource, std::vector<Bar>> lay_out_bars(const Schedule& schedule, const TimeAxis& axis) {
  IdTable<Resource, std::vector<Bar>> rows(schedule.resources.size());
  schedule.timeline.tasks().for_each([&](TaskId id, const Task& task) {
    if (!schedule.ran(id) || task.duration == 0) return;
    const Bar bar{id, axis.column(schedule.start[id]), axis.column(schedule.finish(id))};
    std::vector<Bar>& row = rows[task.resource];
    if (row.empty() || row.back().begin != bar.begin || !bar.is_narrow()) row.push_back(bar);
  });
  return rows;
}

const KindStyle* style_of(const Kind& kind, const RenderOptions& options) {
  const auto found = std::ranges::find(options.styles, kind.name, &KindStyle::kind);
  return found == options.styles.end() ? nullptr : &*found;
}

std::vector<KindId> legend_order(const IdTable<Kind>& kinds, const RenderOptions& options) {
  std::vector<KindId> order;
  kinds.for_each([&](KindId id, const Kind&) { order.push_back(id); });
  std::stable_sort(order.begin(), order.end(), [&](KindId a, KindId b) {
    const KindStyle* first = style_of(kinds[a], options);
    const KindStyle* second = style_of(kinds[b], options);
    return first && (!second || first < second);
  });
  return order;
}

int widest_resource_label(const Timeline& timeline) {
  int widest = 0;
  timeline.resources().for_each([&](ResourceId resource, const Resource&) {
    widest = std::max(widest, display_width(timeline.label(resource)));
  });
  return widest;
}

std::string makespan_text(const Schedule& schedule, const RenderOptions& options) {
  return cat(schedule.deadlocked() ? "deadlocked after " : "makespan ",
             number_text(schedule.makespan), options.time_unit.empty() ? "" : " ",
             options.time_unit);
}

std::string busy_text(const Schedule& schedule, ResourceId resource) {
  return cat(TimeAxis{schedule.makespan, 100}.column(schedule.resources[resource].busy), "% busy");
}

std::string peak_text(const Schedule& schedule, PoolId pool) {
  return cat(schedule.timeline.pools()[pool].name, ": peak ",
             number_text(schedule.pools[pool].peak));
}

}  // namespace tilewright::timeline
