#pragma once

#include <compare>
#include <map>

#include "offload/record.h"
#include "offload/store.h"

namespace tilewright::offload {

/// When a storage is next needed, relative to the others: less is sooner.
struct Need {
  int64_t turn = INT64_MAX;
  int64_t place = 0;

  bool foreseen() const { return turn != INT64_MAX; }
  auto operator<=>(const Need&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

struct Ticket;

/// One saved storage.
struct Entry {
  enum class State {
    kInUse,    ///< The program or the running node refers to it too.
    kDirty,    ///< Idle, and only in memory.
    kWriting,  ///< Idle, and on its way out.
    kClean,    ///< Idle, and in both places, or on its way in.
    kStored,   ///< Only in the store.
    kStuck,    ///< Idle, and could not be written.
  };

  /// What to do with it while it is idle.
  struct Advice {
    Need need;
    bool leave = false;      ///< Whether it goes even if there is room.
    bool scheduled = false;  ///< Whether `reload` is a position in a schedule, not a tick.
    int64_t reload = 0;      ///< It is not prefetched before this.
  };

  Serial serial;
  int64_t bytes;
  Stream stream;                     ///< The one that its memory belongs to.
  std::shared_ptr<Storage> storage;  ///< Null while it is stored.
  std::unique_ptr<Copy> copy;        ///< Second, so that it is cancelled before the memory goes.

  State state = State::kInUse;
  Advice advice;
  bool counted = false;                ///< Against the budget.
  bool reading = false;                ///< A read has been started and not finished.
  bool lent = false;                   ///< In use by backward, rather than by the program.
  int age = 0;                         ///< How many times in a row it has been found in use.
  std::map<int64_t, Ticket*> tickets;  ///< By number.
};

}  // namespace tilewright::offload
