#pragma once

#include <compare>
#include <map>

#include "offload/record.h"
#include "offload/store.h"
#include "offload/tape.h"

namespace tilewright::offload {

/// When backward will next load a storage. A smaller value is sooner. Only the order has meaning.
struct NextUse {
  int64_t coarse = INT64_MAX;  ///< A `ForwardPass::order`, or the tick that a forecast gives.
  int64_t fine = 0;            ///< Orders the uses within one forward pass.

  bool is_expected() const { return coarse != INT64_MAX; }
  auto operator<=>(const NextUse&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

/// What to do with an idle storage, if the budget allows.
struct ResidencyHint {
  NextUse next_use;
  bool evict = false;          ///< Whether the storage leaves memory even if there is room.
  bool from_schedule = false;  ///< Whether `reload_at` is a pipeline position, and not a tick.
  int64_t reload_at = 0;       ///< The storage is not prefetched before this.
  bool recompute = false;      ///< Whether it should leave by being dropped, and not written.
};

struct BackwardUse;

/// One saved storage. It is "idle" when nothing but the offloader refers to it.
struct StorageEntry {
  enum class State {
    kInUse,        ///< The program or the running backward node refers to the storage too.
    kDirty,        ///< Idle, and only in memory.
    kWriting,      ///< Idle, and being written to the store.
    kClean,        ///< Idle, and both in memory and in the store. A read may still be running.
    kStored,       ///< Only in the store.
    kWriteFailed,  ///< Idle, and only in memory, where it must stay.
    kDropped,      ///< Nowhere: its recipe will make it again.
    kBorrowed,     ///< In memory, where a recipe is reading it.
  };

  StorageId id;
  int64_t bytes;
  Stream stream;                     ///< The stream that the storage's memory belongs to.
  std::shared_ptr<Storage> storage;  ///< Null in the states `kStored` and `kDropped`.
  std::unique_ptr<StoredCopy> copy;  ///< After `storage`, so that a transfer is cancelled first.

  State state = State::kInUse;
  ResidencyHint hint;
  bool counted = false;                  ///< Whether `bytes` counts against the budget.
  bool reading = false;                  ///< Whether a read has been started and not finished.
  bool used_by_backward = false;         ///< Whether backward, and not the program, is the user.
  int polls_in_use = 0;                  ///< How many polls have found it in use since its save.
  std::map<int64_t, BackwardUse*> uses;  ///< One for each save of the storage, by its number.

  Origin origin;                       ///< It has no tape once the storage may not be dropped.
  std::optional<Recipe> recipe;        ///< Looked for when the storage first becomes idle.
  std::vector<StorageEntry*> sources;  ///< While it is dropped, those of `recipe`, in order.
  int dependents = 0;                  ///< How many dropped storages have it as a source.
  int64_t segment_bytes = 0;           ///< What comes into memory with it, while it is dropped.
};

}  // namespace tilewright::offload
