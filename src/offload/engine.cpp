#include "offload/engine.h"

#include <unistd.h>

#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A step is ended after this many calls, in case forward passes never stop overlapping.
constexpr size_t kLongestStep = size_t{1} << 20;

/// Bounds the records that are kept while the host runs many steps ahead of the device.
constexpr size_t kMostPastSteps = 3;

}  // namespace

/// Locks the engine. A plain mutex will not do: a garbage collector can destroy a `SaveHandle` on
/// any thread at any time, even within a call to a `Storage`, and that must never wait.
class Engine::ExclusiveAccess {
 public:
  explicit ExclusiveAccess(Engine& engine) : engine_(engine) {
    if (engine.is_in_forked_child())
      throw Error("a graph that was offloaded cannot be used after a fork");
    const std::thread::id self = std::this_thread::get_id();
    std::unique_lock lock(engine.mutex_);
    if (engine.owner_ == self)
      throw Error("a finaliser or signal handler re-entered the offloader");
    engine.access_released_.wait(lock, [&] { return engine.owner_ == std::thread::id(); });
    engine.owner_ = self;
  }

  ExclusiveAccess(Engine& engine, Stream stream) : ExclusiveAccess(engine) {
    engine.residency_.set_stream(stream);
  }
  ExclusiveAccess(const ExclusiveAccess&) = delete;
  ~ExclusiveAccess() { engine_.release_access(); }

 private:
  Engine& engine_;
};

Engine::SaveHandle::~SaveHandle() {
  if (use_) engine_->discard(std::move(use_));
}

std::shared_ptr<Engine> Engine::create(int64_t budget, std::unique_ptr<Store> store) {
  return {new Engine(budget, std::move(store)), [](Engine* engine) {
            if (!engine->is_in_forked_child()) delete engine;
          }};
}

Engine::Engine(int64_t budget, std::unique_ptr<Store> store)
    : process_(getpid()), store_(std::move(store)), residency_(budget, *store_, record_, *this) {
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
      if (use->entry->uses.empty()) residency_.remove(*use->entry);
    }
    if (residency_.empty()) {
      store_->stop_threads();
      if (record_.loads() == 0) store_->clear();  // the graph was freed without a backward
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
void Engine::begin_step_if_due() {
  if (!std::exchange(step_is_over_, false)) return;
  // Reading a step's times too early would make the host wait for the device. Until they are
  // known, the forecast from an earlier step is used.
  if (past_.size() == kMostPastSteps) past_.pop_back();
  past_.push_back({std::exchange(record_, StepRecord(next_id_)), store_->fence()});
  for (; !past_.empty() && past_.front().is_over(); past_.pop_front()) {
    update_forecast(past_.front().record);
  }
  ++steps_;
  match_ = forecast_ ? Match::kOrderAndSizes : Match::kNothing;
  residency_.begin_step();
  residency_.update_all_hints();
}

void Engine::update_forecast(const StepRecord& record) {
  if (const auto measured = record.bandwidth(TransferKind::kWrite)) write_bandwidth_ = measured;
  if (const auto measured = record.bandwidth(TransferKind::kRead)) read_bandwidth_ = measured;
  if (record.loads() == 0) return;
  forecast_.reset();
  if (!record.has_written() || !write_bandwidth_) return;
  forecast_ = record.forecast(
      {residency_.budget(), *write_bandwidth_, read_bandwidth_.value_or(*write_bandwidth_)});
}

void Engine::end_forward(Stream stream) {
  const ExclusiveAccess access(*this, stream);
  if (record_.size() == 0) return;
  residency_.poll(true);
  residency_.exempt_in_use();
  start_early_transfers();
}

void Engine::abandon_forward() {
  const ExclusiveAccess access(*this);
  store_->stop_threads();
}

void Engine::note_unmanaged(const std::string& reason, uintptr_t identity, int64_t bytes) {
  const ExclusiveAccess access(*this);
  begin_step_if_due();
  record_.add_unmanaged(reason, identity, bytes);
}

Engine::SaveHandle Engine::save(std::shared_ptr<Storage> storage, std::string name, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  begin_step_if_due();
  Timestamp time = store_->now(stream);
  StorageEntry* entry = residency_.find(*storage);
  if (entry) residency_.save_again(*entry);
  // A storage that an older graph keeps alive gets a new id, so that this step matches the last.
  const bool is_new = !entry || record_.index(entry->id) < 0;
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
  record_call(HookKind::kSave, *entry, std::move(time));
  residency_.poll(false, entry);
  if (is_new) residency_.admit(*entry);
  start_early_transfers();
  return saved;
}

std::shared_ptr<Storage> Engine::load(BackwardUse& use, Stream stream) {
  const ExclusiveAccess access(*this, stream);
  StorageEntry& entry = *use.entry;
  const bool is_first = !use.forward->last_loaded;
  record_call(HookKind::kLoad, entry, store_->now(stream));
  for (StorageEntry* const changed : order_.note_load(use)) residency_.update_hint(*changed);
  residency_.hold_for_backward(entry);
  residency_.poll(is_first, &entry);
  residency_.read_if_stored(entry);
  start_early_transfers();
  residency_.await_read(entry);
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
  if (record_.has_written()) store_->trim_heap();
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
  if (!is_planned() || hint.evict) return hint;
  return {hint.next_use, planned.move, false, planned.move ? planned.reload : 0};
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
  Report report{.step = steps_,
                .budget = residency_.budget(),
                .write_bandwidth = write_bandwidth_,
                .read_bandwidth = read_bandwidth_};
  record_.fill_report(report);
  if (forecast_ && is_planned()) {
    report.predicted_forward_wait = forecast_->forward_wait;
    report.predicted_backward_wait = forecast_->backward_wait;
  }
  return report;
}

}  // namespace tilewright::offload
