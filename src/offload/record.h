#pragma once

#include <set>
#include <string>
#include <vector>

#include "offload/report.h"
#include "offload/store.h"

namespace tilewright::offload {

/// Counts a step's saves and loads. Those are the only times at which the offloader runs.
using Tick = int64_t;
inline constexpr Tick kNoTick = INT64_MAX;

/// Counts the storages of all steps, in the order in which they were first saved.
using Serial = int64_t;

enum class Act { kSave, kLoad };

/// What a step is expected to do, and the plan for it. Storages count from 0 within the step.
struct Forecast {
  struct Event {
    Act act;
    int64_t storage;
    bool operator==(const Event&) const = default;
  };

  /// For one spell in which a storage lies idle.
  struct Advice {
    Tick needed = kNoTick;
    bool move = false;
    Tick reload = kNoTick;
  };

  std::vector<Event> events;
  std::vector<int64_t> bytes;
  std::vector<std::vector<Advice>> advice;
  double forward_wait = 0, backward_wait = 0;
};

/// What happens in one step. What it is told about the storages of earlier steps, it mostly
/// ignores.
class Record {
 public:
  /// `first` is the serial number of the step's first storage.
  explicit Record(Serial first = 0) : first_(first) {}

  Tick tick() const { return std::ssize(events_) - 1; }
  const Forecast::Event& latest() const { return events_.back(); }
  int64_t loads() const { return loads_; }
  bool has_written() const { return bytes_written_ > 0; }
  size_t size() const { return events_.size(); }

  /// Its place among this step's storages; -1 if it is an earlier step's.
  int64_t index(Serial storage) const { return storage < first_ ? -1 : storage - first_; }

  /// The storage's idle spells so far.
  int spells(Serial storage) const { return storages_[index(storage)].spells; }

  void add_storage(std::string name, int64_t bytes);
  void add_event(Act act, Serial storage, Moment time);

  /// A storage that stays outside the budget. It counts once, unless its identity is 0.
  void add_outsider(const std::string& reason, uintptr_t identity, int64_t bytes);

  // A storage's life in the budget.
  void count(Serial storage);
  void idle(Serial storage);
  void set_aside(Serial storage);
  void free(Serial storage);
  void level(int64_t resident);

  void start_write(Serial storage, int64_t bytes);
  void cancel_write(Serial storage, int64_t bytes);
  void start_read(int64_t bytes, bool prefetch);
  void add_transfer(Act act, Serial storage, int64_t bytes, Interval interval);
  void add_wait(Act act, Interval interval);

  /// Fills in what the record knows. Bandwidths that it has not measured are left as they are.
  void describe(Report& report) const;

  /// The plan for a step like this one.
  Forecast forecast(const Limits& limits) const;

  /// Bytes a second, of writes for `kSave` and of reads for `kLoad`.
  std::optional<double> bandwidth(Act act) const;

 private:
  /// A time for which a storage counts against the budget, and is needed at most once.
  struct Stay {
    int64_t storage;
    Tick saved, idle = kNoTick, needed = kNoTick, freed = kNoTick;
  };

  struct Stored {
    std::string name;
    int64_t bytes;
    std::optional<size_t> stay = {};
    int spells = 0;
    bool set_aside = false, moved = false;
  };

  struct Transfer {
    Act act;
    int64_t storage, bytes;
    Interval interval;
  };

  struct Wait {
    Act act;
    Tick tick;
    Interval interval;
  };

  Stored* find(Serial storage);
  Stay* stay_of(Serial storage);
  void close(Serial storage, Tick tick);
  std::vector<double> compute_times() const;
  std::vector<Activation> activations(const std::vector<double>& times) const;
  std::shared_ptr<const timeline::Schedule> as_measured() const;

  Serial first_;
  std::vector<Forecast::Event> events_;
  std::vector<Moment> times_;
  std::vector<int64_t> levels_;  ///< The most that was resident in each event.
  std::vector<Stored> storages_;
  std::vector<Stay> stays_;
  std::vector<Transfer> transfers_;
  std::vector<Wait> waits_;
  std::set<uintptr_t> outsiders_;
  std::map<std::string, int64_t> stayed_;
  int64_t loads_ = 0, bytes_written_ = 0, bytes_read_ = 0, prefetched_ = 0, misses_ = 0;
};

}  // namespace tilewright::offload
