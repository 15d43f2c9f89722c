#include "offload/engine.h"

#include <unistd.h>

#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// Forwards that overlap for ever must not make the record grow for ever.
constexpr size_t kLongestStep = size_t{1} << 20;

/// Nor must a host that is many steps ahead keep the records of them all.
constexpr size_t kMostPastSteps = 3;

}  // namespace

/// The right to use the engine. It is no plain lock because a garbage collector can drop a `Saved`
/// on any thread at any time, even within a call to a `Storage`, and that must never wait.
class Engine::Turn {
 public:
  explicit Turn(Engine& engine) : engine_(engine) {
    if (engine.is_inherited())
      throw Error("a graph that was offloaded cannot be used after a fork");
    const std::thread::id self = std::this_thread::get_id();
    std::unique_lock lock(engine.mutex_);
    if (engine.holder_ == self)
      throw Error("a finaliser or signal handler re-entered the offloader");
    engine.turn_ended_.wait(lock, [&] { return engine.holder_ == std::thread::id(); });
    engine.holder_ = self;
  }

  Turn(Engine& engine, Stream stream) : Turn(engine) { engine.residency_.set_stream(stream); }
  Turn(const Turn&) = delete;
  ~Turn() { engine_.end_turn(); }

 private:
  Engine& engine_;
};

Engine::Saved::~Saved() {
  if (ticket_) engine_->discard(std::move(ticket_));
}

std::shared_ptr<Storage> Engine::Saved::load(Stream stream) const {
  return engine_->load(*ticket_, stream);
}

std::shared_ptr<Engine> Engine::create(int64_t budget, std::unique_ptr<Store> store) {
  return {new Engine(budget, std::move(store)), [](Engine* engine) {
            if (!engine->is_inherited()) delete engine;
          }};
}

Engine::Engine(int64_t budget, std::unique_ptr<Store> store)
    : process_(getpid()), store_(std::move(store)), residency_(budget, *store_, record_, *this) {
  order_.begin_forward({});
}

bool Engine::is_inherited() const { return getpid() != process_; }

void Engine::discard(std::unique_ptr<Ticket> ticket) noexcept {
  if (is_inherited()) return;
  {
    const std::lock_guard lock(mutex_);
    discarded_.push_back(std::move(ticket));
    if (holder_ != std::thread::id()) return;
    holder_ = std::this_thread::get_id();
  }
  end_turn();
}

void Engine::end_turn() noexcept {
  std::unique_lock lock(mutex_);
  while (!discarded_.empty()) {
    const auto tickets = std::exchange(discarded_, {});
    lock.unlock();
    for (const std::unique_ptr<Ticket>& ticket : tickets) {
      Order::withdraw(*ticket);
      if (ticket->entry->tickets.empty()) residency_.remove(*ticket->entry);
    }
    if (residency_.empty()) {
      store_->rest();
      if (record_.loads() == 0) store_->clear();  // the graph was dropped, not trained on
    }
    lock.lock();
  }
  holder_ = {};
  turn_ended_.notify_one();
}

void Engine::begin_forward(std::optional<Appointment> appointment) {
  const Turn turn(*this);
  step_is_over_ |= !order_.awaits_backward() || record_.size() > kLongestStep;
  order_.begin_forward(appointment);
}

/// Waits for the first save, so that a block which saves nothing leaves the report as it was.
void Engine::begin_step() {
  if (!std::exchange(step_is_over_, false)) return;
  // Waiting for a step's times would cost the host its lead over the device. Until they are known,
  // the plan from an earlier step stands.
  if (past_.size() == kMostPastSteps) past_.pop_back();
  past_.push_back({std::exchange(record_, Record(storages_)), store_->fence()});
  for (; !past_.empty() && past_.front().is_over(); past_.pop_front()) {
    learn_from(past_.front().record);
  }
  ++steps_;
  match_ = forecast_ ? Match::kOrderAndSizes : Match::kNothing;
  residency_.begin_step();
  residency_.reconsider_all();
}

void Engine::learn_from(const Record& record) {
  if (const auto measured = record.bandwidth(Act::kSave)) write_bandwidth_ = measured;
  if (const auto measured = record.bandwidth(Act::kLoad)) read_bandwidth_ = measured;
  if (record.loads() == 0) return;
  forecast_.reset();
  if (!record.has_written() || !write_bandwidth_) return;
  forecast_ = record.forecast(
      {residency_.budget(), *write_bandwidth_, read_bandwidth_.value_or(*write_bandwidth_)});
}

void Engine::end_forward(Stream stream) {
  const Turn turn(*this, stream);
  if (record_.size() == 0) return;
  residency_.poll(true);
  residency_.set_aside_shared();
  look_ahead();
}

