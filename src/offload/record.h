#pragma once

#include <set>
#include <string>
#include <vector>

#include "offload/planner.h"
#include "offload/report.h"
#include "offload/store.h"

namespace tilewright::offload {

/// The index of a save or a load within its step. The offloader runs only at these calls.
using Tick = int64_t;
inline constexpr Tick kNoTick = INT64_MAX;

/// Numbers the storages of all steps, in the order in which they were first saved.
using StorageId = int64_t;

enum class HookKind { kSave, kLoad };
enum class TransferKind { kWrite, kRead };

/// One save or load.
struct HookCall {
  HookKind kind;
  int64_t storage;  ///< The storage's index within the step.
  bool operator==(const HookCall&) const = default;
};

/// What it takes to make a storage again.
struct RecipeCost {
  /// Identifies an operation that several recipes may have in common, and that then runs once.
  using SharedKey = std::pair<const void*, int>;

  std::vector<TimeInterval> times;  ///< Of the operations, as they ran in forward.
  std::optional<std::pair<SharedKey, TimeInterval>> shared;
  std::vector<StorageId> sources;
  int64_t workspace = 0;

  /// With the checks of a result of that size.
  double seconds(int64_t bytes) const;
};

/// The bytes that activations may take, from a tick until the next such step.
using RoomAtTick = std::pair<Tick, int64_t>;

/// The calls that the next step is expected to make, and the planner's decisions for them.
struct Forecast {
  /// The plan for one period in which a storage is idle.
  struct IdlePeriod {
    Tick needed = kNoTick;
    bool move = false;
    Tick reload = kNoTick;
    bool recompute = false;
  };

  std::vector<HookCall> calls;                        ///< By tick.
  std::vector<int64_t> bytes;                         ///< By the storage's index.
  std::vector<std::vector<IdlePeriod>> idle_periods;  ///< By the storage's index.
  double forward_wait = 0, backward_wait = 0, seconds = 0;
  bool recomputes = false;
};

/// A log of one training step, from which the report and the next step's forecast are made.
///
/// A storage that an earlier step saved may still be loaded or moved in this one. Its calls and
/// transfers are logged, but it has no live range here, so the planner does not see it.
class StepRecord {
 public:
  /// `first` is the id that the step's first storage will have.
  explicit StepRecord(StorageId first = 0) : first_(first) {}

  Tick tick() const { return std::ssize(calls_) - 1; }
  const HookCall& latest() const { return calls_.back(); }
  int64_t loads() const { return loads_; }
  bool has_written() const { return bytes_written_ > 0; }
  bool has_failed_write() const { return has_failed_write_; }
  bool has_overflowed() const { return has_written() || has_failed_write_ || has_dropped_; }
  size_t size() const { return calls_.size(); }

  /// The storage's index within this step, or -1 if an earlier step saved it.
  int64_t index(StorageId storage) const { return storage < first_ ? -1 : storage - first_; }

  /// How many times a storage of this step has become idle.
  int idle_periods(StorageId storage) const { return storages_[index(storage)].idle_periods; }

  void add_storage(std::string name, int64_t bytes);
  void add_call(HookKind kind, StorageId storage, Timestamp time);

  /// Logs a storage that stays outside the budget. Each nonzero `identity` is counted once.
  void add_unmanaged(const std::string& reason, uintptr_t identity, int64_t bytes);

  // `Residency` logs its changes with these. A storage is "counted" while it is charged to the
  // budget, and "exempt" while it is in memory but not charged.
  void note_counted(StorageId storage);
  void note_idle(StorageId storage);
  void note_exempt(StorageId storage);
  void note_freed(StorageId storage) { end_range(storage, tick() + 1); }
  void note_resident(int64_t bytes);
  void start_write(StorageId storage, int64_t bytes);
  void cancel_write(StorageId storage, int64_t bytes);
  void start_read(int64_t bytes, bool prefetch);
  void add_transfer(TransferKind kind, StorageId storage, int64_t bytes, TimeInterval interval);
  void add_wait(TransferKind awaited, TimeInterval interval);

  void note_failed_write() { has_failed_write_ = true; }

  // `Recomputer` logs its work with these.
  void add_recipe(StorageId storage, RecipeCost cost);
  void note_dropped(StorageId storage, TimeInterval check);
  void add_recomputation(StorageId storage, TimeInterval interval);

  /// Logs a time that belongs to the step, though it may lie before or after all the calls.
  void extend_to(Timestamp time);

  /// Logs the processor time of transfers, which has slowed compute.
  void set_processor_seconds(double seconds) { processor_seconds_ = seconds; }

  /// The processor time for each byte that goes both ways, if the step has moved any.
  std::optional<double> move_cost() const;

  /// Fills in the measured fields. A bandwidth that this step has not measured is left as it is.
  void fill_report(Report& report) const;

  /// Runs the planner on this step's live ranges, and converts its times to ticks.
  Forecast forecast(const Limits& limits, std::span<const RoomAtTick> rooms = {}) const;

  /// Bytes a second, if the step has made such a transfer.
  std::optional<double> bandwidth(TransferKind kind) const;

 private:
  /// A period in which a storage counts against the budget, and becomes idle at most once. The
  /// planner sees each as one `Activation`. A storage that is loaded twice has several.
  struct LiveRange {
    int64_t storage;
    Tick saved, idle = kNoTick, needed = kNoTick, freed = kNoTick;
  };

  struct StorageLog {
    std::string name;
    int64_t bytes;
    std::optional<size_t> open_range = {};  ///< An index into `ranges_`.
    int idle_periods = 0;
    bool was_exempt = false, moved = false, dropped = false;
    std::optional<size_t> first_idle_range = {};
    std::optional<RecipeCost> recipe = {};
  };

  struct Transfer {
    TransferKind kind;
    int64_t storage, bytes;
    TimeInterval interval;
  };

  struct TransferWait {
    TransferKind awaited;
    Tick tick;
    TimeInterval interval;
  };

  struct Recomputation {
    int64_t storage;
    Tick tick;
    TimeInterval interval;
  };

  StorageLog* find(StorageId storage);
  LiveRange* open_range(StorageId storage);
  void end_range(StorageId storage, Tick tick);
  std::vector<double> compute_times() const;
  std::vector<Activation> activations(const std::vector<double>& times) const;
  void add_recipes(std::span<Activation> activations) const;
  double recompute_seconds() const;
  double seconds_outside_calls() const;
  std::shared_ptr<const timeline::Schedule> measured_timeline() const;

  StorageId first_;
  std::vector<HookCall> calls_;
  std::vector<Timestamp> times_;  ///< When each call began.
  std::vector<int64_t> peaks_;    ///< The most bytes that were resident during each call.
  std::vector<StorageLog> storages_;
  std::vector<LiveRange> ranges_;
  std::vector<Transfer> transfers_;
  std::vector<TransferWait> waits_;
  std::vector<Recomputation> recomputations_;  ///< With the checks that forward makes for them.
  TimeInterval bounds_;
  double processor_seconds_ = 0;
  bool has_failed_write_ = false, has_dropped_ = false;
  std::set<uintptr_t> unmanaged_;
  std::map<std::string, int64_t> unmanaged_bytes_;  ///< By the reason.
  int64_t loads_ = 0, bytes_written_ = 0, bytes_read_ = 0, prefetched_ = 0, misses_ = 0;
};

}  // namespace tilewright::offload
