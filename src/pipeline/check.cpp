#include "pipeline/check.h"

#include <map>
#include <utility>

#include "pipeline/tasks.h"
#include "pipeline/transports.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

/// The kinds of action seen so far for one microbatch in one stage.
class KindSet {
 public:
  bool has(Kind kind) const { return bits_ >> static_cast<int>(kind) & 1; }
  void add(Kind kind) { bits_ |= 1 << static_cast<int>(kind); }
  bool propagated() const { return has(Kind::Input) || has(Kind::Backward); }

 private:
  uint16_t bits_ = 0;
};

class ScheduleChecker {
 public:
  ScheduleChecker(Plan& plan, const Locator& locate)
      : plan_(plan),
        shape_(plan.shape),
        locate_(locate),
        has_transfers_(any_action(plan.rows, is_transfer)) {}

  void run() {
    infer_shape();
    seen_.resize(shape_.passes());
    for_each([&](Position position) { check_order(position); });
    check_complete();
    if (has_transfers_) check_pairing();
    check_deadlock();
  }

 private:
  Action at(Position position) const { return plan_.rows[position.rank][position.index]; }
  std::string where(Position position) const { return locate_(position.rank, position.index); }

  [[noreturn]] void refuse(Position position, const auto&... cause) const {
    throw ScheduleError(cat(where(position), ": ", at(position).text(), " ", cause...));
  }

  void for_each(auto visit) const {
    for (int rank = 0; rank < std::ssize(plan_.rows); ++rank) {
      for (size_t index = 0; index < plan_.rows[rank].size(); ++index) {
        poll_interrupt(index);
        visit(Position{rank, index});
      }
    }
  }

  /// The position of the first action that passes `test`. Such an action must exist.
  Position find(auto test) const {
    std::optional<Position> found;
    for_each([&](Position position) {
      if (!found && test(at(position))) found = position;
    });
    return found.value();
  }

  Position find_action(Action wanted) const {
    return find([&](Action action) { return without_overlap(action) == wanted; });
  }

