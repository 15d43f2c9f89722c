#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tilewright/pipeline.h"

namespace tilewright::pipeline {

inline constexpr int kMaxRanks = 4096;
inline constexpr int kMaxStages = 32768;
inline constexpr int kMaxPasses = 1 << 23;  ///< Stages times microbatches.

using Kind = Action::Kind;
using Row = std::vector<Action>;
using Rows = std::vector<Row>;

inline constexpr size_t kActionKinds = static_cast<size_t>(Kind::WaitReduceGradients) + 1;
inline constexpr Kind kComputations[] = {Kind::Forward, Kind::Input, Kind::Weight, Kind::Backward};

inline Action act(int stage, Kind kind, int microbatch) {
  return {.stage = static_cast<uint16_t>(stage), .kind = kind, .microbatch = microbatch};
}

inline Action with_kind(Action action, Kind kind) {
  return act(action.stage, kind, action.microbatch);
}

/// The action as if it had a cell of its own.
inline Action without_overlap(Action action) { return with_kind(action, action.kind); }

inline bool computes(Action action) { return action.kind <= Kind::Backward; }

/// Whether the action computes its stage's input gradient, alone or with the weight gradient.
inline bool computes_input_gradient(Action action) {
  return action.kind == Kind::Input || action.kind == Kind::Backward;
}

inline bool is_transfer(Action action) {
  return action.kind >= Kind::SendForward && action.kind <= Kind::ReceiveBackward;
}

inline bool is_send(Action action) {
  return action.kind == Kind::SendForward || action.kind == Kind::SendBackward;
}

inline bool is_offloading(Action action) {
  return action.kind >= Kind::Offload && action.kind <= Kind::Reload;
}

inline bool is_bookkeeping(Action action) { return action.kind > Kind::Reload; }

/// Which rank has which stage, and how many microbatches pass through.
struct Shape {
  int ranks = 0;
  int microbatches = 0;
  std::vector<int> placement;

  int stages() const { return static_cast<int>(placement.size()); }
  size_t passes() const { return placement.size() * microbatches; }

  /// A *pass* is one microbatch in one stage. This numbers the passes from 0 to `passes()`.
  size_t pass(int stage, int microbatch) const {
    return static_cast<size_t>(stage) * microbatches + microbatch;
  }
  size_t pass(Action action) const { return pass(action.stage, action.microbatch); }

  /// Whether `stage` and the next one exist and are on different ranks.
  bool crosses(int stage) const {
    return stage >= 0 && stage + 1 < stages() && placement[stage] != placement[stage + 1];
  }

  /// Each rank's stages, ascending.
  std::vector<std::vector<int>> stages_by_rank() const;
};

/// Stage s on rank s mod `ranks`.
std::vector<int> looped_placement(int ranks, int chunks);

/// Down the ranks and back up again, which for two chunks is a V.
std::vector<int> zigzag_placement(int ranks, int chunks);

/// Refuses counts below 1 and sizes past the limits.
void require_size(int64_t ranks, int64_t chunks, int64_t microbatches, int max_passes);

void require_rank(const Shape& shape, int64_t rank);

/// The contents of a `Schedule`.
struct Plan {
  static const std::shared_ptr<const Plan>& of(const Schedule& schedule) { return schedule.plan_; }

  /// Makes a `Schedule` without running the checker, for rows that are right by construction.
  static Schedule unchecked(Plan plan);

  std::string name;
  Shape shape;
  Rows rows;
  std::optional<double> lower_bound = {};
};

bool any_action(const Rows& rows, auto test) {
  return std::ranges::any_of(rows, [&](const Row& row) { return std::ranges::any_of(row, test); });
}

/// The receive that matches a send, or the send that matches a receive.
Action matching_transfer(Action transfer);

/// `Schedule::program` for every rank.
Rows programs(const Plan& plan, const Costs& costs, bool training);

}  // namespace tilewright::pipeline
