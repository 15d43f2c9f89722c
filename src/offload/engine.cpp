#include "offload/engine.h"

#include <unistd.h>

#include <algorithm>

#include "offload/exclusive_access.h"

namespace tilewright::offload {
namespace {

/// A step is ended after this many calls, in case forward passes never stop overlapping.
constexpr size_t kLongestStep = size_t{1} << 20;

/// Bounds the records that are kept while the host runs many steps ahead of the device.
constexpr size_t kMostPastSteps = 3;

/// Recording a tape costs a little. It stops this many steps after the last plan that recomputed
/// anything, and is tried again after the second number of steps.
constexpr int64_t kSettlingSteps = 2, kStepsWithoutTape = 32;

/// The bandwidth, in bytes a second, that is assumed of a store whose writes fail.
constexpr double kBrokenBandwidth = 1e3;

}  // namespace

Engine::SaveHandle::~SaveHandle() {
  if (use_) engine_->discard(std::move(use_));
}

std::shared_ptr<Engine> Engine::create(int64_t budget, std::unique_ptr<Store> store) {
  return {new Engine(budget, std::move(store)), [](Engine* engine) {
            if (!engine->is_in_forked_child()) delete engine;
          }};
}

std::shared_ptr<Engine> Engine::create(int64_t cap, std::unique_ptr<Store> store,
                                       std::shared_ptr<MemoryGauge> gauge) {
  std::shared_ptr<Engine> engine = create(cap, std::move(store));
  engine->cap_.emplace(cap, std::move(gauge));
  return engine;
}

Engine::Engine(int64_t budget, std::unique_ptr<Store> store)
    : process_(getpid()),
      store_(std::move(store)),
      residency_(budget, *store_, record_, *this),
      recomputer_(residency_, *store_, record_, *this) {
  order_.begin_forward({});
}

bool Engine::is_in_forked_child() const { return getpid() != process_; }

void Engine::discard(std::unique_ptr<BackwardUse> use) noexcept {
  if (is_in_forked_child()) return;
  {
    const std::lock_guard lock(mutex_);
    discarded_.push_back(std::move(use));
    if (owner_ != std::thread::id()) return;
    owner_ = std::this_thread::get_id();
  }
  release_access();
}

void Engine::release_access() noexcept {
  std::unique_lock lock(mutex_);
  while (!discarded_.empty()) {
    const auto uses = std::exchange(discarded_, {});
    lock.unlock();
    for (const std::unique_ptr<BackwardUse>& use : uses) {
      BackwardOrder::remove_use(*use);
      if (use->entry->uses.empty()) recomputer_.remove(*use->entry);
    }
    if (residency_.empty()) {
      store_->stop_threads();
      if (record_.loads() == 0) {  // the graph was freed without a backward
        store_->clear();
        if (cap_) cap_->gauge().pause();
      }
    }
    lock.lock();
  }
  owner_ = {};
  access_released_.notify_one();
}

void Engine::begin_forward(std::optional<ScheduledBackward> scheduled) {
  const ExclusiveAccess access(*this);
  step_is_over_ |= !order_.awaits_backward() || record_.size() > kLongestStep;
  order_.begin_forward(scheduled);
}

/// A step begins at its first save, so a forward pass that saves nothing keeps the old report.
void Engine::begin_step_if_due(int64_t gradients) {
  if (!std::exchange(step_is_over_, false)) return;
  const double processor_seconds = store_->processor_seconds();
  record_.set_processor_seconds(processor_seconds - processor_seconds_);
  processor_seconds_ = processor_seconds;
  MemoryCap::Demand demand;
  if (cap_) {
    cap_->end_step();
    demand = cap_->demand(gradients);
    cap_->begin_step(gradients, residency_.idle_bytes());
  }
  // Reading a step's times too early would make the host wait for the device. Until they are
  // known, the forecast from an earlier step is used.
  if (past_.size() == kMostPastSteps) past_.pop_back();
  past_.push_back(
      {std::exchange(record_, StepRecord(next_id_)), store_->fence(), std::move(demand)});
  for (; !past_.empty() && past_.front().is_over(); past_.pop_front()) {
    update_forecast(past_.front());
  }
  ++steps_;
  match_ = forecast_ ? Match::kOrderAndSizes : Match::kNothing;
  residency_.begin_step();
  residency_.update_all_hints();
}

void Engine::measure_store(const StepRecord& record) {
  if (const auto measured = record.bandwidth(TransferKind::kWrite)) write_bandwidth_ = measured;
  if (const auto measured = record.bandwidth(TransferKind::kRead)) read_bandwidth_ = measured;
  if (record.has_written()) is_store_broken_ = false;
  if (record.has_failed_write()) is_store_broken_ = true;
}

/// There are none until a write has been tried. With `rooms`, the budget is the largest of those.
std::optional<Limits> Engine::limits(std::span<const RoomAtTick> rooms) const {
  if (!write_bandwidth_ && !is_store_broken_) return std::nullopt;
  const double write = is_store_broken_ ? kBrokenBandwidth : write_bandwidth_.value_or(0);
  const int64_t budget =
      rooms.empty() ? residency_.budget() : std::ranges::max(rooms, {}, &RoomAtTick::second).second;
  return Limits{budget, write, read_bandwidth_.value_or(write), move_cost_};
}

void Engine::update_forecast(const PastStep& step) {
  const StepRecord& record = step.record;
  measure_store(record);
  move_cost_ = record.move_cost().value_or(move_cost_);
  if (record.loads() == 0) return;
  forecast_.reset();
  if (!record.has_overflowed()) return;
  const auto rooms = cap_ ? cap_->rooms(step.demand, cap_->base()) : std::vector<RoomAtTick>();
  if (const std::optional<Limits> known = limits(rooms)) forecast_ = record.forecast(*known, rooms);
}

bool Engine::wants_tape() {
  const ExclusiveAccess access(*this);
  begin_step_if_due();
  const bool is_new = steps_ == 1 || (cap_ && cap_->is_cautious());
  if (is_new ||
      (forecast_ && (forecast_->recomputes || steps_ > last_taped_ + kStepsWithoutTape))) {
    last_taped_ = steps_ + kSettlingSteps;
  }
  return steps_ <= last_taped_ && (is_new || forecast_);
}

Timestamp Engine::now(Stream stream) {
  const ExclusiveAccess access(*this);
  return store_->now(stream);
}

void Engine::end_forward(Stream stream) {
  const ExclusiveAccess access(*this, stream);
  if (record_.size() == 0) {
    if (cap_) cap_->pause();  // no backward may follow
    return;
  }
  arrive({});
  residency_.poll(true);
  residency_.exempt_in_use();
  // Nothing is known yet of what the program does with the model's results.
  if (cap_ && cap_->is_cautious() && !cap_->is_negligible(residency_.idle_bytes())) {
    residency_.set_budget(0);
    residency_.make_room(0);
  }
  start_early_transfers();
  depart();
}

void Engine::abandon_forward() {
  const ExclusiveAccess access(*this);
  store_->stop_threads();
  if (cap_) cap_->pause();
}

void Engine::note_unmanaged(const std::string& reason, uintptr_t identity, int64_t bytes) {
  const ExclusiveAccess access(*this);
  begin_step_if_due();
  record_.add_unmanaged(reason, identity, bytes);
}

Engine::SaveHandle Engine::save(std::shared_ptr<Storage> storage, std::string name, Stream stream,
                                Origin origin, int module) {
  const ExclusiveAccess access(*this, stream);
  begin_step_if_due();
  Timestamp time = store_->now(stream);
  StorageEntry* entry = residency_.find(*storage);
  if (entry) residency_.save_again(*entry);
  // A storage that an older graph keeps alive gets a new id, so that this step matches the last.
  const bool is_first = !entry, is_new = !entry || record_.index(entry->id) < 0;
  if (is_new) {
    if (entry) {
      residency_.renumber(*entry, next_id_);
    } else {
      entry = &residency_.add(next_id_, std::move(storage));
    }
    record_.add_storage(std::move(name), entry->bytes);
    ++next_id_;
  }
  SaveHandle saved(shared_from_this(), order_.add_use(*entry));
  Recomputer::note_save(*entry, is_first, std::move(origin));
  record_call(HookKind::kSave, *entry, std::move(time));
  arrive({module, false, entry->bytes}, is_new ? entry->bytes : 0);
  residency_.poll(false, entry);
  if (is_new) residency_.admit(*entry);
  start_early_transfers();
  depart();
  return saved;
}

std::shared_ptr<Storage> Engine::load(BackwardUse& use, Stream stream, int module) {
  const ExclusiveAccess access(*this, stream);
  StorageEntry& entry = *use.entry;
  const bool is_first = !use.forward->last_loaded;
  record_call(HookKind::kLoad, entry, store_->now(stream));
  for (StorageEntry* const changed : order_.note_load(use)) residency_.update_hint(*changed);
  arrive({module, true, entry.bytes});
  residency_.hold_for_backward(entry);
  residency_.poll(is_first, &entry);
  if (entry.state == StorageEntry::State::kDropped) {
    recomputer_.recompute(entry, stream);
    residency_.hold_for_backward(entry);
  }
  Recomputer::never_drop(entry);
  residency_.read_if_stored(entry);
  start_early_transfers();
  residency_.await_read(entry);
  depart();
  return entry.storage;
}

void Engine::reach(int64_t position, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  position_ = position;
  if (record_.size() == 0) return;
  residency_.poll();
  start_early_transfers();
}

void Engine::await_offload(int64_t reload_at, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  if (record_.size() == 0) return;
  residency_.poll(true);
  residency_.await_offload(reload_at);
  start_early_transfers();
}

/// Logs a save or a load, and lowers `match_` if the forecast expected another.
void Engine::record_call(HookKind kind, const StorageEntry& entry, Timestamp time) {
  record_.add_call(kind, entry.id, std::move(time));
  in_backward_ = kind == HookKind::kLoad;
  if (!forecast_) return;
  const HookCall& call = record_.latest();
  Match match = Match::kOrderAndSizes;
  if (record_.size() > forecast_->calls.size() || forecast_->calls[record_.tick()] != call) {
    match = Match::kNothing;
  } else if (call.storage >= 0 && forecast_->bytes[call.storage] != entry.bytes) {
    match = Match::kOrder;
  }
  if (match >= match_) return;
  match_ = match;
  residency_.update_all_hints();
}

void Engine::start_early_transfers() {
  if (!is_planned() && !in_backward_ && residency_.overflowed()) residency_.write_ahead();
  residency_.prefetch(is_planned());
  if (!cap_ && record_.has_overflowed()) store_->trim_heap();
}

ResidencyHint Engine::hint_for(const StorageEntry& entry) const {
  ResidencyHint hint = BackwardOrder::hint_for(entry);
  if (match_ == Match::kNothing || !forecast_) return hint;

  Forecast::IdlePeriod planned;
  if (const int64_t index = record_.index(entry.id); index >= 0) {
    const std::vector<Forecast::IdlePeriod>& periods = forecast_->idle_periods[index];
    const int period = record_.idle_periods(entry.id) - 1;
    if (period < std::ssize(periods)) planned = periods[period];
  }
  hint.next_use = {planned.needed, 0};
  // An eviction that a pipeline's schedule asks for overrules the plan.
  if (hint.evict) return hint;
  // What is cheap to recompute stays so at other sizes, but a much smaller batch may fit as it is.
  if (planned.recompute && entry.bytes > forecast_->bytes[record_.index(entry.id)] / 4 * 3) {
    return {hint.next_use, true, false, planned.reload, true};
  }
  if (!is_planned()) return hint;
  return {hint.next_use, planned.move, false, planned.move ? planned.reload : 0};
}

bool Engine::try_drop(StorageEntry& entry) {
  if (!entry.recipe) return false;
  if (entry.hint.recompute && is_planned()) return recomputer_.prepare_drop(entry, INT64_MAX);
  if (!entry.hint.recompute && !is_worth_recomputing(entry)) return false;
  const int64_t limit = cap_ ? cap_->longest_segment(residency_.idle_bytes()) : residency_.budget();
  // Where writes fail, the budget is exceeded anyway by what has had to stay.
  const int64_t stuck = record_.has_failed_write() ? residency_.resident_bytes() : 0;
  return recomputer_.prepare_drop(entry, std::max(limit, stuck));
}

/// Decides for a storage that must leave, though no plan has chosen to recompute it.
bool Engine::is_worth_recomputing(const StorageEntry& entry) {
  if (record_.has_failed_write()) return true;
  if (!entry.recipe || (is_planned() && entry.hint.evict) || !store_->fence()()) return false;
  if (!write_bandwidth_) write_bandwidth_ = record_.bandwidth(TransferKind::kWrite);
  return write_bandwidth_ &&
         entry.recipe->cost.seconds(entry.bytes) < entry.bytes / *write_bandwidth_;
}

bool Engine::is_reload_due(const ResidencyHint& hint) const {
  if (!hint.next_use.is_expected()) return false;
  if (hint.from_schedule) return position_ >= hint.reload_at;
  return is_planned() && hint.evict ? record_.tick() >= hint.reload_at : in_backward_;
}

std::string Engine::take_warning() {
  const ExclusiveAccess access(*this);
  return residency_.take_warning();
}

Report Engine::report() {
  const ExclusiveAccess access(*this);
  return make_report();
}

Report Engine::make_report() const {
  Report report{.step = steps_,
                .budget = residency_.budget(),
                .write_bandwidth = write_bandwidth_,
                .read_bandwidth = read_bandwidth_};
  record_.fill_report(report);
  if (forecast_ && is_planned()) {
    report.predicted_forward_wait = forecast_->forward_wait;
    report.predicted_backward_wait = forecast_->backward_wait;
    report.predicted_seconds = forecast_->seconds;
  }
  return report;
}

}  // namespace tilewright::offload
