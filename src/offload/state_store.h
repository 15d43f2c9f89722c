#pragma once

#include <sys/types.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "offload/gauge.h"
#include "offload/store.h"

namespace tilewright::offload {

/// The memory that an optimizer's step takes for one parameter, in bytes.
struct ParameterCost {
  int64_t state;
  int64_t workspace;  ///< Only while the parameter is being updated.
};

/// How to run an optimizer's step within a cap.
struct StepParts {
  std::vector<size_t> ends;  ///< Each part is the parameters up to one of these indices.
  std::vector<bool> stays;   ///< By parameter: whether its state stays in memory afterwards.
};

/// `room` is for state and workspace during the step, and `allowance` for the state that stays.
StepParts divide_step(std::span<const ParameterCost> parameters, int64_t room, int64_t allowance);

/// Keeps optimizer state in a `Store` between steps. Only one thread at a time may use it.
///
/// Memory is freed only once its write has succeeded, and a copy only when its item is, so no
/// failure loses a byte.
class StateStore : public std::enable_shared_from_this<StateStore> {
 public:
  /// One storage, which is in memory, in the store, or in both.
  class Item : public std::enable_shared_from_this<Item> {
   public:
    Item(std::shared_ptr<StateStore> owner, std::shared_ptr<Storage> storage);
    Item(const Item&) = delete;
    ~Item();

   private:
    friend class StateStore;

    std::shared_ptr<StateStore> owner_;
    int64_t bytes_;
    std::shared_ptr<Storage> storage_;
    std::unique_ptr<StoredCopy>
        copy_;  ///< After `storage_`, so that a transfer is cancelled first.
    bool is_reading_ = false;
  };

  using Items = std::span<const std::shared_ptr<Item>>;

  /// In a forked child the store is never destroyed, since its file is the parent's.
  static std::shared_ptr<StateStore> create(int64_t cap, std::shared_ptr<MemoryGauge> gauge,
                                            std::unique_ptr<Store> store);

  /// Starts to write an item out. One whose storage the program also refers to stays.
  void move_out(Item& item, Stream stream);

  /// Makes room for `needed` and `workspace`, and starts to read those. Then it starts to read
  /// `upcoming`, as far as there is room.
  void prefetch(Items needed, int64_t workspace, Items upcoming, Stream stream);

  /// Throws an Error if the item cannot be read. It can then be tried again.
  std::shared_ptr<Storage> get(Item& item, Stream stream);

  /// Waits for the writes, and frees their memory.
  void flush(Stream stream);

  /// Returns the error of the first failed write, once.
  std::string take_warning() { return std::exchange(warning_, {}); }

  /// The seconds that the host has waited for transfers since the previous call.
  double take_wait() { return std::exchange(wait_, 0); }

  /// The size of the items that are only in the store.
  int64_t bytes_moved() const { return bytes_moved_; }

 private:
  StateStore(int64_t cap, std::shared_ptr<MemoryGauge> gauge, std::unique_ptr<Store> store);

  bool make_room(int64_t bytes, bool may_wait, Stream stream);
  void start_read(Item& item, Stream stream);
  void finish_oldest_write(Stream stream);
  void await(Item& item, Stream stream);
  void note_failure(const std::string& reason);

  const pid_t process_;
  const int64_t cap_;
  const std::shared_ptr<MemoryGauge> gauge_;
  const std::unique_ptr<Store> store_;
  std::deque<Item*> writing_;  ///< From the oldest write.
  int64_t bytes_moved_ = 0;
  double wait_ = 0;
  bool has_warned_ = false, has_freed_ = true;
  std::string warning_;
};

}  // namespace tilewright::offload
