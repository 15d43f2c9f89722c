#include "backends/check/ring.h"

#include <algorithm>
#include <utility>

#include "ir/printer.h"

namespace tilewright::check {

using ir::Node;
using ir::Op;

void Ring::Lease::check(const Node* site, const Progress& progress) const {
  if (!ended) return;
  const bool pushed = ended->op == Op::Push;
  progress.fail_with(site, cat(buffer->name, " is used after ", name_of(ended->op)), ended,
                     pushed ? "it was pushed here; use the buffer that pop gives"
                            : "it was released here; release it after its last use");
}

Ring::Ring(const Node* queue, const Extents& shape, const Progress& progress)
    : queue_(queue), progress_(progress), last_(queue->get<ir::attr::Queue>().depth) {
  for (int64_t i = 0; i < queue->get<ir::attr::Queue>().depth; ++i) {
    buffers.emplace_back(cat("buffer ", i, " of ", ir::describe(queue)), queue->dtype, shape, true);
  }
}

size_t Ring::position_of(const Region* buffer) const {
  return std::find_if(buffers.begin(), buffers.end(),
                      [&](const Region& own) { return &own == buffer; }) -
         buffers.begin();
}

std::string Ring::state_of(size_t position) const {
  const Node* last = last_[position];
  if (!last) return cat("buffer ", position, " is free");
  const char* deed = last->op == Op::Acquire ? "acquired"
                     : last->op == Op::Push  ? "pushed"
                                             : "popped";
  const char* missing = last->op == Op::Acquire ? "pushed or released"
                        : last->op == Op::Push  ? "popped"
                                                : "released";
  return cat("buffer ", position, " was ", deed, " on ", line_of(last), " and not ", missing);
}

Ring::Held Ring::lend(const Node* site, size_t position) {
  last_[position] = site;
  return std::make_shared<Lease>(Lease{this, &buffers[position], site});
}

Ring::Held Ring::acquire(const Node* site) {
  if (last_[next_]) {
    progress_.fail_with(
        site,
        cat("deadlock: acquire waits for buffer ", next_, " of ", ir::describe(queue_), " (depth ",
            last_.size(), ") to be released, which only this core could do"),
        last_[next_], state_of(next_) + "; release it first, or make the queue deeper");
  }
  Region& buffer = buffers[next_];
  buffer.valid = buffer.shape;
  std::fill(buffer.defined.begin(), buffer.defined.end(), 0);
  return lend(site, std::exchange(next_, (next_ + 1) % last_.size()));
}

Ring::Held Ring::pop(const Node* site) {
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
  lease.check(site, progress_);
  if (lease.began->op == Op::Pop) {
    progress_.fail_with(site, lease.buffer->name + " is pushed a second time", lease.began,
                        "it was popped here; release it instead");
  }
  pushed_.push_back(position_of(lease.buffer));
  last_[pushed_.back()] = lease.ended = site;
}

void Ring::release(const Node* site, Lease& lease) {
  lease.check(site, progress_);
  last_[position_of(lease.buffer)] = nullptr;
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
