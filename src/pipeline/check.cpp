#include "pipeline/check.h"

#include <map>
#include <utility>

#include "pipeline/tasks.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

/// Which kinds of action one pass has had.
class Kinds {
 public:
  bool has(Kind kind) const { return bits_ >> static_cast<int>(kind) & 1; }
  void add(Kind kind) { bits_ |= 1 << static_cast<int>(kind); }
  bool propagated() const { return has(Kind::Input) || has(Kind::Backward); }

 private:
  uint16_t bits_ = 0;
};

class Checker {
 public:
  Checker(Plan& plan, const Locate& locate)
      : plan_(plan),
        shape_(plan.shape),
        locate_(locate),
        has_transfers_(any_action(plan.rows, is_transfer)) {}

  void run() {
    infer_shape();
    seen_.resize(shape_.passes());
    for_each([&](Spot spot) { check_order(spot); });
    check_complete();
    if (has_transfers_) check_pairing();
    check_progress();
  }

 private:
  Action at(Spot spot) const { return plan_.rows[spot.rank][spot.index]; }
  std::string where(Spot spot) const { return locate_(spot.rank, spot.index); }

  [[noreturn]] void refuse(Spot spot, const auto&... cause) const {
    throw ScheduleError(cat(where(spot), ": ", at(spot).text(), " ", cause...));
  }

  void for_each(auto visit) const {
    for (int rank = 0; rank < std::ssize(plan_.rows); ++rank) {
      for (size_t index = 0; index < plan_.rows[rank].size(); ++index) {
        poll_interrupt(index);
        visit(Spot{rank, index});
      }
    }
  }

  /// The first action that passes `test`, of which there must be one.
  Spot find(auto test) const {
    std::optional<Spot> found;
    for_each([&](Spot spot) {
      if (!found && test(at(spot))) found = spot;
    });
    return found.value();
  }

  Spot find_action(Action wanted) const {
    return find([&](Action action) { return with_kind(action, action.kind) == wanted; });
  }

