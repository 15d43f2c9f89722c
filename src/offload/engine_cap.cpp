// The part of the engine that follows a cap on all memory.

#include <algorithm>

#include "offload/exclusive_access.h"

namespace tilewright::offload {
namespace {

/// The optimizer state to keep is chosen among this many even steps.
constexpr int kStateSteps = 4;

/// It is chosen this many times after a cautious step, since each choice takes several plans.
constexpr int kStateChoices = 3;

}  // namespace

bool Engine::describe_forward(const std::vector<int64_t>& extents, int64_t gradients,
                              Stream stream) {
  const ExclusiveAccess access(*this, stream);
  if (!cap_) return false;
  const Timestamp began = store_->now(stream);
  begin_step_if_due(gradients);
  record_.extend_to(began);
  cap_->note_inputs(extents);
  if (cap_->is_cautious()) {
    forecast_.reset();
    match_ = Match::kNothing;
    residency_.update_all_hints();
  }
  arrive({});
  depart();
  return cap_->is_cautious();
}

void Engine::note_operation(int64_t bytes, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  if (!cap_ || !cap_->note_operation(bytes)) return;
  cap_->exclude_from_growth([&] {
    follow_cap();
    residency_.poll();
    hold_cap();
  });
}

void Engine::pass(const Site& site, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  arrive(site);
  depart();
}

void Engine::end_backward(Stream stream) {
  const ExclusiveAccess access(*this, stream);
  record_.extend_to(store_->now(stream));
  if (cap_) cap_->pause();
}

MemoryCap& Engine::cap() {
  if (!cap_) throw Error("this engine has a budget, and no cap");
  return *cap_;
}

bool Engine::has_seen(const std::vector<int64_t>& extents) {
  const ExclusiveAccess access(*this);
  return cap().has_seen(extents);
}

int64_t Engine::least_growth(int64_t gradients) {
  const ExclusiveAccess access(*this);
  return cap().demand(gradients).least;
}

/// State that stays saves transfers that nothing hides, but takes room from the activations.
int64_t Engine::state_allowance(int64_t state, int64_t held) {
  const ExclusiveAccess access(*this);
  const MemoryCap::Demand demand = cap().demand();
  const int64_t base = cap().base() - held, room = cap().bytes() - base;
  const int64_t most = std::clamp<int64_t>(room - demand.least, 0, state);
  if (most == 0 || state + demand.most <= room || record_.loads() == 0) return most;
  if (cap().is_cautious()) state_choices_ = 0;
  if (state_choices_++ >= kStateChoices) return std::min(state_allowance_, most);

  measure_store(record_);
  state_allowance_ =
      std::clamp<int64_t>(room - demand.most, most / 2, most);  // if nothing has moved
  double shortest = kNever;
  for (int step = kStateSteps; step >= 0; --step) {
    const int64_t kept = step == kStateSteps ? most : most / kStateSteps * step;
    const std::vector<RoomAtTick> rooms = cap().rooms(demand, base + kept);
    const std::optional<Limits> link = limits(rooms);
    if (!link) break;
    const double moving = (state - kept) * (1 / link->write_bandwidth + 1 / link->read_bandwidth);
    const double seconds = record_.forecast(*link, rooms).seconds + moving;
    if (seconds >= 0.99 * shortest) continue;  // a smaller gain may be noise
    shortest = seconds;
    state_allowance_ = kept;
  }
  return state_allowance_;
}

int64_t Engine::peak() {
  const ExclusiveAccess access(*this);
  return cap().peak();
}

FitReport Engine::fit_report() {
  const ExclusiveAccess access(*this);
  return {make_report(), cap()};
}

/// `uncounted` bytes are in memory already, and are about to count against the budget.
void Engine::arrive(const Site& site, int64_t uncounted) {
  if (!cap_) return;
  cap_->arrive(site);
  follow_cap(uncounted);
}

void Engine::depart() {
  if (!cap_) return;
  const bool has_trimmed = hold_cap();
  const int64_t idle = residency_.idle_bytes();
  cap_->depart(record_.tick(),
               {idle, residency_.resident_bytes() - idle, residency_.absent_bytes()}, has_trimmed);
}

void Engine::follow_cap(int64_t uncounted) {
  if (!cap_) return;
  const int64_t idle = residency_.idle_bytes(), in_use = residency_.resident_bytes() - idle;
  residency_.set_budget(std::max<int64_t>(cap_->room(idle), 0) + in_use + uncounted);
}

/// Makes sure of the headroom, by what is measured now. Returns whether it has trimmed.
bool Engine::hold_cap() {
  if (!cap_ || !cap_->trim_for(0)) return false;
  cap_->correct_level(residency_.idle_bytes());
  follow_cap();
  if (residency_.fits(0)) return true;
  residency_.make_room(0);
  return cap_->trim_for(0);
}

void Engine::before_allocating(int64_t bytes) {
  if (cap_) cap_->trim_for(bytes);
}

}  // namespace tilewright::offload
