#include "offload/record.h"

#include <algorithm>
#include <utility>

#include "timeline/schedule.h"

namespace tilewright::offload {
namespace {

constexpr size_t kLargestListed = 5;

/// What a replay adds to the operations' own times: a call from Python, and two fingerprints.
constexpr double kSecondsPerOperation = 20e-6, kSecondsPerByte = 0.1e-9;

}  // namespace

double RecipeCost::seconds(int64_t bytes) const {
  double total = kSecondsPerByte * bytes;
  for (const TimeInterval& time : times) total += length(time) + kSecondsPerOperation;
  return total;
}

void StepRecord::add_storage(std::string name, int64_t bytes) {
  storages_.push_back({std::move(name), bytes});
}

void StepRecord::add_call(HookKind kind, StorageId storage, Timestamp time) {
  calls_.push_back({kind, index(storage)});
  times_.push_back(std::move(time));
  peaks_.push_back(0);
  loads_ += kind == HookKind::kLoad;
  LiveRange* const range = open_range(storage);
  if (range && kind == HookKind::kLoad) range->needed = std::min(range->needed, tick());
}

void StepRecord::add_unmanaged(const std::string& reason, uintptr_t identity, int64_t bytes) {
  if (identity == 0 || unmanaged_.insert(identity).second) unmanaged_bytes_[reason] += bytes;
}

StepRecord::StorageLog* StepRecord::find(StorageId storage) {
  return storage < first_ ? nullptr : &storages_[index(storage)];
}

StepRecord::LiveRange* StepRecord::open_range(StorageId storage) {
  const StorageLog* const log = find(storage);
  return log && log->open_range ? &ranges_[*log->open_range] : nullptr;
}

void StepRecord::end_range(StorageId storage, Tick tick) {
  if (LiveRange* const range = open_range(storage)) {
    range->freed = tick;
    find(storage)->open_range.reset();
  }
}

void StepRecord::note_counted(StorageId storage) {
  if (StorageLog* const log = find(storage)) {
    log->open_range = ranges_.size();
    ranges_.push_back({index(storage), tick()});
  }
}

void StepRecord::note_idle(StorageId storage) {
  const LiveRange* const range = open_range(storage);
  if (!range) return;
  if (range->needed != kNoTick || range->idle != kNoTick) {
    end_range(storage, tick());
    note_counted(storage);
  }
  open_range(storage)->idle = tick();
  StorageLog& log = *find(storage);
  if (log.idle_periods++ == 0) log.first_idle_range = log.open_range;
}

void StepRecord::note_exempt(StorageId storage) {
  if (StorageLog* const log = find(storage)) log->was_exempt = true;
  end_range(storage, tick());
}

void StepRecord::note_resident(int64_t bytes) {
  if (!peaks_.empty()) peaks_.back() = std::max(peaks_.back(), bytes);
}

void StepRecord::start_write(StorageId storage, int64_t bytes) {
  if (StorageLog* const log = find(storage)) log->moved = true;
  bytes_written_ += bytes;
}

void StepRecord::cancel_write(StorageId storage, int64_t bytes) {
  if (StorageLog* const log = find(storage)) log->moved = false;
  bytes_written_ -= std::min(bytes, bytes_written_);  // an earlier step may have started it
}

void StepRecord::start_read(int64_t bytes, bool prefetch) {
  bytes_read_ += bytes;
  ++(prefetch ? prefetched_ : misses_);
}

void StepRecord::add_transfer(TransferKind kind, StorageId storage, int64_t bytes,
                              TimeInterval interval) {
  transfers_.push_back({kind, index(storage), bytes, std::move(interval)});
}

void StepRecord::add_wait(TransferKind awaited, TimeInterval interval) {
  if (!calls_.empty()) waits_.push_back({awaited, tick(), std::move(interval)});
}

void StepRecord::add_recipe(StorageId storage, RecipeCost cost) {
  if (StorageLog* const log = find(storage)) log->recipe = std::move(cost);
}

void StepRecord::note_dropped(StorageId storage, TimeInterval check) {
  if (StorageLog* const log = find(storage)) log->dropped = true;
  has_dropped_ = true;
  add_recomputation(storage, std::move(check));
}

void StepRecord::add_recomputation(StorageId storage, TimeInterval interval) {
  if (!calls_.empty()) recomputations_.push_back({index(storage), tick(), std::move(interval)});
}

void StepRecord::extend_to(Timestamp time) {
  if (!bounds_.start) bounds_.start = time;
  bounds_.finish = std::move(time);
}

double StepRecord::recompute_seconds() const {
  double seconds = 0;
  for (const Recomputation& each : recomputations_) seconds += length(each.interval);
  return seconds;
}

double StepRecord::seconds_outside_calls() const {
  if (!bounds_.start) return 0;
  if (times_.empty()) return length(bounds_);
  return length({bounds_.start, times_.front()}) + length({times_.back(), bounds_.finish});
}

std::optional<double> StepRecord::move_cost() const {
  const int64_t bytes = bytes_written_ + bytes_read_;
  return bytes > 0 ? std::optional(2 * processor_seconds_ / bytes) : std::nullopt;
}

std::optional<double> StepRecord::bandwidth(TransferKind kind) const {
  double bytes = 0, seconds = 0;
  for (const Transfer& transfer : transfers_) {
    if (transfer.kind != kind) continue;
    bytes += transfer.bytes;
    seconds += length(transfer.interval);
  }
  return bytes > 0 && seconds > 0 ? std::optional(bytes / seconds) : std::nullopt;
}

/// The time of each call, and then of the end, in a step that never waited. No two are equal.
std::vector<double> StepRecord::compute_times() const {
  constexpr double kInstant = 1e-9;
  std::vector<double> gaps(times_.size()), times = {0};
  double earlier = times_.empty() ? 0 : times_.front()();
  for (size_t tick = 1; tick < times_.size(); ++tick) {
    const double later = times_[tick]();
    gaps[tick - 1] = later - std::exchange(earlier, later);
  }
  for (const TransferWait& wait : waits_) gaps[wait.tick] -= length(wait.interval);
  for (const Recomputation& each : recomputations_) gaps[each.tick] -= length(each.interval);
  for (const double gap : gaps) times.push_back(times.back() + std::max(gap, kInstant));
  return times;
}

std::vector<Activation> StepRecord::activations(const std::vector<double>& times) const {
  const auto at = [&](Tick tick) { return tick == kNoTick ? kNever : times[tick]; };
  std::vector<Activation> activations;
  for (const LiveRange& range : ranges_) {
    const double idle = at(std::min({range.idle, range.needed, range.freed, tick() + 1}));
    activations.push_back({.bytes = storages_[range.storage].bytes,
                           .saved = at(range.saved),
                           .needed = at(range.needed),
                           .freed = at(std::min(range.freed, tick() + 1)),
                           .idle = idle});
  }
  add_recipes(activations);
  return activations;
}

/// Gives a recipe to the range in which its storage first becomes idle.
void StepRecord::add_recipes(std::span<Activation> activations) const {
  std::map<RecipeCost::SharedKey, int> sharers;
  for (const StorageLog& log : storages_) {
    if (log.recipe && log.recipe->shared) ++sharers[log.recipe->shared->first];
  }
  for (const StorageLog& log : storages_) {
    if (!log.recipe || !log.first_idle_range) continue;
    Activation& activation = activations[*log.first_idle_range];
    double seconds = log.recipe->seconds(log.bytes);
    if (const auto& shared = log.recipe->shared) {
      seconds -= length(shared->second) * (1 - 1.0 / sharers[shared->first]);
    }
    activation.recompute = seconds;
    activation.workspace = log.recipe->workspace;
    for (const StorageId source : log.recipe->sources) {
      // A source that never becomes idle is the program's, and costs the budget nothing.
      const auto range = source < first_ ? std::nullopt : storages_[index(source)].first_idle_range;
      if (range && activations[*range].saved <= activation.needed) {
        activation.sources.push_back(static_cast<int>(*range));
      }
    }
  }
}

Forecast StepRecord::forecast(const Limits& limits, std::span<const RoomAtTick> rooms) const {
  const std::vector<double> times = compute_times();
  std::vector<Room> rooms_in_time;
  for (const auto& [tick, bytes] : rooms)
    rooms_in_time.push_back({times[std::min<size_t>(tick, size())], bytes});
  const Plan chosen = plan(activations(times), limits, rooms_in_time);
  // The measured times already include what this step's transfers took from compute.
  const double seconds = chosen.seconds + seconds_outside_calls() - processor_seconds_;
  Forecast forecast{.calls = calls_,
                    .idle_periods = decltype(Forecast::idle_periods)(storages_.size()),
                    .forward_wait = chosen.forward_wait,
                    .backward_wait = chosen.backward_wait,
                    .seconds = std::max(seconds, 0.0),
                    .recomputes = chosen.bytes_recomputed > 0};
  const auto tick_at = [&](double time) -> Tick {
    return time == kNever ? kNoTick : std::ranges::lower_bound(times, time) - times.begin();
  };
  for (const StorageLog& log : storages_) forecast.bytes.push_back(log.bytes);
  for (size_t index = 0; index < ranges_.size(); ++index) {
    const LiveRange& range = ranges_[index];
    if (range.idle == kNoTick) continue;
    const Decision& decision = chosen.decisions[index];
    const Tick needed = tick_at(decision.needed);
    forecast.idle_periods[range.storage].push_back(
        {needed, decision.moved, decision.moved ? tick_at(decision.reload) : needed,
         decision.recomputed});
  }
  return forecast;
}

std::shared_ptr<const timeline::Schedule> StepRecord::measured_timeline() const {
  timeline::Timeline work;
  const auto compute = work.add_resource("compute"), waiting = work.add_resource("wait");
  const auto writer = work.add_resource("write"), reader = work.add_resource("read");
  const auto recomputing = recomputations_.empty() ? compute : work.add_resource("recompute");
  const auto memory = work.add_pool("resident bytes");
  const double origin = times_.empty() ? 0 : times_.front()();
  const auto start = work.add_task(compute, 0, "start");

  struct MeasuredTask {
    double start, length;
    timeline::ResourceId resource;
    const char* label;
    int64_t number = timeline::kUnnumbered;
  };
  std::vector<MeasuredTask> tasks;
  for (Tick first = 0, next = 1; first < tick(); first = next++) {
    const HookKind kind = calls_[first].kind;
    while (next < tick() && calls_[next].kind == kind) ++next;
    tasks.push_back({times_[first](), length({times_[first], times_[next]}), compute,
                     kind == HookKind::kSave ? "forward" : "backward"});
  }
  for (const auto& [awaited, tick, interval] : waits_) {
    tasks.push_back({interval.start(), length(interval), waiting,
                     awaited == TransferKind::kWrite ? "wait for room" : "wait for reload"});
  }
  for (const auto& [kind, storage, bytes, interval] : transfers_) {
    const bool out = kind == TransferKind::kWrite;
    tasks.push_back({interval.start(), length(interval), out ? writer : reader,
                     out ? "write" : "read", storage});
  }
  for (const auto& [storage, tick, interval] : recomputations_) {
    tasks.push_back({interval.start(), length(interval), recomputing, "recompute", storage});
  }
  std::ranges::stable_sort(tasks, {}, &MeasuredTask::start);
  for (const MeasuredTask& measured : tasks) {
    const auto task =
        work.add_task(measured.resource, measured.length, measured.label, measured.number);
    work.depend(task, start, std::max(0.0, measured.start - origin));
  }

  timeline::Schedule schedule = simulate(std::move(work));
  schedule.critical_path.clear();  // the tasks have fixed times, and do not depend on each other
  for (size_t tick = 0; tick < times_.size(); ++tick) {
    schedule.pools[memory].curve.push_back({times_[tick]() - origin, 1.0 * peaks_[tick]});
  }
  return std::make_shared<const timeline::Schedule>(std::move(schedule));
}

void StepRecord::fill_report(Report& report) const {
  report.peak_resident = peaks_.empty() ? 0 : std::ranges::max(peaks_);
  report.bytes_written = bytes_written_;
  report.bytes_read = bytes_read_;
  if (const auto measured = bandwidth(TransferKind::kWrite)) report.write_bandwidth = measured;
  if (const auto measured = bandwidth(TransferKind::kRead)) report.read_bandwidth = measured;
  report.prefetched = prefetched_;
  report.misses = misses_;
  for (const TransferWait& wait : waits_) {
    const bool is_forward = wait.awaited == TransferKind::kWrite;
    (is_forward ? report.forward_wait : report.backward_wait) += length(wait.interval);
  }
  report.stayed = unmanaged_bytes_;
  for (const StorageLog& log : storages_) {
    if (log.was_exempt && log.idle_periods == 0) {
      report.stayed["held elsewhere"] += log.bytes;
    } else {
      report.bytes_saved += log.bytes;
      if (log.dropped) report.bytes_recomputed += log.bytes;
      if (log.moved && !log.dropped) report.bytes_moved += log.bytes;
      report.largest.push_back({log.name, log.bytes, log.moved, log.dropped});
    }
  }
  std::ranges::stable_sort(report.largest, std::greater(), &Report::SavedTensor::bytes);
  report.largest.resize(std::min(report.largest.size(), kLargestListed));
  report.activations = activations(compute_times());
  report.schedule = measured_timeline();
  report.seconds = report.schedule->makespan + seconds_outside_calls();
  report.recompute_seconds = recompute_seconds();
}

}  // namespace tilewright::offload
