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

// The private contents of a `Schedule` and of a `Report`.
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
    Offload,      ///< Starts copying out the activations that the forward saved.
    WaitOffload,  ///< Waits for that copy, which frees the memory.
    Reload,       ///< Allocates the memory again and starts the copy back.
    // PyTorch's bookkeeping actions, which a file may contain. They take no time in a simulation.
    WaitSendForward,
    WaitSendBackward,
    Unshard,
    Reshard,
    ReduceGradients,
    WaitReduceGradients,
  };

  uint16_t stage = 0;
  Kind kind = Kind::Forward;
  bool joined = false;     ///< In one OVERLAP_F_B cell with the action before, and run after it.
  int32_t microbatch = 0;  ///< -1 for the kinds that have none.

  /// From PyTorch's grammar, as in "0F3" or "1RECV_F3".
  static Action parse(std::string_view cell);
  std::string text() const;            ///< The text that `parse` reads.
  std::string_view kind_text() const;  ///< The kind alone, as in "F" or "RECV_F".

  bool operator==(const Action&) const = default;
};

/// One number for every rank, or a number for each.
using Figure = std::variant<double, std::vector<double>>;

/// The times, in any one unit, and the memory of one microbatch in all of one rank's layers. The
/// rank's stages share them evenly.
struct Costs {
  Figure forward = 1.0;
  Figure backward_input = 0.5;
  Figure backward_weight = 0.5;
  Figure transfer = 0.0;  ///< The delay from the sender's finish to the receiver's start.
  Figure held = 1.0;      ///< The share of the activations that stays between the two gradients.
  std::optional<Figure> backward = {};  ///< Both gradients in one pass, if that is not their sum.
  Figure activations = 1.0;             ///< Sets the unit of memory.
  Figure resident = 0.0;                ///< Memory that is always in use, such as weights.
  Figure buffers = 0.0;                 ///< Memory for each microbatch, in use throughout the step.
  std::optional<Figure> offload_bandwidth = {};  ///< Memory copied per unit of time.
  bool per_stage = false;  ///< Lists have a number for each stage, not for each rank.

  /// Refuses negative and non-finite numbers. Every function that takes costs calls this first.
  void validate() const;
  bool operator==(const Costs&) const = default;
};

/// What each rank does, in order. Every schedule has passed the checker: each action appears once,
/// memory returns to zero, and nothing deadlocks. Copies are cheap.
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

  /// The actions that `rank` executes, with its sends and receives. Messages pair up by their
  /// order, and cannot deadlock even if all of them block and share one queue. `costs` only decide
  /// when receives are posted, and must be the same on every rank. Unless `training`, only forwards
  /// remain.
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

/// `parse_csv` of a file. Throws `std::filesystem::filesystem_error` if the file cannot be read.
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
  double span = 0;                    ///< The longest of `spans`.
  std::vector<double> busy;           ///< The time that the rank computes.
  double bubble = 0;                  ///< The average rank's idle share of the makespan.
  double span_bubble = 0;             ///< The average rank's idle share of `span`.
  std::vector<double> peak_memory;    ///< In the unit of `Costs::activations`.
  std::vector<Action> critical_path;  ///< A chain of waits from time 0 to the makespan.

  /// The rank's computations in order, and then its copies in order.
  std::vector<Interval> times(int64_t rank) const;

  /// A picture for a terminal, at most `columns` wide if that leaves room to draw. It may wrap.
  std::string timeline(int columns = 100) const;
  /// An SVG picture, with each rank's memory curve.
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

/// The best schedule that a fixed amount of work finds, so the result is deterministic. The
/// schedule offloads activations if `costs` have a bandwidth and offloading makes the step faster.
Schedule search(int64_t ranks, int64_t microbatches, const Costs& costs = {},
                const SearchOptions& options = {});

/// Figures are for each layer, but `memory` is for each rank.
struct PartitionOptions {
  std::optional<Figure> memory = {};
  /// The memory that a layer keeps if it is recomputed. Without it, no layer is.
  std::optional<Figure> checkpoint = {};
  Figure temporary = 0.0;  ///< The memory that a layer's passes need only as they run.
  /// Each stage sums its weight gradients in the order of the microbatches, so that their bits do
  /// not depend on the schedule.
  bool reproducible = false;
};

/// A model's layers as one stage for each rank, and the schedule for those.
struct Partition {
  std::vector<int> starts;      ///< Each stage's first layer.
  std::vector<int> recomputed;  ///< The layers whose forward runs again in their backward.
  Costs costs;                  ///< Those of the stages.
  Schedule schedule;
  double lower_bound = 0;  ///< No cut, recomputation and schedule have a shorter makespan.
};

/// Chooses the cut, the recomputed layers and the schedule together. Each of `costs` is one number
/// for every layer or a list with a number for each, and at least one must be a list.
Partition partition(int64_t ranks, int64_t microbatches, const Costs& costs,
                    const PartitionOptions& options = {});

}  // namespace tilewright::pipeline