  void infer_shape() {
    if (plan_.rows.empty()) throw ScheduleError("the schedule has no actions");
    require_size(std::ssize(plan_.rows), 1, 1, kMostPasses);
    shape_.ranks = static_cast<int>(plan_.rows.size());
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      if (plan_.rows[rank].empty()) throw ScheduleError(cat("rank ", rank, " has no actions"));
    }
    shape_.microbatches = 1;
    for_each([&](Spot spot) { include(spot); });
    if (!any_action(plan_.rows, computes)) refuse({0, 0}, "is there, but no F, I, W or B is");
    for (int stage = 0; stage < shape_.stages(); ++stage) {
      if (shape_.placement[stage] >= 0) continue;
      refuse(find([&](Action action) { return action.stage > stage; }),
             "is there, but no rank has stage ", stage, "; stages count from 0 without gaps");
    }
  }

  void include(Spot spot) {
    const Action action = at(spot);
    if ((action.microbatch < 0) != (action.kind >= Kind::Unshard)) {
      refuse(spot, "has microbatch ", action.microbatch, ", which its kind does not allow");
    }
    if (action.joined &&
        (spot.index == 0 || !computes(action) || !computes(at({spot.rank, spot.index - 1})))) {
      refuse(spot, "cannot overlap with what is before it");
    }
    if (action.stage >= shape_.stages()) shape_.placement.resize(action.stage + 1, -1);
    const int64_t microbatches = std::max<int64_t>(shape_.microbatches, action.microbatch + 1LL);
    if (shape_.stages() > kMostStages || shape_.stages() * microbatches > kMostPasses) {
      refuse(spot, "makes ", shape_.stages(), " stages x ", microbatches,
             " microbatches; the limits are ", kMostStages, " stages and a product of ",
             kMostPasses);
    }
    shape_.microbatches = static_cast<int>(microbatches);

    int& owner = shape_.placement[action.stage];
    if (owner >= 0 && owner != spot.rank) {
      refuse(spot, "is on rank ", spot.rank, ", but stage ", action.stage, " is on rank ", owner,
             " (", where(find([&](Action other) { return other.stage == action.stage; })), ")");
    }
    owner = spot.rank;
  }

  /// The rules within one pass of a microbatch through a stage.
  void check_order(Spot spot) {
    const Action action = at(spot);
    if (is_bookkeeping(action)) return;
    Kinds& seen = seen_[shape_.pass(action)];
    const auto needs = [&](Kind kind) {
      if (!seen.has(kind)) refuse(spot, "needs ", with_kind(action, kind).text(), " before it");
    };
    const auto excludes = [&](Kind kind, std::string_view relation, std::string_view rule) {
      if (!seen.has(kind)) return;
      const Action other = with_kind(action, kind);
      refuse(spot, relation, " ", other.text(), " (", where(find_action(other)), "); ", rule);
    };
    const auto awaits = [&](Kind receive) {
      if (has_transfers_ && is_needed(with_kind(action, receive))) needs(receive);
    };

    excludes(action.kind, "repeats", "each action runs once");
    if (is_transfer(action) && !is_needed(action)) {
      refuse(spot, "has no stage on another rank to pair with");
    }
    constexpr std::string_view kOneBackward = "a backward is either B, or I and then W";
    switch (action.kind) {
      case Kind::Forward: awaits(Kind::ReceiveForward); break;
      case Kind::Input:
      case Kind::Backward:
        needs(Kind::Forward);
        excludes(Kind::Input, "follows", kOneBackward);
        excludes(Kind::Backward, "follows", kOneBackward);
        awaits(Kind::ReceiveBackward);
        if (seen.has(Kind::Offload)) needs(Kind::Reload);
        break;
      case Kind::Weight:
        excludes(Kind::Backward, "follows", kOneBackward);
        needs(Kind::Input);
        break;
      case Kind::SendForward: needs(Kind::Forward); break;
      case Kind::SendBackward:
        if (!seen.propagated()) refuse(spot, "needs its I or B before it");
        break;
      case Kind::Offload:
        needs(Kind::Forward);
        if (seen.propagated()) refuse(spot, "must come before its I or B");
        break;
      case Kind::WaitOffload: needs(Kind::Offload); break;
      case Kind::Reload: needs(Kind::WaitOffload); break;
      default: break;
    }
    seen.add(action.kind);
  }

  bool is_needed(Action transfer) const {
    const bool with_next =
        transfer.kind == Kind::SendForward || transfer.kind == Kind::ReceiveBackward;
    return shape_.crosses(with_next ? transfer.stage : transfer.stage - 1);
  }

  void check_complete() const {
    for (int stage = 0; stage < shape_.stages(); ++stage) {
      for (int microbatch = 0; microbatch < shape_.microbatches; ++microbatch) {
        poll_interrupt(microbatch);
        check_complete(act(stage, Kind::Forward, microbatch));
      }
    }
  }

  void check_complete(Action forward) const {
    const Kinds seen = seen_[shape_.pass(forward)];
    const auto as = [&](Kind kind) { return with_kind(forward, kind); };
    if (!seen.has(Kind::Forward)) {
      refuse(find([&](Action action) { return action.microbatch >= forward.microbatch; }),
             "is there, but ", forward.text(), " is missing from rank ",
             shape_.placement[forward.stage], "; every stage runs microbatches 0 to ",
             shape_.microbatches - 1);
    }
    if (!seen.propagated()) {
      refuse(find_action(forward),
             "has no backward, so its memory is never freed: ", as(Kind::Backward).text(),
             " is missing");
    }
    if (seen.has(Kind::Input) && !seen.has(Kind::Weight)) {
      refuse(find_action(as(Kind::Input)),
             "has no weight gradient, so its memory is never freed: ", as(Kind::Weight).text(),
             " is missing");
    }
    for (const Kind send : {Kind::SendForward, Kind::SendBackward}) {
      if (!has_transfers_ || !is_needed(as(send)) || seen.has(send)) continue;
      const Kind backward = seen.has(Kind::Input) ? Kind::Input : Kind::Backward;
      refuse(find_action(send == Kind::SendForward ? forward : as(backward)),
             "is never sent on: ", as(send).text(), " is missing");
    }
  }

  /// Messages carry no names: the nth that one rank sends another is the nth that it receives.
  void check_pairing() const {
    const auto sends = [](Action action) {
      return action.kind == Kind::SendForward || action.kind == Kind::SendBackward;
    };
    const auto peer = [&](Action action) { return shape_.placement[other_end(action).stage]; };
    struct Channel {
      std::vector<Spot> sent;
      size_t received = 0;
    };
    std::map<std::pair<int, int>, Channel> channels;
    for_each([&](Spot spot) {
      if (sends(at(spot))) channels[{spot.rank, peer(at(spot))}].sent.push_back(spot);
    });
    for_each([&](Spot spot) {
      if (!is_transfer(at(spot)) || sends(at(spot))) return;
      Channel& channel = channels[{peer(at(spot)), spot.rank}];
      const Spot send = channel.sent[channel.received++];
      if (other_end(at(send)) == at(spot)) return;
      refuse(spot, "would get what ", at(send).text(), " sends (", where(send),
             "), because messages pair up in the order they are posted");
    });
  }

  void check_progress() const {
    const Costs any{.offload_bandwidth = 1.0};
    const Tasks tasks(plan_);
    const timeline::Schedule outcome = timeline::simulate(tasks.lay_out(Model(shape_, any)));
    if (!outcome.deadlocked()) return;

    std::string text = "deadlock, with this cycle of waits:";
    for (const timeline::Wait& wait : outcome.deadlock) {
      const Spot spot = tasks.spot(wait.task);
      const Spot on = tasks.spot(wait.on);
      text += cat("\n  rank ", spot.rank, ": ", at(spot).text(), " (", where(spot), ") ");
      using enum timeline::Wait::Reason;
      text += wait.reason == kTurn ? cat("is queued behind ", at(on).text())
                                   : cat(wait.reason == kMeeting ? "blocks until " : "needs ",
                                         at(on).text(), " on rank ", on.rank);
    }
    throw ScheduleError(text);
  }

  Plan& plan_;
  Shape& shape_;
  const Locate& locate_;
  const bool has_transfers_;
  std::vector<Kinds> seen_;
};

}  // namespace

std::string place(size_t row, size_t column) { return cat("row ", row, ", column ", column); }

std::string place_in_rows(int rank, size_t index) { return place(rank + 1, index + 1); }

Schedule checked(Rows rows, const Locate& locate) {
  Plan plan{.name = "custom", .rows = std::move(rows)};
  Checker(plan, locate).run();
  return Plan::trusted(std::move(plan));
}

}  // namespace tilewright::pipeline
