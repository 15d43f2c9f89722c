#include "pipeline/search/list_scheduler.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>

#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

class ListScheduler {
 public:
  ListScheduler(const Problem& problem, const Policy& policy)
      : problem_(problem),
        model_(problem.model),
        policy_(policy),
        microbatches_(problem.shape().microbatches),
        chains_(microbatches_),
        last_run_(problem.steps()),
        rows_(problem.shape().ranks) {
    const double interval = problem.interval;
    const std::vector<double> in_flight = full_speed_in_flight(problem);
    for (int stage = 0; stage < problem.shape().stages(); ++stage) {
      const Policy::Stage& own = policy.stages[stage];
      const double window = in_flight[stage] * policy.depth + policy.extra + own.extra;
      const auto due = [&](int step) { return problem.distance[step] * policy.stretch / interval; };
      stages_.push_back({.window = static_cast<int>(std::clamp<double>(window, 1, microbatches_)),
                         .forward_due = due(stage) - own.lead,
                         .backward_due = due(problem.backward_step(stage)) - policy.backward_lead});
    }
    for (int rank = 0; rank < problem.shape().ranks; ++rank) {
      ranks_.push_back({.end = problem.work[rank] * microbatches_ + problem.offset[rank],
                        .usable = problem.capacity[rank] - problem.temporary[rank]});
      rows_[rank].reserve(3 * problem.stages_of[rank].size() * microbatches_);
    }
  }

