#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "pipeline/tasks.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "timeline/chart.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::pipeline {

struct Simulation {
  Simulation(std::shared_ptr<const Plan> timed, const Costs& costs)
      : plan(std::move(timed)), model(plan->shape, costs), tasks(plan->rows, model) {}

  std::shared_ptr<const Plan> plan;
  CostModel model;
  TaskGraph tasks;
};

namespace {

constexpr int kMaxTracedPasses = 1 << 20;

/// A transfer is simulated as a delay, so explicit sends and receives need no tasks.
bool is_untimed(Action action) { return is_transfer(action) || is_bookkeeping(action); }

double idle_share(double busy, double time) {
  const double share = time > 0 ? 1 - busy / time : 0;
  return share < 1e-12 ? 0 : share;
}

std::string counted(int count, std::string_view noun, std::string_view plural = "s") {
  return cat(count, " ", noun, count == 1 ? "" : plural);
}

timeline::RenderOptions picture_options(const Plan& plan) {
  const Shape& shape = plan.shape;
  return {
      .title = cat(plan.name, ": ", counted(shape.ranks, "rank"), ", ",
                   shape.stages() > shape.ranks ? counted(shape.stages(), "stage") + ", " : "",
                   counted(shape.microbatches, "microbatch", "es")),
      .styles = {{"F", "forward", "#7db7e8"},
                 {"f", "", "#c9e2f7"},
                 {"I", "input gradient", "#f2a950"},
                 {"i", "", "#fadcb4"},
                 {"W", "weight gradient", "#74c69d"},
                 {"w", "", "#c5ead6"},
                 {"B", "backward", "#c795cc"},
                 {"b", "", "#e9d3eb"},
                 {"offload", "offload", "#f09c96"},
                 {"reload", "reload", "#f0e178"}},
      .note = shape.stages() > shape.ranks ? "lower case: a rank's every second stage" : "",
  };
}

TaskGraph with_memory_curves(const Simulation& simulation) {
  const size_t passes = simulation.plan->shape.passes();
  if (passes > kMaxTracedPasses) {
    throw ScheduleError(cat("stages x microbatches is ", passes,
                            "; the limit for a picture or a trace is ", kMaxTracedPasses));
  }
  return {simulation.plan->rows, simulation.model, TaskGraph::Memory::kInPools};
}

/// The columns needed for the longest three quarters of the tasks to have room for their labels.
double legible_width(const Simulation& simulation) {
  std::vector<double> times;
  for (const Row& row : simulation.plan->rows) {
    for (const Action action : row) {
      const double time = simulation.model.cost(action).duration;
      if (action.microbatch == 0 && time > 0) times.push_back(time);
    }
  }
  if (times.empty()) return 0;
  std::ranges::sort(times);
  const auto label = static_cast<double>(cat("F", simulation.plan->shape.microbatches - 1).size());
  return label * simulation.tasks.times().makespan / times[times.size() / 4];
}

bool has_whole_columns(const Simulation& simulation, int columns) {
  return std::ranges::all_of(simulation.model.stages, [&](const StageCosts& stage) {
    return std::ranges::all_of(
        std::array{Kind::Forward, Kind::Input, Kind::Weight}, [&](Kind kind) {
          const double width = stage.time(kind) / simulation.tasks.times().makespan * columns;
          return std::abs(width - std::round(width)) < 1e-6;
        });
  });
}

/// Wraps the timeline if that makes it legible within one screen. Also narrows it, by less than
/// half, if that makes every task a whole number of columns wide.
void fit_to_width(const Simulation& simulation, int most, timeline::RenderOptions& options) {
  constexpr double kMaxBands = 6;
  constexpr double kMaxLines = 50;
  const auto lines = static_cast<double>(simulation.tasks.times().timeline.resources().size() + 1);
  const double legible = legible_width(simulation);
  const double bands = std::max(std::ceil(legible / most), 1.0);
  const bool affordable = bands <= kMaxBands && bands * lines <= kMaxLines;
  options.text_bands = affordable ? static_cast<int>(bands) : 1;
  options.text_columns = most;
  for (int columns = most; columns > most / 2 && columns * options.text_bands >= legible;
       --columns) {
    if (!has_whole_columns(simulation, columns * options.text_bands)) continue;
    options.text_columns = columns;
    return;
  }
}

}  // namespace

Report simulate(const Schedule& schedule, const Costs& costs) {
  std::shared_ptr<const Plan> plan = Plan::of(schedule);
  if (any_action(plan->rows, is_untimed)) {
    const auto timed = std::make_shared<Plan>(*plan);
    for (Row& row : timed->rows) std::erase_if(row, is_untimed);
    plan = timed;
  }
  Report report;
  report.simulation_ = std::make_shared<const Simulation>(plan, costs);
  const auto& [same_plan, model, tasks] = *report.simulation_;
  const timeline::Schedule& times = tasks.times();
  if (times.deadlocked()) throw InternalError(timeline::explain_deadlock(times));

  report.makespan = times.makespan;
  for (int rank = 0; rank < plan->shape.ranks; ++rank) {
    const auto& use = times.resources[times.timeline.tasks()[tasks.task({rank, 0})].resource];
    report.spans.push_back(use.last_finish - use.first_start);
    report.busy.push_back(use.busy);
    report.peak_memory.push_back(model.peak(rank, plan->rows[rank]));
  }
  report.span = std::ranges::max(report.spans);
  const double busy = std::reduce(report.busy.begin(), report.busy.end()) / plan->shape.ranks;
  report.bubble = idle_share(busy, report.makespan);
  report.span_bubble = idle_share(busy, report.span);
  for (const timeline::TaskId task : times.critical_path) {
    poll_interrupt(report.critical_path.size());
    const Action action = tasks.action(task);
    if (computes(action) || tasks.is_copy(task)) report.critical_path.push_back(action);
  }
  return report;
}

std::vector<Report::Interval> Report::times(int64_t rank) const {
  const TaskGraph& tasks = simulation_->tasks;
  require_rank(simulation_->plan->shape, rank);
  std::vector<Interval> intervals;
  const auto add = [&](timeline::TaskId task) {
    intervals.push_back(
        {tasks.action(task), tasks.times().start[task], tasks.times().finish(task)});
  };
  const Row& row = simulation_->plan->rows[rank];
  for (size_t index = 0; index < row.size(); ++index) {
    if (computes(row[index])) add(tasks.task({static_cast<int>(rank), index}));
  }
  tasks.for_each_copy([&](timeline::TaskId task, Position position) {
    if (position.rank == rank) add(task);
  });
  return intervals;
}

std::string Report::timeline(int columns) const {
  constexpr int kMinColumns = 20;
  constexpr int kMaxColumns = 10'000;
  const int margins = timeline::widest_resource_label(simulation_->tasks.times().timeline) +
                      timeline::display_width("    100% busy");
  timeline::RenderOptions options = picture_options(*simulation_->plan);
  fit_to_width(*simulation_, std::clamp(columns, margins + kMinColumns, kMaxColumns) - margins,
               options);
  return timeline::render_text(simulation_->tasks.times(), options);
}

std::string Report::svg() const {
  timeline::RenderOptions options = picture_options(*simulation_->plan);
  options.compact_memory = true;
  return timeline::render_svg(with_memory_curves(*simulation_).times(), options);
}

std::string Report::trace(double microseconds_per_unit) const {
  timeline::RenderOptions options = picture_options(*simulation_->plan);
  options.microseconds_per_unit = microseconds_per_unit;
  return timeline::render_trace(with_memory_curves(*simulation_).times(), options);
}

}  // namespace tilewright::pipeline