void Engine::abandon_forward() {
  const Turn turn(*this);
  store_->rest();
}

void Engine::pass_over(const std::string& reason, uintptr_t identity, int64_t bytes) {
  const Turn turn(*this);
  begin_step();
  record_.add_outsider(reason, identity, bytes);
}

Engine::Saved Engine::save(std::shared_ptr<Storage> storage, std::string name, Stream stream) {
  const Turn turn(*this, stream);
  begin_step();
  Moment time = store_->now(stream);
  Entry* entry = residency_.find(*storage);
  if (entry) residency_.recall(*entry);
  // What an older graph keeps alive is new to this step, which must look like the one before.
  const bool is_new = !entry || record_.index(entry->serial) < 0;
  if (is_new) {
    if (entry) {
      residency_.renumber(*entry, storages_);
    } else {
      entry = &residency_.add(storages_, std::move(storage));
    }
    record_.add_storage(std::move(name), entry->bytes);
    ++storages_;
  }
  Saved saved(shared_from_this(), order_.issue(*entry));
  note(Act::kSave, *entry, std::move(time));
  residency_.poll(false, entry);
  if (is_new) residency_.admit(*entry);
  look_ahead();
  return saved;
}

std::shared_ptr<Storage> Engine::load(Ticket& ticket, Stream stream) {
  const Turn turn(*this, stream);
  Entry& entry = *ticket.entry;
  const bool is_first = !ticket.forward->last_loaded;
  note(Act::kLoad, entry, store_->now(stream));
  for (Entry* const changed : order_.redeem(ticket)) residency_.reconsider(*changed);
  residency_.lend(entry);
  residency_.poll(is_first, &entry);
  residency_.request(entry);
  look_ahead();
  residency_.await(entry);
  return entry.storage;
}

void Engine::reach(int64_t position, Stream stream) {
  const Turn turn(*this, stream);
  position_ = position;
  if (record_.size() == 0) return;
  residency_.poll();
  look_ahead();
}

void Engine::await_offload(int64_t reload_at, Stream stream) {
  const Turn turn(*this, stream);
  if (record_.size() == 0) return;
  residency_.poll(true);
  residency_.await_offload(reload_at);
  look_ahead();
}

/// Records an event, and gives up as much of the forecast as it contradicts.
void Engine::note(Act act, const Entry& entry, Moment time) {
  record_.add_event(act, entry.serial, std::move(time));
  in_backward_ = act == Act::kLoad;
  if (!forecast_) return;
  const Forecast::Event& event = record_.latest();
  Match match = Match::kOrderAndSizes;
  if (record_.size() > forecast_->events.size() || forecast_->events[record_.tick()] != event) {
    match = Match::kNothing;
  } else if (event.storage >= 0 && forecast_->bytes[event.storage] != entry.bytes) {
    match = Match::kOrder;
  }
  if (match >= match_) return;
  match_ = match;
  residency_.reconsider_all();
}

void Engine::look_ahead() {
  if (!is_planned() && !in_backward_ && residency_.overflowed()) residency_.write_ahead();
  residency_.prefetch(is_planned());
  if (record_.has_written()) store_->reclaim();
}

Entry::Advice Engine::advise(const Entry& entry) const {
  Entry::Advice advice = Order::advise(entry);
  if (match_ == Match::kNothing || !forecast_) return advice;

  Forecast::Advice planned;
  if (const int64_t index = record_.index(entry.serial); index >= 0) {
    const std::vector<Forecast::Advice>& spells = forecast_->advice[index];
    const int spell = record_.spells(entry.serial) - 1;
    if (spell < std::ssize(spells)) planned = spells[spell];
  }
  advice.need = {planned.needed, 0};
  // A schedule that asks for a move overrules the plan.
  if (!is_planned() || advice.leave) return advice;
  return {advice.need, planned.move, false, planned.move ? planned.reload : 0};
}

bool Engine::is_due(const Entry::Advice& advice) const {
  if (!advice.need.foreseen()) return false;
  if (advice.scheduled) return position_ >= advice.reload;
  return is_planned() && advice.leave ? record_.tick() >= advice.reload : in_backward_;
}

std::string Engine::take_warning() {
  const Turn turn(*this);
  return residency_.take_warning();
}

Report Engine::report() {
  const Turn turn(*this);
  Report report{.step = steps_,
                .budget = residency_.budget(),
                .write_bandwidth = write_bandwidth_,
                .read_bandwidth = read_bandwidth_};
  record_.describe(report);
  if (forecast_ && is_planned()) {
    report.predicted_forward_wait = forecast_->forward_wait;
    report.predicted_backward_wait = forecast_->backward_wait;
  }
  return report;
}

}  // namespace tilewright::offload
