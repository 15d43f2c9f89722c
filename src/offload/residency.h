#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

#include "offload/entry.h"
#include "timeline/eviction.h"

namespace tilewright::offload {

/// Tells `Residency` which storages to move, and when. A wrong answer only costs time.
class ResidencyPolicy {
 public:
  virtual ResidencyHint hint_for(const StorageEntry& entry) const = 0;
  virtual bool is_reload_due(const ResidencyHint& hint) const = 0;

  /// Called when a storage has become idle, before anything is done with it.
  virtual void note_idle(StorageEntry& entry) = 0;

  /// Whether a storage that must leave memory is to be recomputed. If so, it is then freed.
  virtual bool try_drop(StorageEntry& entry) = 0;

  /// Called before a reload takes memory.
  virtual void before_allocating(int64_t bytes) = 0;

 protected:
  ~ResidencyPolicy() = default;
};

/// Keeps the saved storages in memory within the budget, as a write-back cache of a `Store` would.
/// When there is no room, it evicts the storages whose next use is latest.
///
/// A storage is written only once it is idle. Before then the write would free nothing and might be
/// wrong: PyTorch saves some tensors before the kernel that fills them runs. For the same reason, a
/// storage that the program keeps for itself is made exempt from the budget until it is idle.
class Residency {
 public:
  Residency(int64_t budget, Store& store, StepRecord& record, ResidencyPolicy& policy)
      : budget_(budget), store_(store), record_(record), policy_(policy) {}

  int64_t budget() const { return budget_; }
  void set_budget(int64_t budget) { budget_ = budget; }
  bool fits(int64_t bytes) const { return bytes <= budget_ - resident_; }

  /// The bytes that count against the budget, the idle ones among them, and those not in memory.
  int64_t resident_bytes() const { return resident_; }
  int64_t idle_bytes() const { return idle_bytes_; }
  int64_t absent_bytes() const { return absent_bytes_; }
  bool empty() const { return entries_.empty(); }

  /// Whether a lack of room has forced a write or an eviction since `begin_step`.
  bool overflowed() const { return overflowed_; }
  void begin_step() { overflowed_ = false; }

  /// Sets the stream on which the caller is working.
  void set_stream(Stream stream) { stream_ = stream; }

  /// Returns the error of the first failed write, once.
  std::string take_warning() { return std::exchange(warning_, {}); }

  StorageEntry* find(const Storage& storage) const;
  StorageEntry* find(StorageId id);
  StorageEntry& add(StorageId id, std::shared_ptr<Storage> storage);
  void remove(StorageEntry& entry);

  /// Collects finished writes, and looks for storages that have become idle, which nothing
  /// announces. Unless `thorough`, it checks a bounded number. `wanted` is taken to be in use.
  void poll(bool thorough = false, const StorageEntry* wanted = nullptr);

  /// Makes room for a storage that has just been added, and counts it against the budget.
  void admit(StorageEntry& entry);

  /// Marks a known storage as in use, because forward has saved it again.
  void save_again(StorageEntry& entry);

  /// After `save_again`, makes a storage of an earlier step look as if it had just been added.
  void renumber(StorageEntry& entry, StorageId id);

  /// Exempts the storages that are in use from the budget, since moving them would free nothing.
  void exempt_in_use(bool even_by_backward = true);

  /// The stages of a load: keep the storage from being evicted, read it if it was, and wait.
  void hold_for_backward(StorageEntry& entry);
  void read_if_stored(StorageEntry& entry);
  void await_read(StorageEntry& entry);

  /// Keeps the sources of a recipe in memory, and reads those that are not, until `give_back`.
  void borrow(std::span<StorageEntry* const> sources);
  void give_back(std::span<StorageEntry* const> sources);

  /// Takes the storage that has been made for a dropped entry.
  void restore(StorageEntry& entry, std::shared_ptr<Storage> storage);

  /// Evicts until `bytes` more fit, or nothing is left to evict.
  void make_room(int64_t bytes);

  /// Asks the policy for new hints, after its view of the future has changed.
  void update_hint(StorageEntry& entry);
  void update_all_hints();

  /// Starts the writes that the next saves would probably have to wait for.
  void write_ahead();

  /// Finishes the writes of the storages that a pipeline reloads at `reload_at`, and earlier ones.
  void await_offload(int64_t reload_at);

  /// Starts the reloads that are due, as far as there is room.
  void prefetch(bool wait_for_writes);

 private:
  using State = StorageEntry::State;

  struct UsedSooner {
    bool operator()(const StorageEntry* a, const StorageEntry* b) const {
      return std::pair(a->hint.next_use, b->id) < std::pair(b->hint.next_use, a->id);
    }
  };
  using ByNextUse = timeline::EvictionOrder<StorageEntry*, UsedSooner>;

  ByNextUse* set_for(State state);
  void set_state(StorageEntry& entry, State state);
  void unlink(StorageEntry& entry);
  void set_counted(StorageEntry& entry, bool counted);
  void exempt(StorageEntry& entry);
  void recount(StorageEntry& entry);
  void become_idle(StorageEntry& entry);
  void follow_hint(StorageEntry& entry);

  void add_to_totals(const StorageEntry& entry, int sign);
  bool try_drop(StorageEntry& entry);
  void drop_or_write(StorageEntry& entry);
  void cancel_write(StorageEntry& entry);
  StorageEntry* finish_oldest_write();
  void give_up_write(StorageEntry& entry, const std::string& reason);
  void start_read(StorageEntry& entry, bool prefetch);
  void finish_read(StorageEntry& entry);
  void finish_transfer(StorageEntry& entry, TransferKind kind);
  void evict(StorageEntry& entry);
  void release_memory(StorageEntry& entry);

  int64_t budget_;
  Store& store_;
  StepRecord& record_;
  ResidencyPolicy& policy_;
  Stream stream_ = 0;

  std::unordered_map<StorageId, StorageEntry> entries_;
  std::unordered_map<uintptr_t, StorageEntry*> by_identity_;  ///< Only the storages in memory.
  std::deque<StorageEntry*> in_use_;   ///< The storages most likely to be idle come last.
  std::deque<StorageEntry*> writing_;  ///< From the oldest write.
  ByNextUse dirty_, clean_, stored_;

  int64_t resident_ = 0;  ///< The bytes that count against the budget.
  int64_t idle_bytes_ = 0, absent_bytes_ = 0;
  int64_t writing_bytes_ = 0, clean_bytes_ = 0, largest_storage_ = 0;
  bool overflowed_ = false, has_warned_ = false;
  std::string warning_;
};

}  // namespace tilewright::offload
