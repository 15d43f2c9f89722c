#include "offload/record.h"

#include <algorithm>
#include <utility>

#include "timeline/schedule.h"

namespace tilewright::offload {
namespace {

constexpr size_t kLargestListed = 5;

double length(const Interval& interval) {
  return std::max(0.0, interval.finish() - interval.start());
}

}  // namespace

void Record::add_storage(std::string name, int64_t bytes) {
  storages_.push_back({std::move(name), bytes});
}

void Record::add_event(Act act, Serial storage, Moment time) {
  events_.push_back({act, index(storage)});
  times_.push_back(std::move(time));
  levels_.push_back(0);
  loads_ += act == Act::kLoad;
  Stay* const stay = stay_of(storage);
  if (stay && act == Act::kLoad) stay->needed = std::min(stay->needed, tick());
}

void Record::add_outsider(const std::string& reason, uintptr_t identity, int64_t bytes) {
  if (identity == 0 || outsiders_.insert(identity).second) stayed_[reason] += bytes;
}

Record::Stored* Record::find(Serial storage) {
  return storage < first_ ? nullptr : &storages_[index(storage)];
}

Record::Stay* Record::stay_of(Serial storage) {
  const Stored* const stored = find(storage);
  return stored && stored->stay ? &stays_[*stored->stay] : nullptr;
}

void Record::close(Serial storage, Tick tick) {
  if (Stay* const stay = stay_of(storage)) {
    stay->freed = tick;
    find(storage)->stay.reset();
  }
}

void Record::count(Serial storage) {
  if (Stored* const stored = find(storage)) {
    stored->stay = stays_.size();
    stays_.push_back({index(storage), tick()});
  }
}

void Record::idle(Serial storage) {
  const Stay* const stay = stay_of(storage);
  if (!stay) return;
  if (stay->needed != kNoTick || stay->idle != kNoTick) {
    close(storage, tick());
    count(storage);
  }
  stay_of(storage)->idle = tick();
  ++find(storage)->spells;
}

void Record::set_aside(Serial storage) {
  if (Stored* const stored = find(storage)) stored->set_aside = true;
  close(storage, tick());
}

void Record::free(Serial storage) { close(storage, tick() + 1); }

void Record::level(int64_t resident) {
  if (!levels_.empty()) levels_.back() = std::max(levels_.back(), resident);
}

void Record::start_write(Serial storage, int64_t bytes) {
  if (Stored* const stored = find(storage)) stored->moved = true;
  bytes_written_ += bytes;
}

void Record::cancel_write(Serial storage, int64_t bytes) {
  if (Stored* const stored = find(storage)) stored->moved = false;
  bytes_written_ -= std::min(bytes, bytes_written_);  // an earlier step may have started it
}

void Record::start_read(int64_t bytes, bool prefetch) {
  bytes_read_ += bytes;
  ++(prefetch ? prefetched_ : misses_);
}

void Record::add_transfer(Act act, Serial storage, int64_t bytes, Interval interval) {
  transfers_.push_back({act, index(storage), bytes, std::move(interval)});
}

void Record::add_wait(Act act, Interval interval) {
  if (!events_.empty()) waits_.push_back({act, tick(), std::move(interval)});
}

std::optional<double> Record::bandwidth(Act act) const {
  double bytes = 0, seconds = 0;
  for (const Transfer& transfer : transfers_) {
    if (transfer.act != act) continue;
    bytes += transfer.bytes;
    seconds += length(transfer.interval);
  }
  return bytes > 0 && seconds > 0 ? std::optional(bytes / seconds) : std::nullopt;
}

/// When each event would have come without the waits, and then the end. No two are equal.
std::vector<double> Record::compute_times() const {
  constexpr double kInstant = 1e-9;
  std::vector<double> gaps(times_.size()), times = {0};
  double earlier = times_.empty() ? 0 : times_.front()();
  for (size_t tick = 1; tick < times_.size(); ++tick) {
    const double later = times_[tick]();
    gaps[tick - 1] = later - std::exchange(earlier, later);
  }
  for (const Wait& wait : waits_) gaps[wait.tick] -= length(wait.interval);
  for (const double gap : gaps) times.push_back(times.back() + std::max(gap, kInstant));
  return times;
}

std::vector<Activation> Record::activations(const std::vector<double>& times) const {
  const auto at = [&](Tick tick) { return tick == kNoTick ? kNever : times[tick]; };
  std::vector<Activation> activations;
  for (const Stay& stay : stays_) {
    const double idle = at(std::min({stay.idle, stay.needed, stay.freed, tick() + 1}));
    activations.push_back({.bytes = storages_[stay.storage].bytes,
                           .saved = at(stay.saved),
                           .needed = at(stay.needed),
                           .freed = at(std::min(stay.freed, tick() + 1)),
                           .idle = idle});
  }
  return activations;
}

Forecast Record::forecast(const Limits& limits) const {
  const std::vector<double> times = compute_times();
  const Plan chosen = plan(activations(times), limits);
  Forecast forecast{.events = events_,
                    .advice = decltype(Forecast::advice)(storages_.size()),
                    .forward_wait = chosen.forward_wait,
                    .backward_wait = chosen.backward_wait};
  for (const Stored& stored : storages_) forecast.bytes.push_back(stored.bytes);
  for (size_t index = 0; index < stays_.size(); ++index) {
    const Stay& stay = stays_[index];
    if (stay.idle == kNoTick) continue;
    const Decision& decision = chosen.decisions[index];
    const Tick reload = std::ranges::lower_bound(times, decision.reload) - times.begin();
    forecast.advice[stay.storage].push_back({stay.needed, decision.moved, reload});
  }
  return forecast;
}

std::shared_ptr<const timeline::Schedule> Record::as_measured() const {
  timeline::Timeline work;
  const auto compute = work.add_resource("compute"), waiting = work.add_resource("wait");
  const auto writer = work.add_resource("write"), reader = work.add_resource("read");
  const auto memory = work.add_pool("resident bytes");
  const double origin = times_.empty() ? 0 : times_.front()();
  const auto start = work.add_task(compute, 0, "start");

  struct Span {
    double start, length;
    timeline::ResourceId resource;
    const char* kind;
    int64_t number = timeline::kUnnumbered;
  };
  std::vector<Span> spans;
  for (Tick first = 0, next = 1; first < tick(); first = next++) {
    const Act act = events_[first].act;
    while (next < tick() && events_[next].act == act) ++next;
    spans.push_back({times_[first](), length({times_[first], times_[next]}), compute,
                     act == Act::kSave ? "forward" : "backward"});
  }
  for (const auto& [act, tick, interval] : waits_) {
    spans.push_back({interval.start(), length(interval), waiting,
                     act == Act::kSave ? "wait for room" : "wait for reload"});
  }
  for (const auto& [act, storage, bytes, interval] : transfers_) {
    const bool out = act == Act::kSave;
    spans.push_back({interval.start(), length(interval), out ? writer : reader,
                     out ? "write" : "read", storage});
  }
  std::ranges::stable_sort(spans, {}, &Span::start);
  for (const Span& span : spans) {
    const auto task = work.add_task(span.resource, span.length, span.kind, span.number);
    work.depend(task, start, std::max(0.0, span.start - origin));
  }

  timeline::Schedule schedule = simulate(std::move(work));
  schedule.critical_path.clear();  // these tasks are pinned to their times, not to each other
  for (size_t tick = 0; tick < times_.size(); ++tick) {
    schedule.pools[memory].curve.push_back({times_[tick]() - origin, 1.0 * levels_[tick]});
  }
  return std::make_shared<const timeline::Schedule>(std::move(schedule));
}

void Record::describe(Report& report) const {
  report.peak_resident = levels_.empty() ? 0 : std::ranges::max(levels_);
  report.bytes_written = bytes_written_;
  report.bytes_read = bytes_read_;
  if (const auto measured = bandwidth(Act::kSave)) report.write_bandwidth = measured;
  if (const auto measured = bandwidth(Act::kLoad)) report.read_bandwidth = measured;
  report.prefetched = prefetched_;
  report.misses = misses_;
  for (const Wait& wait : waits_) {
    (wait.act == Act::kSave ? report.forward_wait : report.backward_wait) += length(wait.interval);
  }
  report.stayed = stayed_;
  for (const Stored& stored : storages_) {
    if (stored.set_aside && stored.spells == 0) {
      report.stayed["held elsewhere"] += stored.bytes;
    } else {
      report.bytes_saved += stored.bytes;
      report.largest.push_back({stored.name, stored.bytes, stored.moved});
    }
  }
  std::ranges::stable_sort(report.largest, std::greater(), &Report::Tensor::bytes);
  report.largest.resize(std::min(report.largest.size(), kLargestListed));
  report.activations = activations(compute_times());
  report.schedule = as_measured();
  report.seconds = report.schedule->makespan;
}

}  // namespace tilewright::offload
