#include "backends/check/ring.h"

#include <algorithm>
#include <utility>

#include "ir/printer.h"

namespace tilewright::check {

using ir::Node;
using ir::Op;

Ring::Ring(const Node* queue, const Extents& shape, const Progress& progress)
    : queue_(queue), progress_(progress), last_(queue->get<ir::attr::Queue>().depth) {
  for (size_t i = 0; i < last_.size(); ++i)
    buffers.emplace_back(cat("buffer ", i, " of ", ir::describe(queue)), queue->dtype, shape, true);
}

Region& Ring::use(const Node* site, const Lease& lease) {
  Region& buffer = buffers[lease.position];
  if (!lease.ended) return buffer;
  const bool pushed = lease.ended->op == Op::Push;
  progress_.fail_with(site, cat(buffer.name, " is used after ", name_of(lease.ended->op)),
                      lease.ended,
                      pushed ? "it was pushed here; use the buffer that pop gives"
                             : "it was released here; release it after its last use");
}

std::string Ring::state_of(size_t position) const {
  const Node* last = last_[position];
  if (!last) return cat("buffer ", position, " is free");
  const auto state = [&](const char* done, const char* missing) {
    return cat("buffer ", position, " was ", done, " on ", line_of(last), " and not ", missing);
  };
  if (last->op == Op::Acquire) return state("acquired", "pushed or released");
  return last->op == Op::Push ? state("pushed", "popped") : state("popped", "released");
}

Ring::Lease Ring::lend(const Node* site, size_t position) {
  last_[position] = site;
  return {this, position, site};
}

Ring::Lease Ring::acquire(const Node* site) {
  if (last_[next_]) {
    progress_.fail_with(
        site,
        cat("deadlock: acquire waits for buffer ", next_, " of ", ir::describe(queue_), " (depth ",
            last_.size(), ") to be released, which only this core could do"),
        last_[next_], state_of(next_) + "; release it first, or make the queue deeper");
  }
  Region& buffer = buffers[next_];
  buffer.valid = buffer.shape;
  std::ranges::fill(buffer.defined, 0);
  return lend(site, std::exchange(next_, (next_ + 1) % last_.size()));
}

Ring::Lease Ring::pop(const Node* site) {
  if (pushed_.empty()) {
    std::vector<std::string> states;
    for (size_t position = 0; position < last_.size(); ++position)
      states.push_back(state_of(position));
    progress_.fail(site, "deadlock: pop waits for a push to ", ir::describe(queue_),
                   ", which is empty (", join(states, "; "), "), and only this core could push");
  }
  const size_t position = pushed_.front();
  pushed_.pop_front();
  return lend(site, position);
}

void Ring::push(const Node* site, Lease& lease) {
  const Region& buffer = use(site, lease);
  if (lease.began->op == Op::Pop) {
    progress_.fail_with(site, buffer.name + " is pushed a second time", lease.began,
                        "it was popped here; release it instead");
  }
  pushed_.push_back(lease.position);
  last_[lease.position] = lease.ended = site;
}

void Ring::release(const Node* site, Lease& lease) {
  use(site, lease);
  last_[lease.position] = nullptr;
  lease.ended = site;
}

void Ring::check_all_released() const {
  for (size_t position = 0; position < last_.size(); ++position) {
    if (!last_[position]) continue;
    progress_.fail(last_[position], "a buffer of ", ir::describe(queue_),
                   " is never released: ", state_of(position));
  }
}

}  // namespace tilewright::check
