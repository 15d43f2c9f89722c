#include "pipeline/search/sweeper.h"

#include <algorithm>
#include <utility>

#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr int kKinds = std::size(kComputations);

/// The most actions that one move overtakes. Under a tight memory cap they can only move in groups.
constexpr size_t kMaxOvertaken = 4;

}  // namespace

/// The timing and memory of a few consecutive actions, starting at a rank's front.
struct Sweeper::Segment {
  double end;
  double level;
  double peak = 0;
  double longest = kNoPath;  ///< The longest path that leaves the segment along a chain.
};

Sweeper::Direction::Direction(const Problem& problem, bool reversed) {
  const int last = problem.steps() - 1;
  for (int index = 0; index < problem.shape().stages() * kKinds; ++index) {
    const Action action = act(index / kKinds, static_cast<Kind>(index % kKinds), 0);
    const ActionCost& cost = problem.model.cost(action);
    const int step = problem.step(action);
    const int next = std::clamp(reversed ? step - 1 : step + 1, 0, last);
    const int opens = (action.kind == Kind::Input) - (action.kind == Kind::Weight);
    const int own_step = reversed ? last - step : step;
    operations.push_back({
        .duration = cost.duration,
        .delay = next == step ? 0 : problem.delay_after(std::min(step, next)),
        .taken = reversed ? cost.freed : cost.taken,
        .net = reversed ? -cost.net() : cost.net(),
        .step = action.kind == Kind::Weight ? -1 : own_step,
        .next_rank = problem.rank_at(next),
        .opens = reversed ? -opens : opens,
        .may_fuse = action.kind != Kind::Forward && problem.may_fuse(action.stage),
    });
  }
  for (int step = 0; step <= last; ++step) {
    const double finish = problem.distance[last - step + 1] - problem.delay_after(last - step);
    distance.push_back(reversed ? -finish : problem.distance[step]);
  }
}

Sweeper::Sweeper(const Problem& problem, const Rows& rows, Random& random)
    : problem_(&problem),
      random_(&random),
      direction_(problem, true),
      opposite_(problem, false),
      ranks_(rows.size()),
      chains_(problem.shape().microbatches),
      open_(problem.shape().stages()) {
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    for (const Action action : rows[rank]) ranks_[rank].behind.push_back({action});
    std::ranges::reverse(ranks_[rank].behind);
    ranks_[rank].capacity = problem.capacity[rank];
  }
  sweep({});
  makes_moves_ = true;
}

inline const Sweeper::Operation& Sweeper::operation(const Node& node) const {
  return direction_.operations[node.action.stage * kKinds + static_cast<int>(node.action.kind)];
}

inline bool Sweeper::has_input(const Node& node) const {
  const int step = operation(node).step;
  return step < 0 || chains_[node.action.microbatch].step == step;
}

/// When the node's input arrives. This is a lower bound if the input has not been timed yet.
inline double Sweeper::arrival(const Node& node) const {
  const int step = operation(node).step;
  if (step < 0) return kNoPath;
  const Chain& chain = chains_[node.action.microbatch];
  return chain.ready + (direction_.distance[step] - direction_.distance[chain.step]);
}

inline void Sweeper::extend(Segment& segment, const Node& node) const {
  const Operation& added = operation(node);
  segment.end = std::max(segment.end, arrival(node)) + added.duration;
  segment.longest = std::max(segment.longest, segment.end + node.chain_path);
  segment.peak = std::max(segment.peak, segment.level + added.taken);
  segment.level += added.net;
}

/// How much shorter the longest path is with `changed` in place of `kept`, the next `length` nodes,
/// plus what the perturbation allows. The result is positive only if the move should be made.
inline double Sweeper::gain(const RankState& state, const Segment& kept, const Segment& changed,
                            size_t length) const {
  const double rest = state.rest(length);
  const double before = std::max(kept.longest, kept.end + rest);
  const double after = std::max(changed.longest, changed.end + rest);
  if (changed.peak > state.capacity || after > std::max(before, perturbation_.ceiling)) return 0;
  const Action front = state.next().action;
  const Kind kind = computes_input_gradient(front) ? Kind::Input : front.kind;
  const bool biased = perturbation_.bias > 0 && kind == perturbation_.kind &&
                      front.stage >= perturbation_.first_stage &&
                      front.stage <= perturbation_.last_stage;
  return before - after + perturbation_.noise * state.noise_share +
         (biased ? perturbation_.bias : 0);
}

/// Whether `later` may run before `first`. A stage's weight gradients are interchangeable, so the
/// second half of a split backward may overtake a first half while another backward is half done.
inline bool Sweeper::may_overtake(const Node& later, const Node& first, int& open) const {
  const Operation& a = operation(first);
  const Operation& b = operation(later);
  if (a.step >= 0 && b.step >= 0) {
    return a.step != b.step && first.action.microbatch != later.action.microbatch;
  }
  if (first.action.stage != later.action.stage) return true;
  const bool has_whole = first.action.kind == Kind::Backward || later.action.kind == Kind::Backward;
  if (problem_->in_order && has_whole) return false;
  open += b.opens;
  return &a != &b && open >= 0;
}