  Solution run() {
    wake(problem_.rank_at(0), 0);
    for (uint64_t step = 0; !decisions_.empty(); ++step) {
      poll_interrupt(step);
      const auto [time, rank] = decisions_.top();
      decisions_.pop();
      if (ranks_[rank].next_decision != time) continue;
      now_ = time;
      ranks_[rank].next_decision = kNever;
      decide(rank);
    }
    double score = 0;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      score = std::max(score, ranks_[rank].free + problem_.offset[rank]);
    }
    return {std::move(rows_), score};
  }

 private:
  struct RankState {
    double end;     ///< The rank's score if it never idles again.
    double usable;  ///< The capacity, less what an action needs only as it runs.
    double free = 0;
    double next_decision = kNever;  ///< When the rank next chooses an action.
    double level = 0;
    double held = 0;   ///< The part of `level` that the pending weight gradients would free.
    Row weights = {};  ///< A weight gradient for each input gradient so far.
    size_t weights_done = 0;
  };

  struct StageState {
    int window;
    double forward_due;
    double backward_due;
    int forwards = 0;
    int backwards = 0;
  };

  struct Option {
    Action action;
    double start;
    double due;
  };

  void wake(int rank, double time) {
    time = std::max(time, ranks_[rank].free);
    if (time >= ranks_[rank].next_decision) return;
    ranks_[rank].next_decision = time;
    decisions_.emplace(time, rank);
  }

  /// Fills `options_` with the rank's actions whose predecessors are already scheduled. Returns the
  /// earliest time at which any other action could become ready.
  double gather_options(int rank) {
    options_.clear();
    double next_arrival = kNever;
    const auto offer = [&](Action action, double due) {
      const auto [step, ready] = chains_[action.microbatch];
      const double arrival = std::max(ready, now_);
      const int wanted = problem_.step(action);
      if (step == wanted) {
        due = policy_.round_robin ? last_run_[step] : due + action.microbatch;
        return options_.push_back({action, arrival, due});
      }
      next_arrival =
          std::min(next_arrival, arrival + problem_.distance[wanted] - problem_.distance[step]);
    };
    // `next` is the first microbatch with a forward left on this rank. Later microbatches cannot
    // finish before it does, so they must leave it enough memory for all of the rank's stages. The
    // oldest microbatch can then always advance, which rules out deadlock.
    const std::vector<int>& stages = problem_.stages_of[rank];
    const int oldest = stages_[stages.front()].backwards;
    const int next = stages_[stages.back()].forwards;
    const double spare = ranks_[rank].usable - ranks_[rank].level + ranks_[rank].held;
    double spare_for_later = ranks_[rank].usable;
    for (const int stage : stages) {
      spare_for_later -=
          model_.stages[stage].activations() * std::max(stages_[stage].forwards - next, 1);
    }
    for (const int stage : stages) {
      const auto& [window, forward_due, backward_due, forwards, backwards] = stages_[stage];
      if (backwards < forwards) offer(act(stage, Kind::Input, backwards), backward_due);
      const double available = forwards == next ? spare : std::min(spare, spare_for_later);
      const bool fits = forwards == oldest || model_.stages[stage].activations() <= available;
      if (fits && forwards < std::min(microbatches_, backwards + window)) {
        offer(act(stage, Kind::Forward, forwards), forward_due);
      }
    }
    return next_arrival;
  }

  const Option* best_option() const {
    if (options_.empty()) return nullptr;
    const Option* best = &*std::ranges::min_element(options_, {}, &Option::start);
    const double horizon = best->start + policy_.patience * model_.cost(best->action).duration;
    for (const Option& option : options_) {
      if (option.start <= horizon && option.due < best->due) best = &option;
    }
    return best;
  }

  void decide(int rank) {
    RankState& state = ranks_[rank];
    const double next_arrival = gather_options(rank);
    const Option* best = best_option();
    const double start = best ? best->start : kNever;
    Action action = best ? best->action : Action{};
    if (action.kind == Kind::Input && policy_.stages[action.stage].fused)
      action.kind = Kind::Backward;
    const bool fits = !best || state.level + model_.cost(action).taken <= problem_.capacity[rank];

    if (state.weights_done < state.weights.size()) {
      const Action weight = state.weights[state.weights_done];
      const double gap = std::min(start, next_arrival) - state.free;
      const bool fills = gap >= policy_.gap * model_.cost(weight).duration ||
                         state.end + gap > score_bound_ + tolerance_;
      if (!fits || state.held > policy_.max_held || (gap > 0 && fills)) return run(rank, weight);
    }
    if (!best) return;
    if (start > now_ && next_arrival < start) return wake(rank, start);
    // If an input gradient does not fit, a whole backward does, since it keeps nothing afterwards.
    run(rank, fits || action.kind == Kind::Forward ? action : with_kind(action, Kind::Backward));
  }

  void run(int rank, Action action) {
    RankState& state = ranks_[rank];
    const bool weight = action.kind == Kind::Weight;
    Chain& chain = chains_[action.microbatch];
    const double start = weight ? state.free : std::max(state.free, chain.ready);
    state.end += start - state.free;
    score_bound_ = std::max(score_bound_, state.end);
    const ActionCost& cost = model_.cost(action);
    state.free = start + cost.duration;
    state.level += cost.net();
    rows_[rank].push_back(action);
    wake(rank, now_);

    const double held = model_.stages[action.stage].held();
    if (weight) {
      state.held -= held;
      ++state.weights_done;
      return;
    }
    if (action.kind == Kind::Input) {
      state.held += held;
      state.weights.push_back(with_kind(action, Kind::Weight));
    }
    ++(action.kind == Kind::Forward ? stages_[action.stage].forwards
                                    : stages_[action.stage].backwards);
    last_run_[chain.step] = static_cast<double>(rows_[rank].size());
    chain = {chain.step + 1, state.free + cost.delay};
    if (chain.step < problem_.steps()) wake(problem_.rank_at(chain.step), now_);
  }

  using Decision = std::pair<double, int>;

  const Problem& problem_;
  const CostModel& model_;
  const Policy& policy_;
  const int microbatches_;
  std::vector<RankState> ranks_;
  std::vector<StageState> stages_;
  std::vector<Chain> chains_;
  /// For each step, the length of its rank's row when it last ran.
  std::vector<double> last_run_;
  std::vector<Option> options_;
  std::priority_queue<Decision, std::vector<Decision>, std::greater<>> decisions_;
  Rows rows_;
  double now_ = 0;
  double score_bound_ = problem_.bound;  ///< The lowest score that is still possible.
  const double tolerance_ = policy_.tolerance * problem_.interval;
};

}  // namespace

std::vector<double> full_speed_in_flight(const Problem& problem) {
  std::vector<double> in_flight;
  for (int stage = 0; stage < problem.shape().stages(); ++stage) {
    const int back = problem.backward_step(stage);
    const double trip = problem.distance[back] - problem.distance[stage];
    in_flight.push_back((trip + problem.model.stages[stage].quickest_backward()) /
                        problem.interval);
  }
  return in_flight;
}

Solution list_schedule(const Problem& problem, const Policy& policy) {
  return ListScheduler(problem, policy).run();
}

}  // namespace tilewright::pipeline
