// Transports that do not block. A rank posts each transfer to a queue and goes on, and waits only
// for a computation's input, or where the file says so. A message moves once it heads its queue at
// both ends.

#include "pipeline/transports.h"

#include <map>
#include <unordered_map>

#include "support/interrupt.h"
#include "support/text.h"
#include "timeline/schedule.h"

namespace tilewright::pipeline {
namespace {

struct Transport {
  std::string_view name;
  bool by_direction;
};

// One queue for all of a rank's transfers deadlocks just when blocking ones do.
constexpr Transport kTransports[] = {
    {"a queue for each pair of ranks (NCCL with a communicator for each)", false},
    {"a queue for each direction (gloo, or NCCL with a communicator for each)", true},
};

bool finishes(const Shape& shape, const Rows& rows, const Transport& transport) {
  timeline::Timeline work;
  std::unordered_map<size_t, timeline::TaskId> done;  // for a transfer, its message's move
  const auto key = [&](Action action) {
    const Kind kind = action.kind == Kind::Backward ? Kind::Input : action.kind;
    return shape.pass(action) << 8 | static_cast<size_t>(kind);
  };
  for (const Row& row : rows) {
    const timeline::ResourceId rank = work.add_resource("rank");
    std::map<std::pair<int, bool>, timeline::ResourceId> queues;
    for (const Action action : row) {
      poll_interrupt(done.size());
      if (action.kind == Kind::WaitSendForward || action.kind == Kind::WaitSendBackward) {
        const Kind send =
            action.kind == Kind::WaitSendForward ? Kind::SendForward : Kind::SendBackward;
        const auto move = done.find(key(with_kind(action, send)));
        if (move != done.end()) work.depend(work.add_task(rank, 1, "wait"), move->second);
      }
      if (!computes(action) && !is_transfer(action)) continue;
      const timeline::TaskId task = done[key(action)] = work.add_task(rank, 1, action.kind_text());
      if (computes(action)) continue;
      const Action other = matching_transfer(action);
      const auto [queue, is_new] = queues.try_emplace(
          {shape.placement[other.stage], transport.by_direction && is_send(action)});
      if (is_new) queue->second = work.add_resource("queue");
      const timeline::TaskId move = done[key(action)] = work.add_task(queue->second, 1, "move");
      work.depend(move, task);
      if (done.contains(key(other))) work.rendezvous(move, done[key(other)]);
    }
  }
  for (int stage = 0; stage + 1 < shape.stages(); ++stage) {
    const bool is_sent = shape.crosses(stage);
    for (int microbatch = 0; microbatch < shape.microbatches; ++microbatch) {
      poll_interrupt(microbatch);
      const auto task = [&](int at, Kind kind) { return done.at(key(act(at, kind, microbatch))); };
      work.depend(task(stage + 1, Kind::Forward),
                  task(stage, is_sent ? Kind::SendForward : Kind::Forward));
      work.depend(task(stage, Kind::Input),
                  task(stage + 1, is_sent ? Kind::SendBackward : Kind::Input));
    }
  }
  return !timeline::simulate(std::move(work)).deadlocked();
}

}  // namespace

std::string transport_verdicts(const Shape& shape, const Rows& rows) {
  std::string text =
      "That is if transfers block, or share a queue (NCCL with one communicator). It";
  for (const Transport& transport : kTransports) {
    text += cat("\n  ", finishes(shape, rows, transport) ? "survives" : "deadlocks with", " ",
                transport.name);
  }
  return text;
}

}  // namespace tilewright::pipeline
