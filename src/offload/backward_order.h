#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "offload/entry.h"

namespace tilewright::offload {

/// The positions in a pipeline's schedule that concern one forward pass.
struct ScheduledBackward {
  int64_t needed_at;                 ///< The position of its backward pass.
  std::optional<int64_t> reload_at;  ///< If set, its storages are evicted even when there is room.
};

/// One forward pass. Its backward is expected to load the saves from the last to the first.
struct ForwardPass {
  int64_t order;  ///< The pass with the lowest order is expected to run its backward first.
  std::optional<ScheduledBackward> scheduled;
  int64_t first_use;                             ///< Its uses are numbered consecutively from this.
  std::map<int64_t, BackwardUse*> pending = {};  ///< The uses that backward has yet to reach.
  std::map<int64_t, BackwardUse*> passed = {};   ///< Those that it has loaded or skipped.
  std::optional<int64_t> last_loaded = {};       ///< The number of the latest use that was loaded.
};

/// One save of a storage, and so one load that backward is expected to make.
struct BackwardUse {
  StorageEntry* entry;
  std::shared_ptr<ForwardPass> forward;
  int64_t number;
};

/// Guesses the order in which backward will load storages, for a step that has no forecast.
///
/// The forward pass whose backward is running comes first, and then the others from the newest to
/// the oldest. A pipeline's schedule overrules that order.
class BackwardOrder {
 public:
  void begin_forward(std::optional<ScheduledBackward> scheduled);

  /// Whether the graph of a recent forward pass is alive, and its backward has not begun.
  bool awaits_backward() const;

  std::unique_ptr<BackwardUse> add_use(StorageEntry& entry);
  static void remove_use(BackwardUse& use);

  /// Returns the entries whose next use may have changed because of this load.
  std::vector<StorageEntry*> note_load(BackwardUse& use);

  /// The hint that follows from the entry's earliest pending use.
  static ResidencyHint hint_for(const StorageEntry& entry);

 private:
  std::shared_ptr<ForwardPass> current_;
  std::vector<std::weak_ptr<ForwardPass>> recent_;
  int64_t lowest_order_ = 0, uses_ = 0;
};

}  // namespace tilewright::offload