/// The number of actions to move ahead of the front. Sets `undecided` if a move might be better but
/// depends on an input that is not yet timed, unless `forced`.
inline size_t Sweeper::choose_postponement(RankState& state, bool forced) const {
  const Node& first = state.next();
  int open = open_[first.action.stage];
  Segment others{state.free, state.level};
  Segment kept = others;
  extend(kept, first);

  size_t best = 0;
  double best_gain = 0;
  bool exact = true;
  for (size_t count = 1; count <= std::min(kMaxOvertaken, state.ahead.size() - 1); ++count) {
    const Node& later = state.next(count);
    if (!may_overtake(later, first, open)) break;
    exact = exact && has_input(later);
    if (!exact && (forced || best > 0)) break;
    extend(kept, later);
    extend(others, later);
    Segment changed = others;
    extend(changed, first);
    const double found = gain(state, kept, changed, count + 1);
    if (found <= best_gain) continue;
    state.undecided = !exact;
    if (!exact) break;
    best = count;
    best_gain = found;
  }
  return best;
}

/// Splits the backward at the front, or fuses the two halves there, if that is a gain.
void Sweeper::split_or_fuse(RankState& state) {
  const bool fused = state.next().action.kind == Kind::Backward;
  const bool halved = state.ahead.size() > 1 &&
                      state.next().action.stage == state.next(1).action.stage &&
                      operation(state.next()).opens > 0 && operation(state.next(1)).opens < 0;
  if (!fused && !halved) return;
  if (halved && problem_->in_order && open_[state.next().action.stage] > 0) return;
  const Node chained = state.next(halved && reversed_ ? 1 : 0);
  if (!has_input(chained)) return;

  const Node whole{with_kind(chained.action, Kind::Backward), chained.chain_path};
  Node first{with_kind(chained.action, Kind::Input), chained.chain_path};
  Node second{with_kind(chained.action, Kind::Weight)};
  if (reversed_) std::swap(first, second);
  Segment as_whole{state.free, state.level};
  Segment as_halves = as_whole;
  extend(as_whole, whole);
  extend(as_halves, first);
  extend(as_halves, second);
  if (fused && gain(state, as_whole, as_halves, 1) > 0) {
    state.ahead.back() = second;
    state.ahead.push_back(first);
  } else if (halved && gain(state, as_halves, as_whole, 2) > 0) {
    state.ahead.pop_back();
    state.ahead.back() = whole;
  }
}

/// Times the node at the front, and moves past it.
inline void Sweeper::time_front(RankState& state) {
  poll_interrupt(state.ahead.size());
  Node node{state.next().action};
  state.ahead.pop_back();
  const Operation& done = operation(node);
  if (done.step >= 0) {
    Chain& chain = chains_[node.action.microbatch];
    node.chain_path = chain.ready;
    state.free = std::max(state.free, chain.ready);
    chain = {done.step + 1, state.free + done.duration + done.delay};
    if (std::exchange(ranks_[done.next_rank].blocked, false))
      ready_ranks_.push_back(done.next_rank);
  }
  node.rest = state.free += done.duration;
  state.level += done.net;
  open_[node.action.stage] += done.opens;
  state.behind.push_back(node);

  // Mostly small, and at times below 0, so that a tie can go either way.
  const double draw = random_->uniform();
  state.noise_share = draw * draw * draw - 0.05;
}

void Sweeper::advance(RankState& state, bool forced) {
  state.undecided = false;
  for (; !state.ahead.empty() && has_input(state.next()); forced = false) {
    if (makes_moves_ && operation(state.next()).may_fuse) split_or_fuse(state);
    const size_t passed = makes_moves_ ? choose_postponement(state, forced) : 0;
    if (state.undecided) break;
    const auto front = state.ahead.rbegin();
    if (passed > 0) std::rotate(front, front + 1, front + 1 + static_cast<ptrdiff_t>(passed));
    for (size_t count = std::max<size_t>(passed, 1); count > 0; --count) time_front(state);
  }
  state.blocked = true;
}

void Sweeper::reverse_time() {
  reversed_ = !reversed_;
  std::swap(direction_, opposite_);
  std::ranges::fill(chains_, Chain{.ready = kNoPath});
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    RankState& state = ranks_[rank];
    std::swap(state.behind, state.ahead);
    state.free = reversed_ ? problem_->offset[rank] : 0;
    state.offset = reversed_ ? 0 : problem_->offset[rank];
    state.level = 0;
    state.blocked = false;
    ready_ranks_.push_back(rank);
  }
}

double Sweeper::sweep(const Perturbation& perturbation) {
  perturbation_ = perturbation;
  reverse_time();
  for (;;) {
    while (!ready_ranks_.empty()) {
      RankState& state = ranks_[ready_ranks_.back()];
      ready_ranks_.pop_back();
      advance(state, false);
    }
    // No rank can advance. Of the ranks that are waiting for an input in order to evaluate a move,
    // the one with the earliest time gives up that move and continues.
    RankState* first = nullptr;
    for (RankState& state : ranks_) {
      if (state.undecided && (!first || state.free < first->free)) first = &state;
    }
    if (!first) break;
    advance(*first, true);
  }
  double score = 0;
  for (const RankState& state : ranks_) score = std::max(score, state.free + state.offset);
  return score;
}

void Sweeper::save(Rows& rows) const {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    rows[rank].clear();
    for (const Node& node : ranks_[rank].behind) rows[rank].push_back(node.action);
    if (reversed_) std::ranges::reverse(rows[rank]);
  }
}

}  // namespace tilewright::pipeline
