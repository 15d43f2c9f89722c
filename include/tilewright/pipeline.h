#pragma once

// Pipeline schedules: build, check, simulate and search. Whatever cannot work is a `ScheduleError`.
//
//     const pipeline::Costs costs{.forward = 2.0, .transfer = 0.1};
//     const auto plan = pipeline::search(8, 24, costs, {.memory = 8.0});
//     std::cout << pipeline::simulate(plan, costs).timeline();

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tilewright/error.h"

namespace tilewright::pipeline {

// What a `Schedule` and a `Report` keep to themselves.
struct Plan;
struct Simulation;

/// One cell of a schedule. Stages and microbatches count from 0.
struct Action {
  enum class Kind : uint8_t {
    Forward,
    Input,     ///< The gradient of the stage's input.
    Weight,    ///< The gradient of its weights.
    Backward,  ///< Both gradients in one pass.
    SendForward,
    ReceiveForward,
    SendBackward,
    ReceiveBackward,
    Offload,      ///< Starts copying out what the forward saved.
    WaitOffload,  ///< Waits for that copy, which frees the memory.
    Reload,       ///< Takes the memory again and starts the copy back, which the backward awaits.
    // PyTorch's bookkeeping, which files may hold and which takes no time here.
    WaitSendForward,
    WaitSendBackward,
    Unshard,
    Reshard,
    ReduceGradients,
    WaitReduceGradients,
  };

  uint16_t stage = 0;
  Kind kind = Kind::Forward;
  bool joined = false;     ///< Shares an OVERLAP_F_B cell with the action before. They run in turn.
  int32_t microbatch = 0;  ///< -1 for the kinds that have none.

  /// From PyTorch's grammar, as in "0F3" or "1RECV_F3".
  static Action parse(std::string_view cell);
  std::string text() const;            ///< What `parse` reads.
  std::string_view kind_text() const;  ///< The middle of that, as in "F" or "RECV_F".

  bool operator==(const Action&) const = default;
};

/// One number for every rank, or a number for each.
using Figure = std::variant<double, std::vector<double>>;

/// Times, in any one unit, and sizes are for one microbatch in all of one rank's layers. The rank's
/// stages share them evenly.
struct Costs {
  Figure forward = 1.0;
  Figure backward_input = 0.5;
  Figure backward_weight = 0.5;
  Figure transfer = 0.0;  ///< From the sender's finish to the receiver's start. Occupies neither.
  Figure held = 1.0;      ///< The share of the activations that stays between the two gradients.
  std::optional<Figure> backward = {};  ///< Both gradients in one pass, if that is not their sum.
  Figure activations = 1.0;             ///< Sets the unit of memory.
  Figure resident = 0.0;                ///< Memory that is always in use, such as weights.
  Figure buffers = 0.0;                 ///< Memory in use all through the step, a microbatch.
  std::optional<Figure> offload_bandwidth = {};  ///< Memory a unit of time, for both ways together.
  bool per_stage = false;  ///< Lists have a number for each stage, which describes it alone.

  /// Refuses negative and non-finite numbers. Whatever takes costs does this first.
  void validate() const;
  bool operator==(const Costs&) const = default;
};

/// What each rank does, in order. One that exists has passed the checker: each action is there
/// once, memory returns to zero, and nothing deadlocks. Copies are cheap.
class Schedule {
 public:
  /// A row for each rank, with all of its sends and receives or with none.
  explicit Schedule(std::vector<std::vector<Action>> rows);

  const std::string& name() const;  ///< One of `names()`, "search" or "custom".
  int ranks() const;
  int stages() const;
  int microbatches() const;
  const std::vector<int>& placement() const;           ///< Each stage's rank.
  const std::vector<Action>& row(int64_t rank) const;  ///< The rank's line in a file.
  bool offloads() const;  ///< Whether any activations leave their rank.

  /// From `search`: no schedule of the kind searched has a lower objective.
  std::optional<double> lower_bound() const;

  /// What `rank` executes, with its sends and receives. Messages pair up by their order, and none
  /// deadlocks even if all block and share one queue. `costs` only say when best to post a receive,
  /// and must be the same on every rank. Unless `training`, there are only forwards.
  std::vector<Action> program(int64_t rank, const Costs& costs = {}, bool training = true) const;

  /// PyTorch's `compute_only` form or, with `transfers`, its `compute_comms` form. A schedule that
  /// came with its own transfers always keeps them.
  std::string csv(bool transfers = false) const;

  /// Compares the rows alone.
  bool operator==(const Schedule& other) const;

 private:
  friend Plan;
  explicit Schedule(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const Plan> plan_;
};

/// The names that `build` knows.
std::span<const std::string_view> names();

/// A published schedule. Only "interleaved" has a choice of `chunks`, the stages on each rank.
Schedule build(std::string_view name, int64_t ranks, int64_t microbatches,
               std::optional<int64_t> chunks = {});

/// Reads a file's bytes, however a spreadsheet or an editor saved them.
Schedule parse_csv(std::string_view bytes);

/// The same from a file. One that cannot be read is a `std::filesystem::filesystem_error`.
Schedule read_csv(const std::filesystem::path& path);

/// Saves `schedule.csv(transfers)`. The file is replaced whole, or left as it was.
void write_csv(const Schedule& schedule, const std::filesystem::path& path, bool transfers = false);

/// One step, with every action as early as it can be. Lists have a number for each rank.
class Report {
 public:
  struct Interval {
    Action action;
    double start;
    double finish;
  };

  double makespan = 0;                ///< From the first start to the last finish.
  std::vector<double> spans;          ///< From the rank's first start to its last finish.
  double span = 0;                    ///< The longest of them.
  std::vector<double> busy;           ///< The time that the rank computes.
  double bubble = 0;                  ///< The average rank's idle share of the makespan.
  double span_bubble = 0;             ///< The same, of the longest span.
  std::vector<double> peak_memory;    ///< In the unit of `Costs::activations`.
  std::vector<Action> critical_path;  ///< A chain of waits from time 0 to the makespan.

  /// The rank's computations in order, and then its copies in order.
  std::vector<Interval> times(int64_t rank) const;

  /// For a terminal, at most `columns` wide where that leaves room to draw. It may wrap.
  std::string timeline(int columns = 100) const;
  /// With each rank's memory curve.
  std::string svg() const;
  /// JSON for Perfetto.
  std::string trace(double microseconds_per_unit = 1000) const;

 private:
  friend Report simulate(const Schedule&, const Costs&);
  Report() = default;

  std::shared_ptr<const Simulation> simulation_;
};

/// The times and the memory of one step.
Report simulate(const Schedule& schedule, const Costs& costs = {});

/// Which of a report's times a search minimises.
enum class Objective { Makespan, Span };

struct SearchOptions {
  std::optional<Figure> memory = {};  ///< The cap on each rank's peak.
  int64_t chunks = 1;                 ///< Stages on each rank.
  Objective objective = Objective::Makespan;
  std::vector<int> placement = {};  ///< Each stage's rank. If empty, the search chooses.
};

/// The best schedule that a fixed amount of work finds, so always the same one. It offloads where
/// `costs` have a bandwidth and offloading pays.
Schedule search(int64_t ranks, int64_t microbatches, const Costs& costs = {},
                const SearchOptions& options = {});

}  // namespace tilewright::pipeline