  void infer_shape() {
    if (plan_.rows.empty()) throw ScheduleError("the schedule has no actions");
    require_size(std::ssize(plan_.rows), 1, 1, kMaxPasses);
    shape_.ranks = static_cast<int>(plan_.rows.size());
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      if (plan_.rows[rank].empty()) throw ScheduleError(cat("rank ", rank, " has no actions"));
    }
    shape_.microbatches = 1;
    for_each([&](Position position) { include(position); });
    if (!any_action(plan_.rows, computes)) refuse({0, 0}, "is there, but no F, I, W or B is");
    for (int stage = 0; stage < shape_.stages(); ++stage) {
      if (shape_.placement[stage] >= 0) continue;
      refuse(find([&](Action action) { return action.stage > stage; }),
             "is there, but no rank has stage ", stage, "; stages count from 0 without gaps");
    }
  }

  void include(Position position) {
    const Action action = at(position);
    if ((action.microbatch < 0) != (action.kind >= Kind::Unshard)) {
      refuse(position, "has microbatch ", action.microbatch, ", which its kind does not allow");
    }
    if (action.joined && (position.index == 0 || !computes(action) ||
                          !computes(at({position.rank, position.index - 1})))) {
      refuse(position, "cannot overlap with what is before it");
    }
    if (action.stage >= shape_.stages()) shape_.placement.resize(action.stage + 1, -1);
    const int64_t microbatches = std::max<int64_t>(shape_.microbatches, action.microbatch + 1LL);
    if (shape_.stages() > kMaxStages || shape_.stages() * microbatches > kMaxPasses) {
      refuse(position, "makes ", shape_.stages(), " stages x ", microbatches,
             " microbatches; the limits are ", kMaxStages, " stages and a product of ", kMaxPasses);
    }
    shape_.microbatches = static_cast<int>(microbatches);

    int& owner = shape_.placement[action.stage];
    if (owner >= 0 && owner != position.rank) {
      refuse(position, "is on rank ", position.rank, ", but stage ", action.stage, " is on rank ",
             owner, " (", where(find([&](Action other) { return other.stage == action.stage; })),
             ")");
    }
    owner = position.rank;
  }

  /// Checks the order of the actions of one microbatch in one stage.
  void check_order(Position position) {
    const Action action = at(position);
    if (is_bookkeeping(action)) return;
    KindSet& seen = seen_[shape_.pass(action)];
    const auto needs = [&](Kind kind) {
      if (!seen.has(kind)) refuse(position, "needs ", with_kind(action, kind).text(), " before it");
    };
    const auto excludes = [&](Kind kind, std::string_view relation, std::string_view rule) {
      if (!seen.has(kind)) return;
      const Action other = with_kind(action, kind);
      refuse(position, relation, " ", other.text(), " (", where(find_action(other)), "); ", rule);
    };
    const auto awaits = [&](Kind receive) {
      if (has_transfers_ && is_needed(with_kind(action, receive))) needs(receive);
    };

    excludes(action.kind, "repeats", "each action runs once");
    if (is_transfer(action) && !is_needed(action)) {
      refuse(position, "has no stage on another rank to pair with");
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
        if (!seen.propagated()) refuse(position, "needs its I or B before it");
        break;
      case Kind::Offload:
        needs(Kind::Forward);
        if (seen.propagated()) refuse(position, "must come before its I or B");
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
    const KindSet seen = seen_[shape_.pass(forward)];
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

  /// Messages have no tags: the nth that one rank sends to another is the nth that the other
  /// receives.
  void check_pairing() const {
    const auto peer = [&](Action action) {
      return shape_.placement[matching_transfer(action).stage];
    };
    struct Channel {
      std::vector<Position> sent;
      size_t received = 0;
    };
    std::map<std::pair<int, int>, Channel> channels;
    for_each([&](Position position) {
      if (is_send(at(position)))
        channels[{position.rank, peer(at(position))}].sent.push_back(position);
    });
    for_each([&](Position position) {
      if (!is_transfer(at(position)) || is_send(at(position))) return;
      Channel& channel = channels[{peer(at(position)), position.rank}];
      const Position send = channel.sent[channel.received++];
      if (matching_transfer(at(send)) == at(position)) return;
      refuse(position, "would get what ", at(send).text(), " sends (", where(send),
             "), because messages pair up in the order they are posted, on every transport");
    });
  }

  void check_deadlock() const {
    const CostModel any(shape_, {.offload_bandwidth = 1.0});
    const TaskGraph tasks(plan_.rows, any);
    if (!tasks.times().deadlocked()) return;

    std::string text = "deadlock, with this cycle of waits:";
    for (const timeline::Wait& wait : tasks.times().deadlock) {
      const Position position = tasks.position(wait.task);
      const Position on = tasks.position(wait.on);
      text +=
          cat("\n  rank ", position.rank, ": ", at(position).text(), " (", where(position), ") ");
      using enum timeline::Wait::Reason;
      text += wait.reason == kQueued ? cat("is queued behind ", at(on).text())
                                     : cat(wait.reason == kRendezvous ? "blocks until " : "needs ",
                                           at(on).text(), " on rank ", on.rank);
    }
    if (has_transfers_) text += cat("\n", transport_verdicts(shape_, plan_.rows));
    throw ScheduleError(text);
  }

  Plan& plan_;
  Shape& shape_;
  const Locator& locate_;
  const bool has_transfers_;
  std::vector<KindSet> seen_;
};

}  // namespace

std::string place(size_t row, size_t column) { return cat("row ", row, ", column ", column); }

std::string place_in_rows(int rank, size_t index) { return place(rank + 1, index + 1); }

Schedule checked(Rows rows, const Locator& locate) {
  Plan plan{.name = "custom", .rows = std::move(rows)};
  ScheduleChecker(plan, locate).run();
  return Plan::unchecked(std::move(plan));
}

}  // namespace tilewright::pipeline
