#pragma once

#include <map>

#include "offload/residency.h"

namespace tilewright::offload {

/// Frees saved storages that have a recipe, and makes them again when backward asks.
///
/// A dropped storage keeps the entries of its sources alive, though they may be moved or dropped
/// themselves. A storage is dropped at most once, so making one always comes to an end.
class Recomputer {
 public:
  Recomputer(Residency& residency, Store& store, StepRecord& record, ResidencyPolicy& policy)
      : residency_(residency), store_(store), record_(record), policy_(policy) {}

  /// Notes what a save says of its storage's contents.
  static void note_save(StorageEntry& entry, bool is_first, Origin origin);

  /// From now on the storage, which is in memory, can only be kept or moved.
  static void never_drop(StorageEntry& entry);

  void find_recipe(StorageEntry& entry);

  /// Returns false if a source has gone, or if more than `limit` bytes would return with `entry`.
  bool prepare_drop(StorageEntry& entry, int64_t limit);

  /// Brings a dropped storage back. If this throws, the storage is still dropped.
  void recompute(StorageEntry& wanted, Stream stream);

  /// Removes an entry that autograd has freed, unless a dropped storage is made from it.
  void remove(StorageEntry& entry);

 private:
  std::vector<StorageEntry*> with_sharers(StorageEntry& entry) const;
  void replay(StorageEntry& entry, Stream stream);
  void release_sources(StorageEntry& entry, std::vector<StorageEntry*>& unused);
  void remove_all(std::vector<StorageEntry*> unused);

  Residency& residency_;
  Store& store_;
  StepRecord& record_;
  ResidencyPolicy& policy_;
  std::multimap<RecipeCost::SharedKey, StorageEntry*> sharers_;  ///< Only dropped storages.
};

}  // namespace tilewright::offload
