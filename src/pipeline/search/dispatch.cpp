#include "pipeline/search/dispatch.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

class Dispatcher {
 public:
  Dispatcher(const Problem& problem, const Policy& policy)
      : problem_(problem),
        model_(problem.model),
        policy_(policy),
        microbatches_(problem.shape().microbatches),
        chains_(microbatches_),
        last_turn_(problem.steps()),
        rows_(problem.shape().ranks) {
    const double period = problem.interval();
    latest_ = problem.bound;
    tolerance_ = policy.tolerance * period;
    const std::vector<double> flight = natural_flight(problem);
    for (int stage = 0; stage < problem.shape().stages(); ++stage) {
      const Policy::Stage& own = policy.stages[stage];
      const double window = flight[stage] * policy.depth + policy.extra + own.extra;
      const auto due = [&](int step) { return problem.distance[step] * policy.stretch / period; };
      stages_.push_back({.window = static_cast<int>(std::clamp<double>(window, 1, microbatches_)),
                         .forward_due = due(stage) - own.lead,
                         .backward_due = due(problem.backward_step(stage)) - policy.backward_lead});
    }
    for (int rank = 0; rank < problem.shape().ranks; ++rank) {
      ranks_.push_back({.end = problem.work(rank) * microbatches_ + problem.credit[rank],
                        .lasting_room = problem.room[rank] - problem.temporary(rank)});
      rows_[rank].reserve(3 * problem.stages_of[rank].size() * microbatches_);
    }
  }

  Solution run() {
    wake(problem_.rank_at(0), 0);
    for (uint64_t step = 0; !alarms_.empty(); ++step) {
      poll_interrupt(step);
      const auto [time, rank] = alarms_.top();
      alarms_.pop();
      if (ranks_[rank].alarm != time) continue;
      now_ = time;
      ranks_[rank].alarm = kNever;
      decide(rank);
    }
    double score = 0;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      score = std::max(score, ranks_[rank].free + problem_.credit[rank]);
    }
    return {std::move(rows_), score};
  }

 private:
  struct RankState {
    double end;           ///< Its score if it never idles again.
    double lasting_room;  ///< The capacity, less what an action needs only as it runs.
    double free = 0;
    double alarm = kNever;  ///< When it next decides.
    double level = 0;
    double held = 0;   ///< The part of `level` that weight gradients would free.
    Row weights = {};  ///< One for each input gradient so far.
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
    if (time >= ranks_[rank].alarm) return;
    ranks_[rank].alarm = time;
    alarms_.emplace(time, rank);
  }

  /// Lists the steps whose inputs are on their way, and returns the soonest that any other could
  /// be.
  double gather_options(int rank) {
    options_.clear();
    double unforeseen = kNever;
    const auto offer = [&](Action action, double due) {
      const auto [step, ready] = chains_[action.microbatch];
      const double arrival = std::max(ready, now_);
      const int wanted = problem_.step(action);
      if (step == wanted) {
        due = policy_.takes_turns ? last_turn_[step] : due + action.microbatch;
        return options_.push_back({action, arrival, due});
      }
      unforeseen =
          std::min(unforeseen, arrival + problem_.distance[wanted] - problem_.distance[step]);
    };
    // A forward must leave room for the rank's oldest microbatch to get through all of its stages,
    // which keeps the oldest of all moving, and so rules out deadlock.
    const std::vector<int>& stages = problem_.stages_of[rank];
    const int oldest = stages_[stages.front()].backwards;
    double spare = ranks_[rank].lasting_room - ranks_[rank].level + ranks_[rank].held;
    for (const int stage : stages) {
      if (stages_[stage].forwards == oldest) spare -= model_.stages[stage].activations();
    }
    for (const int stage : stages) {
      const auto& [window, forward_due, backward_due, forwards, backwards] = stages_[stage];
      if (backwards < forwards) offer(act(stage, Kind::Input, backwards), backward_due);
      const bool has_room = forwards == oldest || model_.stages[stage].activations() <= spare;
      if (has_room && forwards < std::min(microbatches_, backwards + window)) {
        offer(act(stage, Kind::Forward, forwards), forward_due);
      }
    }
    return unforeseen;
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
    const double unforeseen = gather_options(rank);
    const Option* best = best_option();
    const double start = best ? best->start : kNever;
    Action action = best ? best->action : Action{};
    if (action.kind == Kind::Input && policy_.stages[action.stage].fused)
      action.kind = Kind::Backward;
    const bool fits = !best || state.level + model_.cost(action).taken <= problem_.room[rank];

    if (state.weights_done < state.weights.size()) {
      const Action weight = state.weights[state.weights_done];
      const double gap = std::min(start, unforeseen) - state.free;
      const bool fills = gap >= policy_.gap * model_.cost(weight).duration ||
                         state.end + gap > latest_ + tolerance_;
      if (!fits || state.held > policy_.most_held || (gap > 0 && fills)) return run(rank, weight);
    }
    if (!best) return;
    if (start > now_ && unforeseen < start) return wake(rank, start);
    // Where the two halves of a backward hold more than there is, the whole one does not.
    run(rank, fits || action.kind == Kind::Forward ? action : with_kind(action, Kind::Backward));
  }

  void run(int rank, Action action) {
    RankState& state = ranks_[rank];
    const bool weight = action.kind == Kind::Weight;
    Chain& chain = chains_[action.microbatch];
    const double start = weight ? state.free : std::max(state.free, chain.ready);
    state.end += start - state.free;
    latest_ = std::max(latest_, state.end);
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
    last_turn_[chain.step] = static_cast<double>(rows_[rank].size());
    chain = {chain.step + 1, state.free + cost.delay};
    if (chain.step < problem_.steps()) wake(problem_.rank_at(chain.step), now_);
  }

  using Alarm = std::pair<double, int>;

  const Problem& problem_;
  const Model& model_;
  const Policy& policy_;
  const int microbatches_;
  std::vector<RankState> ranks_;
  std::vector<StageState> stages_;
  std::vector<Chain> chains_;
  std::vector<double> last_turn_;  ///< For each step, its latest place in its row.
  std::vector<Option> options_;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  Rows rows_;
  double now_ = 0;
  double latest_;  ///< The score that is certain by now.
  double tolerance_;
};

}  // namespace

std::vector<double> natural_flight(const Problem& problem) {
  const double period = problem.interval();
  std::vector<double> flight;
  for (int stage = 0; stage < problem.shape().stages(); ++stage) {
    const int back = problem.backward_step(stage);
    const double trip = problem.distance[back] - problem.distance[stage];
    flight.push_back((trip + problem.model.stages[stage].quickest_backward()) / period);
  }
  return flight;
}

Solution dispatch(const Problem& problem, const Policy& policy) {
  return Dispatcher(problem, policy).run();
}

}  // namespace tilewright::pipeline
