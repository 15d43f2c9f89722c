#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "offload/backward_order.h"
#include "offload/fit_report.h"
#include "offload/memory_cap.h"
#include "offload/recomputer.h"
#include "offload/residency.h"

namespace tilewright::offload {

/// Offloads the storages that autograd saves on one device. The saved-tensor hooks call it.
///
/// `Residency` moves storages between memory and a `Store`, and asks the engine for hints. The
/// engine writes each training step into a `StepRecord`, from which the planner makes a `Forecast`.
/// The hints come from the forecast while a step matches it, and otherwise from `BackwardOrder`.
/// A storage that was saved with an `Origin` may go to the `Recomputer` in place of the store. With
/// a `MemoryCap`, the budget is whatever that leaves at each call.
///
/// Any thread may call the engine. It has no thread of its own, and acts only during calls.
class Engine final : public std::enable_shared_from_this<Engine>, private ResidencyPolicy {
 public:
  /// Autograd holds one for each save. A storage's last handle frees its memory and stored copy.
  class SaveHandle {
   public:
    SaveHandle(std::shared_ptr<Engine> engine, std::unique_ptr<BackwardUse> use)
        : engine_(std::move(engine)), use_(std::move(use)) {}
    SaveHandle(SaveHandle&&) = default;
    ~SaveHandle();

    /// Returns the storage, ready for work on `stream`, and may be called repeatedly. The storage
    /// stays in memory while it is `shared`. Throws an Error if it cannot be read back.
    std::shared_ptr<Storage> load(Stream stream = 0, int module = 0) const {
      return engine_->load(*use_, stream, module);
    }

   private:
    std::shared_ptr<Engine> engine_;
    std::unique_ptr<BackwardUse> use_;
  };

  /// In a forked child the engine is never destroyed, since its file and threads are the parent's.
  static std::shared_ptr<Engine> create(int64_t budget, std::unique_ptr<Store> store);

  /// An engine for which `cap` limits all the memory that `gauge` measures.
  static std::shared_ptr<Engine> create(int64_t cap, std::unique_ptr<Store> store,
                                        std::shared_ptr<MemoryGauge> gauge);

  /// A new forward pass also ends the step, unless an earlier one still awaits its backward.
  void begin_forward(std::optional<ScheduledBackward> scheduled = {});
  void end_forward(Stream stream = 0);
  void abandon_forward();

  /// Takes charge of a storage, and waits if writes must make room for it. `name` is for reports.
  SaveHandle save(std::shared_ptr<Storage> storage, std::string name, Stream stream = 0,
                  Origin origin = {}, int module = 0);

  /// Whether the forward pass that has begun should be recorded on a tape.
  bool wants_tape();

  /// For the times on a tape.
  Timestamp now(Stream stream = 0);

  // These are for an engine with a cap. See `MemoryCap` for their arguments.

  /// Follows `begin_forward`. Returns whether the step is cautious, and so needs `note_operation`.
  bool describe_forward(const std::vector<int64_t>& extents, int64_t gradients, Stream stream = 0);
  void note_operation(int64_t bytes, Stream stream = 0);

  /// Holds the cap at a save or a load of a storage that the engine does not manage.
  void pass(const Site& site, Stream stream = 0);
  void end_backward(Stream stream = 0);

  /// Whether a step has measured the memory for inputs at least this large.
  bool has_seen(const std::vector<int64_t>& extents);

  /// The least that the latest step would add to the usage, if it ran again.
  int64_t least_growth(int64_t gradients);

  /// How much of an optimizer's `state` should stay in memory through steps like the latest, which
  /// began with `held` of it.
  int64_t state_allowance(int64_t state, int64_t held);
  int64_t peak();
  FitReport fit_report();

  /// Reports a saved storage that stays outside the budget, such as a parameter's.
  void note_unmanaged(const std::string& reason, uintptr_t identity, int64_t bytes);

  /// Starts the reloads that are due before a pipeline runs the action at `position`.
  void reach(int64_t position, Stream stream = 0);

  /// Waits until the storages that a pipeline reloads at `reload_at` have left memory.
  void await_offload(int64_t reload_at, Stream stream = 0);

  /// Returns the error of the first failed write, once. Otherwise returns "".
  std::string take_warning();

  Report report();

 private:
  class ExclusiveAccess;

  /// How well the current step has matched the forecast so far.
  enum class Match { kNothing, kOrder, kOrderAndSizes };

  /// A step that the host has finished. The device may still be running it.
  struct PastStep {
    StepRecord record;
    Fence is_over;
    MemoryCap::Demand demand;
  };

  Engine(int64_t budget, std::unique_ptr<Store> store);

  ResidencyHint hint_for(const StorageEntry& entry) const override;
  bool is_reload_due(const ResidencyHint& hint) const override;
  void note_idle(StorageEntry& entry) override { recomputer_.find_recipe(entry); }
  bool try_drop(StorageEntry& entry) override;
  void before_allocating(int64_t bytes) override;

  std::shared_ptr<Storage> load(BackwardUse& use, Stream stream, int module);
  void discard(std::unique_ptr<BackwardUse> use) noexcept;
  void release_access() noexcept;
  void begin_step_if_due(int64_t gradients = 0);
  void measure_store(const StepRecord& record);
  std::optional<Limits> limits(std::span<const RoomAtTick> rooms) const;
  void update_forecast(const PastStep& step);
  bool is_worth_recomputing(const StorageEntry& entry);
  void arrive(const Site& site, int64_t uncounted = 0);
  void depart();
  void follow_cap(int64_t uncounted = 0);
  bool hold_cap();
  Report make_report() const;
  MemoryCap& cap();
  void record_call(HookKind kind, const StorageEntry& entry, Timestamp time);
  void start_early_transfers();
  bool is_planned() const { return match_ == Match::kOrderAndSizes; }
  bool is_in_forked_child() const;

  const pid_t process_;
  const std::unique_ptr<Store> store_;
  StepRecord record_;
  BackwardOrder order_;
  Residency residency_;
  Recomputer recomputer_;
  std::optional<MemoryCap> cap_;

  std::deque<PastStep> past_;  ///< The steps whose times have not been read, from the oldest.
  std::optional<Forecast> forecast_;
  Match match_ = Match::kNothing;
  std::optional<double> write_bandwidth_, read_bandwidth_;
  double move_cost_ = 0;
  double processor_seconds_ = 0;  ///< The store's, when the step began.
  bool is_store_broken_ = false;
  int64_t state_allowance_ = 0, state_choices_ = 0;
  int64_t steps_ = 0, last_taped_ = 0;
  StorageId next_id_ = 0;
  bool step_is_over_ = true, in_backward_ = false;
  std::optional<int64_t> position_;  ///< The latest argument of `reach`.

  std::mutex mutex_;  ///< Guards the members below. Those above need an `ExclusiveAccess`.
  std::condition_variable access_released_;
  std::thread::id owner_;                                ///< The thread that has the access.
  std::vector<std::unique_ptr<BackwardUse>> discarded_;  ///< For `owner_` to remove.
};

}  // namespace tilewright::offload
