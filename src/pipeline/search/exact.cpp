// Branch and bound. Each node picks the available action that would finish first, and branches two
// ways: that action runs next on its rank, or it is barred until the rank has run another action.

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "pipeline/search/methods.h"
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr double kNoDeadline = std::numeric_limits<double>::infinity();

class ExactSearch {
 public:
  ExactSearch(const Problem& problem, Solution& best, int64_t effort)
      : problem_(problem),
        model_(problem.model),
        shape_(problem.shape()),
        best_(best),
        effort_(effort),
        rows_(shape_.ranks),
        stages_(shape_.stages()),
        chains_(shape_.microbatches) {
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      ranks_.push_back({.work_left = problem.work[rank] * shape_.microbatches});
    }
  }

  bool run() {
    branch();
    return effort_ > 0;
  }

 private:
  struct RankState {
    double free = 0;
    double level = 0;
    double work_left = 0;
    /// The rank's next action must start before this, or a barred action would fit ahead of it.
    double deadline = kNoDeadline;
  };

  struct StageState {
    int forwards = 0;
    int backwards = 0;
    int waiting = 0;  ///< Pending weight gradients.
    /// For each kind, the length that the rank's row must reach before that kind is allowed again.
    std::array<size_t, 4> barred_until = {};
  };

  struct Choice {
    Action action;
    double start;
    double finish;
  };

  double bound() const {
    double bound = 0;
    for (const auto& [step, ready] : chains_)
      bound = std::max(bound, ready + problem_.remainder[step]);
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      const double start = std::max(ranks_[rank].free, earliest_work(rank));
      bound = std::max(bound, start + ranks_[rank].work_left + problem_.offset[rank]);
    }
    return bound;
  }

  /// The earliest time at which the rank can have an action to run, or 0 if it has finished.
  double earliest_work(int rank) const {
    double earliest = kNoDeadline;
    const auto await = [&](int microbatch, int step) {
      if (microbatch == shape_.microbatches) return;
      const Chain& chain = chains_[microbatch];
      earliest =
          std::min(earliest, chain.ready + problem_.distance[step] - problem_.distance[chain.step]);
    };
    for (const int stage : problem_.stages_of[rank]) {
      if (stages_[stage].waiting > 0) return 0;
      await(stages_[stage].forwards, stage);
      await(stages_[stage].backwards, problem_.backward_step(stage));
    }
    return earliest == kNoDeadline ? 0 : earliest;
  }

  std::optional<Choice> first_to_finish() const {
    std::optional<Choice> first;
    const auto consider = [&](Action action) {
      const int rank = shape_.placement[action.stage];
      const RankState& state = ranks_[rank];
      double start = state.free;
      if (action.kind != Kind::Weight) {
        if (action.microbatch == shape_.microbatches) return;
        if (chains_[action.microbatch].step != problem_.step(action)) return;
        start = std::max(start, chains_[action.microbatch].ready);
      }
      if (rows_[rank].size() < stages_[action.stage].barred_until[static_cast<int>(action.kind)])
        return;
      if (start >= state.deadline) return;
      if (state.level + model_.cost(action).taken > problem_.capacity[rank]) return;
      const double finish = start + model_.cost(action).duration;
      if (!first || finish < first->finish) first = {action, start, finish};
    };
    for (int stage = 0; stage < shape_.stages(); ++stage) {
      const StageState& state = stages_[stage];
      consider(act(stage, Kind::Forward, state.forwards));
      consider(act(stage, Kind::Input, state.backwards));
      if (problem_.may_fuse(stage) && !(problem_.in_order && state.waiting > 0))
        consider(act(stage, Kind::Backward, state.backwards));
      if (state.waiting > 0) consider(act(stage, Kind::Weight, 0));
    }
    return first;
  }

  void branch() {
    if (--effort_ <= 0) return;
    poll_interrupt(effort_);
    const double score = bound();
    if (!beats(score, best_.score)) return;
    if (const std::optional<Choice> choice = first_to_finish()) {
      take(*choice);
      bar(*choice);
    } else if (std::ranges::all_of(stages_, [&](const StageState& stage) {
                 return stage.backwards == shape_.microbatches && stage.waiting == 0;
               })) {
      best_ = {rows_, score};
      number_weight_gradients(best_.rows, shape_.stages());
    }
  }

  void take(const Choice& choice) {
    const Action action = choice.action;
    const int rank = shape_.placement[action.stage];
    const StageCosts& costs = model_.stages[action.stage];
    RankState& state = ranks_[rank];
    StageState& stage = stages_[action.stage];
    Chain& chain = chains_[action.microbatch];
    const auto before = std::tuple(state, stage, chain);

    // `work_left` counts the quicker form of each backward until the form is chosen.
    const double counted =
        computes_input_gradient(action) ? costs.quickest_backward() : model_.cost(action).duration;
    state = {.free = choice.finish,
             .level = state.level + model_.cost(action).net(),
             .work_left = state.work_left - counted +
                          (action.kind == Kind::Input ? costs.time(Kind::Weight) : 0)};
    stage.forwards += action.kind == Kind::Forward;
    stage.backwards += computes_input_gradient(action);
    stage.waiting += (action.kind == Kind::Input) - (action.kind == Kind::Weight);
    if (action.kind != Kind::Weight)
      chain = {chain.step + 1, choice.finish + costs[action.kind].delay};
    rows_[rank].push_back(action);
    branch();
    rows_[rank].pop_back();
    std::tie(state, stage, chain) = before;
  }

  void bar(const Choice& choice) {
    const Action action = choice.action;
    const int rank = shape_.placement[action.stage];
    RankState& state = ranks_[rank];
    StageState& stage = stages_[action.stage];
    const auto before = std::tuple(state, stage);

    stage.barred_until[static_cast<int>(action.kind)] = rows_[rank].size() + 1;
    // Running the barred action in an idle gap is never worse than idling, unless the action takes
    // memory that another action needs, or decides whether a backward is split.
    const bool competes = problem_.stages_of[rank].size() > 1 || problem_.may_fuse(action.stage);
    const bool harmless = action.kind == Kind::Forward
                              ? !competes
                              : action.kind == Kind::Weight || !problem_.may_fuse(action.stage);
    if (harmless) state.deadline = std::min(state.deadline, choice.finish);
    branch();
    std::tie(state, stage) = before;
  }

  const Problem& problem_;
  const CostModel& model_;
  const Shape& shape_;
  Solution& best_;
  int64_t effort_;
  Rows rows_;
  std::vector<RankState> ranks_;
  std::vector<StageState> stages_;
  std::vector<Chain> chains_;
};

}  // namespace

bool search_exactly(const Problem& problem, Solution& best, int64_t effort) {
  return ExactSearch(problem, best, effort).run();
}

}  // namespace tilewright::pipeline
