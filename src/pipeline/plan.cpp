#include "pipeline/plan.h"

#include <utility>

#include "pipeline/check.h"
#include "support/text.h"

namespace tilewright::pipeline {

std::vector<std::vector<int>> Shape::stages_by_rank() const {
  std::vector<std::vector<int>> found(ranks);
  for (int stage = 0; stage < stages(); ++stage) found[placement[stage]].push_back(stage);
  return found;
}

std::vector<int> looped_placement(int ranks, int chunks) {
  std::vector<int> placement(ranks * chunks);
  for (int stage = 0; stage < ranks * chunks; ++stage) placement[stage] = stage % ranks;
  return placement;
}

std::vector<int> zigzag_placement(int ranks, int chunks) {
  std::vector<int> placement = looped_placement(ranks, chunks);
  for (int stage = 0; stage < ranks * chunks; ++stage) {
    if (stage / ranks % 2 == 1) placement[stage] = ranks - 1 - placement[stage];
  }
  return placement;
}

void require_size(int64_t ranks, int64_t chunks, int64_t microbatches, int max_passes) {
  const auto require = [](std::string_view what, int64_t count, int most) {
    if (count < 1) throw ScheduleError(cat(what, " is ", count, "; it must be at least 1"));
    if (count > most) throw ScheduleError(cat(what, " is ", count, "; the limit is ", most));
  };
  require("ranks", ranks, kMaxRanks);
  require("chunks", chunks, kMaxStages);
  require("microbatches", microbatches, max_passes);
  require("ranks x chunks", ranks * chunks, kMaxStages);
  require("stages x microbatches", ranks * chunks * microbatches, max_passes);
}

void require_rank(const Shape& shape, int64_t rank) {
  if (rank < 0 || rank >= shape.ranks) {
    throw ScheduleError(cat("rank is ", rank, "; this schedule has ranks 0 to ", shape.ranks - 1));
  }
}

Schedule Plan::unchecked(Plan plan) {
  return Schedule(std::make_shared<const Plan>(std::move(plan)));
}

Action matching_transfer(Action transfer) {
  const auto [stage, kind, joined, microbatch] = transfer;
  switch (kind) {
    case Kind::SendForward: return act(stage + 1, Kind::ReceiveForward, microbatch);
    case Kind::ReceiveForward: return act(stage - 1, Kind::SendForward, microbatch);
    case Kind::SendBackward: return act(stage - 1, Kind::ReceiveBackward, microbatch);
    case Kind::ReceiveBackward: return act(stage + 1, Kind::SendBackward, microbatch);
    default: throw InternalError(cat(transfer.text(), " is no transfer"));
  }
}

Schedule::Schedule(Rows rows) : Schedule(checked(std::move(rows), place_in_rows)) {}

const std::string& Schedule::name() const { return plan_->name; }
int Schedule::ranks() const { return plan_->shape.ranks; }
int Schedule::stages() const { return plan_->shape.stages(); }
int Schedule::microbatches() const { return plan_->shape.microbatches; }
const std::vector<int>& Schedule::placement() const { return plan_->shape.placement; }
bool Schedule::offloads() const { return any_action(plan_->rows, is_offloading); }
std::optional<double> Schedule::lower_bound() const { return plan_->lower_bound; }
bool Schedule::operator==(const Schedule& other) const { return plan_->rows == other.plan_->rows; }

const Row& Schedule::row(int64_t rank) const {
  require_rank(plan_->shape, rank);
  return plan_->rows[rank];
}

}  // namespace tilewright::pipeline
