#include "backends/check/races.h"

namespace tilewright::check {

void Races::begin_loop(Iterations iterations) {
  iterations_ = std::move(iterations);
  begin_iteration(0);
  loop_start_ = iteration_start_;
}

void Races::begin_iteration(int64_t number) {
  iteration_ = number;
  iteration_start_ = static_cast<uint32_t>(events_.size());
}

uint32_t Races::event_for(const ir::Node* site) {
  uint32_t& event = latest_[site];
  if (event < iteration_start_) {
    event = static_cast<uint32_t>(events_.size());
    events_.push_back({site, iteration_});
  }
  return event;
}

void Races::report(const ir::Node* site, const Region& tensor, int64_t element,
                   uint32_t event) const {
  const auto verb = [](const ir::Node* access) {
    return access->op == ir::Op::Load ? "read" : "written";
  };
  const Event other = events_[event];
  progress_.fail_with(
      site, cat("race: ", tensor.element_text(element), " is ", verb(site), " here"), other.site,
      cat("and ", verb(other.site), " here, in ", iteration_text(iterations_(other.iteration)),
          "; parallel iterations run in no order"));
}

void Races::read(const ir::Node* load, const Region& tensor, const Lanes& lanes) {
  if (!tensor.history) return;
  History& history = *tensor.history;
  history.reads.resize(history.writes.size());
  const uint32_t event = event_for(load);
  lanes.each([&](size_t, int64_t element) {
    if (is_from_another_iteration(history.writes[element]))
      report(load, tensor, element, history.writes[element]);
    // Only the first read is kept: if a later write is in the same iteration, all reads were.
    if (history.reads[element] < loop_start_) history.reads[element] = event;
  });
}

void Races::write(const ir::Node* store, const Region& tensor, const Lanes& lanes) {
  History& history = *tensor.history;
  const uint32_t event = event_for(store);
  const bool atomic = is_atomic(event);
  const bool was_read = !history.reads.empty();
  lanes.each([&](size_t, int64_t element) {
    uint32_t& last = history.writes[element];
    if (is_from_another_iteration(last) && !(atomic && is_atomic(last)))
      report(store, tensor, element, last);
    if (was_read && is_from_another_iteration(history.reads[element]))
      report(store, tensor, element, history.reads[element]);
    // An atomic must not hide an earlier write, with which later accesses would race.
    if (!atomic || last < loop_start_) last = event;
  });
}

void Races::write_after_loop(const ir::Node* store, const Region& tensor, int64_t element) {
  tensor.history->writes[element] = event_for(store);
}

const ir::Node* Races::writer_of(const Region& tensor, int64_t element) const {
  return events_[tensor.history->writes[element]].site;
}

}  // namespace tilewright::check
