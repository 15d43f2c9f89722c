#pragma once

#include <deque>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "offload/entry.h"

namespace tilewright::offload {

/// Keeps the storages in memory within the budget, whatever it is advised.
///
/// A storage is written only once nothing else refers to it. Before then the write would free
/// nothing and might be wrong: PyTorch saves some tensors before the kernel that fills them runs.
class Residency {
 public:
  /// What the plan, or the guess, has to say.
  class Adviser {
   public:
    virtual Entry::Advice advise(const Entry& entry) const = 0;
    virtual bool is_due(const Entry::Advice& advice) const = 0;

   protected:
    ~Adviser() = default;
  };

  Residency(int64_t budget, Store& store, Record& record, Adviser& adviser)
      : budget_(budget), store_(store), record_(record), adviser_(adviser) {}

  int64_t budget() const { return budget_; }
  bool empty() const { return entries_.empty(); }

  /// Whether anything has had to leave since `begin_step`.
  bool overflowed() const { return overflowed_; }
  void begin_step() { overflowed_ = false; }

  /// The stream on which the caller is working.
  void set_stream(Stream stream) { stream_ = stream; }

  /// Why the first write that failed did; it is told once.
  std::string take_warning() { return std::exchange(warning_, {}); }

  Entry* find(const Storage& storage) const;
  Entry& add(Serial serial, std::shared_ptr<Storage> storage);
  void remove(Entry& entry);

  /// Looks for storages that have become idle; at all of them if `thorough`, but not at `wanted`.
  void poll(bool thorough = false, const Entry* wanted = nullptr);

  /// Makes room for a storage that has just been added.
  void admit(Entry& entry);

  /// For a storage that is saved again.
  void recall(Entry& entry);

  /// Makes a storage that has been recalled as good as one just added.
  void renumber(Entry& entry, Serial serial);

  /// Stops counting what the program still refers to, since moving that would free nothing.
  void set_aside_shared(bool even_lent = true);

  /// The steps of a load: keep the storage from leaving, start its read if it has, and wait.
  void lend(Entry& entry);
  void request(Entry& entry);
  void await(Entry& entry);

  void reconsider(Entry& entry);
  void reconsider_all();

  /// Starts the writes that the next saves will probably have to wait for.
  void write_ahead();

  /// Finishes the writes of what a schedule reloads at `reload_at`, and those queued before them.
  void await_offload(int64_t reload_at);

  /// Starts the reloads that are due, as far as there is room. If `insist`, it waits for writes.
  void prefetch(bool insist);

 private:
  using State = Entry::State;

  struct Sooner {
    bool operator()(const Entry* a, const Entry* b) const {
      return std::pair(a->advice.need, b->serial) < std::pair(b->advice.need, a->serial);
    }
  };
  using Shelf = std::set<Entry*, Sooner>;

  Shelf* shelf_of(State state);
  void place(Entry& entry, State state);
  void unplace(Entry& entry);
  void count(Entry& entry, bool counted);
  void set_aside(Entry& entry);
  void recount(Entry& entry);
  void become_idle(Entry& entry);
  void follow_advice(Entry& entry);

  bool fits(int64_t bytes) const { return bytes <= budget_ - resident_; }
  void make_room(int64_t bytes);
  void start_write(Entry& entry);
  bool finish_write(Entry& entry);
  void give_up_write(Entry& entry, const std::string& reason);
  void start_read(Entry& entry, bool prefetch);
  void finish_read(Entry& entry);
  void finish(Entry& entry, Act act, Stream stream);
  void drop(Entry& entry);
  void let_go(Entry& entry);

  const int64_t budget_;
  Store& store_;
  Record& record_;
  Adviser& adviser_;
  Stream stream_ = 0;

  std::unordered_map<Serial, Entry> entries_;
  std::unordered_map<uintptr_t, Entry*> by_identity_;  ///< Of the storages in memory.
  std::deque<Entry*> in_use_;                          ///< Those most likely to be idle come last.
  std::deque<Entry*> writing_;                         ///< In the order of their writes.
  Shelf dirty_, clean_, stored_;

  int64_t resident_ = 0, largest_ = 0;
  int64_t writing_bytes_ = 0, clean_bytes_ = 0;
  bool overflowed_ = false, has_warned_ = false;
  std::string warning_;
};

}  // namespace tilewright::offload
