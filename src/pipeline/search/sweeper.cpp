#include "pipeline/search/sweeper.h"

#include <algorithm>
#include <utility>
#include "support/interrupt.h"

namespace tilewright::pipeline {
namespace {

constexpr int kKinds = std::size(kComputations);

/// The most actions that one move passes. Under a tight cap they can only move in groups.
constexpr size_t kReach = 4;

}  // namespace

/// Some actions in a row, from a lane's front on.
struct Sweeper::Run {
  double end;
  double level;
  double peak = 0;
  double longest = kNoPath;  ///< Of the paths that leave along a chain.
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
      lanes_(rows.size()),
      chains_(problem.shape().microbatches),
      open_(problem.shape().stages()) {
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    for (const Action action : rows[rank]) lanes_[rank].behind.push_back({action});
    std::ranges::reverse(lanes_[rank].behind);
    lanes_[rank].room = problem.room[rank];
  }
  sweep({});
  moving_ = true;
}

inline const Sweeper::Operation& Sweeper::operation(const Node& node) const {
  return direction_.operations[node.action.stage * kKinds + static_cast<int>(node.action.kind)];
}

inline bool Sweeper::has_input(const Node& node) const {
  const int step = operation(node).step;
  return step < 0 || chains_[node.action.microbatch].step == step;
}

/// Exact if the node has its input, and otherwise the soonest possible.
inline double Sweeper::arrival(const Node& node) const {
  const int step = operation(node).step;
  if (step < 0) return kNoPath;
  const Chain& chain = chains_[node.action.microbatch];
  return chain.ready + (direction_.distance[step] - direction_.distance[chain.step]);
}

inline void Sweeper::extend(Run& run, const Node& node) const {
  const Operation& added = operation(node);
  run.end = std::max(run.end, arrival(node)) + added.duration;
  run.longest = std::max(run.longest, run.end + node.beyond);
  run.peak = std::max(run.peak, run.level + added.taken);
  run.level += added.net;
}

/// How much better `changed` is than `kept`, the lane's next `length` nodes, counting the harm that
/// is allowed. It is not positive if `changed` will not do.
inline double Sweeper::gain(const Lane& lane, const Run& kept, const Run& changed,
                            size_t length) const {
  const double rest = lane.rest(length);
  const double before = std::max(kept.longest, kept.end + rest);
  const double after = std::max(changed.longest, changed.end + rest);
  if (changed.peak > lane.room || after > std::max(before, licence_.ceiling)) return 0;
  const Action front = lane.next().action;
  const Kind kind = propagates(front) ? Kind::Input : front.kind;
  const bool pushed = licence_.push > 0 && kind == licence_.kind &&
                      front.stage >= licence_.first_stage && front.stage <= licence_.last_stage;
  return before - after + licence_.noise * lane.luck + (pushed ? licence_.push : 0);
}

/// Weight gradients are interchangeable, so the second half of a backward may pass the first half
/// of another as long as one is still `open`.
inline bool Sweeper::may_overtake(const Node& later, const Node& first, int& open) const {
  const Operation& a = operation(first);
  const Operation& b = operation(later);
  if (a.step >= 0 && b.step >= 0) {
    return a.step != b.step && first.action.microbatch != later.action.microbatch;
  }
  if (first.action.stage != later.action.stage) return true;
  open += b.opens;
  return &a != &b && open >= 0;
}

/// The number of actions to put ahead of the one at the front.
inline size_t Sweeper::choose_postponement(Lane& lane, bool forced) const {
  const Node& first = lane.next();
  int open = open_[first.action.stage];
  Run others{lane.free, lane.level};
  Run kept = others;
  extend(kept, first);

  size_t best = 0;
  double best_gain = 0;
  bool exact = true;
  for (size_t count = 1; count <= std::min(kReach, lane.ahead.size() - 1); ++count) {
    const Node& later = lane.next(count);
    if (!may_overtake(later, first, open)) break;
    exact = exact && has_input(later);
    if (!exact && (forced || best > 0)) break;
    extend(kept, later);
    extend(others, later);
    Run changed = others;
    extend(changed, first);
    const double found = gain(lane, kept, changed, count + 1);
    if (found <= best_gain) continue;
    lane.undecided = !exact;
    if (!exact) break;
    best = count;
    best_gain = found;
  }
  return best;
}

/// Splits the backward at the front, or fuses the two halves there.
void Sweeper::split_or_fuse(Lane& lane) {
  const bool fused = lane.next().action.kind == Kind::Backward;
  const bool halved = lane.ahead.size() > 1 &&
                      lane.next().action.stage == lane.next(1).action.stage &&
                      operation(lane.next()).opens > 0 && operation(lane.next(1)).opens < 0;
  if (!fused && !halved) return;
  const Node chained = lane.next(halved && reversed_ ? 1 : 0);
  if (!has_input(chained)) return;

  const Node whole{with_kind(chained.action, Kind::Backward), chained.beyond};
  Node first{with_kind(chained.action, Kind::Input), chained.beyond};
  Node second{with_kind(chained.action, Kind::Weight)};
  if (reversed_) std::swap(first, second);
  Run as_whole{lane.free, lane.level};
  Run as_halves = as_whole;
  extend(as_whole, whole);
  extend(as_halves, first);
  extend(as_halves, second);
  if (fused && gain(lane, as_whole, as_halves, 1) > 0) {
    lane.ahead.back() = second;
    lane.ahead.push_back(first);
  } else if (halved && gain(lane, as_halves, as_whole, 2) > 0) {
    lane.ahead.pop_back();
    lane.ahead.back() = whole;
  }
}

/// Times the node at the front, and moves past it.
inline void Sweeper::pass(Lane& lane) {
  poll_interrupt(lane.ahead.size());
  Node node{lane.next().action};
  lane.ahead.pop_back();
  const Operation& done = operation(node);
  if (done.step >= 0) {
    Chain& chain = chains_[node.action.microbatch];
    node.beyond = chain.ready;
    lane.free = std::max(lane.free, chain.ready);
    chain = {done.step + 1, lane.free + done.duration + done.delay};
    if (std::exchange(lanes_[done.next_rank].asleep, false)) woken_.push_back(done.next_rank);
  }
  node.rest = lane.free += done.duration;
  lane.level += done.net;
  open_[node.action.stage] += done.opens;
  lane.behind.push_back(node);

  // Mostly small, and at times below 0, so that a tie can go either way.
  const double draw = random_->uniform();
  lane.luck = draw * draw * draw - 0.05;
}

void Sweeper::advance(Lane& lane, bool forced) {
  lane.undecided = false;
  for (; !lane.ahead.empty() && has_input(lane.next()); forced = false) {
    if (moving_ && operation(lane.next()).may_fuse) split_or_fuse(lane);
    const size_t passed = moving_ ? choose_postponement(lane, forced) : 0;
    if (lane.undecided) break;
    const auto front = lane.ahead.rbegin();
    if (passed > 0) std::rotate(front, front + 1, front + 1 + static_cast<ptrdiff_t>(passed));
    for (size_t count = std::max<size_t>(passed, 1); count > 0; --count) pass(lane);
  }
  lane.asleep = true;
}

void Sweeper::turn_round() {
  reversed_ = !reversed_;
  std::swap(direction_, opposite_);
  std::ranges::fill(chains_, Chain{.ready = kNoPath});
  for (int rank = 0; rank < std::ssize(lanes_); ++rank) {
    Lane& lane = lanes_[rank];
    std::swap(lane.behind, lane.ahead);
    lane.free = reversed_ ? problem_->credit[rank] : 0;
    lane.credit = reversed_ ? 0 : problem_->credit[rank];
    lane.level = 0;
    lane.asleep = false;
    woken_.push_back(rank);
  }
}

double Sweeper::sweep(const Licence& licence) {
  licence_ = licence;
  turn_round();
  for (;;) {
    while (!woken_.empty()) {
      Lane& lane = lanes_[woken_.back()];
      woken_.pop_back();
      advance(lane, false);
    }
    // All wait to learn of a move, so the one that is furthest behind must go without.
    Lane* first = nullptr;
    for (Lane& lane : lanes_) {
      if (lane.undecided && (!first || lane.free < first->free)) first = &lane;
    }
    if (!first) break;
    advance(*first, true);
  }
  double score = 0;
  for (const Lane& lane : lanes_) score = std::max(score, lane.free + lane.credit);
  return score;
}

void Sweeper::save(Rows& rows) const {
  for (size_t rank = 0; rank < lanes_.size(); ++rank) {
    rows[rank].clear();
    for (const Node& node : lanes_[rank].behind) rows[rank].push_back(node.action);
    if (reversed_) std::ranges::reverse(rows[rank]);
  }
}

}  // namespace tilewright::pipeline
