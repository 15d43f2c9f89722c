#include "offload/residency.h"

#include <algorithm>

#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A storage that is still in use after this many polls is assumed to be kept by the program.
constexpr int kPollsUntilExempt = 32;

/// A poll checks the newest storages in use, and some of the others in round-robin order.
constexpr size_t kNewestPolled = 48, kOthersPolled = 16;

/// `write_ahead` prepares room for this many of the largest storages, or for half the budget.
constexpr int64_t kWrittenAhead = 8;

StorageEntry* used_last(const auto& entries) {
  return entries.empty() ? nullptr : entries.victim();
}

/// Whether `entry` is next used after `other`. A null entry counts as used before all others.
bool is_used_after(const StorageEntry* entry, const StorageEntry* other) {
  return entry && (!other || entry->hint.next_use > other->hint.next_use);
}

void erase_from_back(std::deque<StorageEntry*>& entries, const StorageEntry* entry) {
  entries.erase(std::prev(std::find(entries.rbegin(), entries.rend(), entry).base()));
}

}  // namespace

Residency::ByNextUse* Residency::set_for(State state) {
  switch (state) {
    case State::kDirty: return &dirty_;
    case State::kClean: return &clean_;
    case State::kStored: return &stored_;
    default: return nullptr;
  }
}

void Residency::add_to_totals(const StorageEntry& entry, int sign) {
  const State state = entry.state;
  if (state == State::kInUse || state == State::kBorrowed) return;
  const bool is_absent = state == State::kStored || state == State::kDropped;
  (is_absent ? absent_bytes_ : idle_bytes_) += sign * entry.bytes;
  if (state == State::kClean) clean_bytes_ += sign * entry.bytes;
  if (state == State::kWriting) writing_bytes_ += sign * entry.bytes;
}

void Residency::unlink(StorageEntry& entry) {
  if (ByNextUse* const entries = set_for(entry.state)) entries->erase(&entry);
  if (entry.state == State::kInUse) erase_from_back(in_use_, &entry);
  if (entry.state == State::kWriting) erase_from_back(writing_, &entry);
  add_to_totals(entry, -1);
}

void Residency::set_state(StorageEntry& entry, State state) {
  unlink(entry);
  entry.state = state;
  if (ByNextUse* const entries = set_for(state)) entries->insert(&entry);
  if (state == State::kInUse) in_use_.push_back(&entry);
  if (state == State::kWriting) writing_.push_back(&entry);
  add_to_totals(entry, 1);
}

void Residency::set_counted(StorageEntry& entry, bool counted) {
  if (std::exchange(entry.counted, counted) == counted) return;
  resident_ += counted ? entry.bytes : -entry.bytes;
  if (counted) record_.note_resident(resident_);
}

StorageEntry* Residency::find(const Storage& storage) const {
  const auto found = by_identity_.find(storage.identity());
  return found == by_identity_.end() ? nullptr : found->second;
}

StorageEntry* Residency::find(StorageId id) {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second;
}

StorageEntry& Residency::add(StorageId id, std::shared_ptr<Storage> storage) {
  const int64_t bytes = std::ssize(storage->bytes());
  StorageEntry& entry = entries_[id] = {id, bytes, stream_, std::move(storage)};
  by_identity_[entry.storage->identity()] = &entry;
  in_use_.push_back(&entry);
  return entry;
}

void Residency::remove(StorageEntry& entry) {
  unlink(entry);
  entry.copy.reset();
  release_memory(entry);
  record_.note_freed(entry.id);
  entries_.erase(StorageId{entry.id});
}

void Residency::release_memory(StorageEntry& entry) {
  if (entry.storage) by_identity_.erase(entry.storage->identity());
  entry.storage.reset();
  set_counted(entry, false);
}

void Residency::poll(bool thorough, const StorageEntry* wanted) {
  while (!writing_.empty() && writing_.front()->copy->done()) {
    if (StorageEntry* const written = finish_oldest_write()) follow_hint(*written);
  }

  const size_t size = in_use_.size();
  const size_t others = thorough ? 0 : size - std::min(size, kNewestPolled);
  const size_t rotated = std::min(others, kOthersPolled);
  std::rotate(in_use_.begin(), in_use_.begin() + rotated, in_use_.begin() + others);
  std::vector<StorageEntry*> to_recount;  // handled last, so that any idle storage can make room
  for (StorageEntry* const entry :
       std::vector(in_use_.begin() + (others - rotated), in_use_.end())) {
    if (entry == wanted || entry->storage->shared()) {
      if (!entry->used_by_backward && ++entry->polls_in_use >= kPollsUntilExempt) exempt(*entry);
    } else if (entry->counted && entry->bytes == std::ssize(entry->storage->bytes())) {
      become_idle(*entry);
    } else {
      to_recount.push_back(entry);
    }
  }
  for (StorageEntry* const entry : to_recount) {
    recount(*entry);
    become_idle(*entry);
  }
  make_room(0);
  record_.note_resident(resident_);
}

/// Counts a storage again, after it was exempt or the program has resized it.
void Residency::recount(StorageEntry& entry) {
  exempt(entry);
  const int64_t bytes = std::ssize(entry.storage->bytes());
  if (std::exchange(entry.bytes, bytes) != bytes) entry.copy.reset();
  make_room(bytes);
  if (!fits(bytes)) exempt_in_use(false);
  set_counted(entry, true);
  record_.note_counted(entry.id);
}

void Residency::become_idle(StorageEntry& entry) {
  largest_storage_ = std::max(largest_storage_, entry.bytes);
  record_.note_idle(entry.id);
  policy_.note_idle(entry);
  entry.used_by_backward = false;
  entry.hint = policy_.hint_for(entry);
  set_state(entry, entry.copy ? State::kClean : State::kDirty);
  follow_hint(entry);
  make_room(0);
}

void Residency::follow_hint(StorageEntry& entry) {
  if (!entry.hint.evict || policy_.is_reload_due(entry.hint)) return;
  if (entry.state == State::kDirty) return drop_or_write(entry);
  if (entry.state == State::kClean && !entry.reading) evict(entry);
}

void Residency::admit(StorageEntry& entry) {
  make_room(entry.bytes);
  if (!fits(entry.bytes)) exempt_in_use();
  if (!fits(entry.bytes)) return record_.note_exempt(entry.id);
  set_counted(entry, true);
  record_.note_counted(entry.id);
}

void Residency::renumber(StorageEntry& entry, StorageId id) {
  set_counted(entry, false);
  auto node = entries_.extract(entry.id);
  node.key() = entry.id = id;
  entries_.insert(std::move(node));
}

void Residency::save_again(StorageEntry& entry) {
  entry.polls_in_use = 0;
  entry.used_by_backward = false;
  set_state(entry, State::kInUse);
  entry.copy.reset();  // the storage may have changed since it was written
}

void Residency::exempt(StorageEntry& entry) {
  if (entry.counted) record_.note_exempt(entry.id);
  set_counted(entry, false);
}

void Residency::exempt_in_use(bool even_by_backward) {
  for (auto entry = in_use_.rbegin(); entry != in_use_.rend() && resident_ > 0; ++entry) {
    if (even_by_backward || !(*entry)->used_by_backward) exempt(**entry);
  }
}

void Residency::make_room(int64_t bytes) {
  while (!fits(bytes)) {
    StorageEntry* const clean = used_last(clean_);
    StorageEntry* const dirty = used_last(dirty_);
    StorageEntry* const writing = writing_.empty() ? nullptr : writing_.front();
    if (is_used_after(clean, dirty) && is_used_after(clean, writing)) {
      evict(*clean);
    } else if (writing) {
      if (finish_oldest_write()) evict(*writing);
    } else if (dirty) {
      drop_or_write(*dirty);
    } else {
      return;
    }
    overflowed_ = true;
  }
}

void Residency::write_ahead() {
  const int64_t wanted = std::min(budget_ / 2, kWrittenAhead * largest_storage_);
  while (!dirty_.empty() && !fits(wanted - writing_bytes_ - clean_bytes_)) {
    drop_or_write(*used_last(dirty_));
  }
}

void Residency::await_offload(int64_t reload_at) {
  const auto is_awaited = [&](const StorageEntry* entry) {
    return entry->hint.from_schedule && entry->hint.reload_at == reload_at;
  };
  while (std::any_of(writing_.begin(), writing_.end(), is_awaited)) {
    if (StorageEntry* const written = finish_oldest_write()) follow_hint(*written);
  }
}

bool Residency::try_drop(StorageEntry& entry) {
  if (!policy_.try_drop(entry)) return false;
  set_state(entry, State::kDropped);
  release_memory(entry);
  return true;
}

void Residency::drop_or_write(StorageEntry& entry) {
  if (try_drop(entry)) return;
  const std::span<const std::byte> bytes = entry.storage->bytes();
  record_.start_write(entry.id, entry.bytes);
  try {
    entry.copy = store_.write(bytes, entry.stream);
    set_state(entry, State::kWriting);
  } catch (const Error& error) {
    give_up_write(entry, error.what());
  }
}

/// Returns the entry that was written, or null if the write has failed.
StorageEntry* Residency::finish_oldest_write() {
  StorageEntry& entry = *writing_.front();
  try {
    finish_transfer(entry, TransferKind::kWrite);
  } catch (const Error& error) {
    give_up_write(entry, error.what());
    return nullptr;
  }
  set_state(entry, State::kClean);
  return &entry;
}

void Residency::give_up_write(StorageEntry& entry, const std::string& reason) {
  set_state(entry, State::kWriteFailed);
  cancel_write(entry);
  record_.note_failed_write();
  if (!std::exchange(has_warned_, true)) warning_ = reason;
  try_drop(entry);
}

void Residency::cancel_write(StorageEntry& entry) {
  entry.copy.reset();
  record_.cancel_write(entry.id, entry.bytes);
}

void Residency::finish_transfer(StorageEntry& entry, TransferKind kind) {
  const Timestamp began = entry.copy->done() ? nullptr : store_.now(entry.stream);
  TimeInterval transfer = entry.copy->finish(entry.stream);
  if (began) record_.add_wait(kind, {began, store_.now(entry.stream)});
  record_.add_transfer(kind, entry.id, entry.bytes, std::move(transfer));
}

void Residency::evict(StorageEntry& entry) {
  if (entry.reading) {
    try {
      finish_read(entry);
    } catch (const Error&) {
      return;  // the entry is `kStored` again, and a load will retry and report the error
    }
  }
  set_state(entry, State::kStored);
  release_memory(entry);
}

void Residency::start_read(StorageEntry& entry, bool prefetch) {
  policy_.before_allocating(entry.bytes);
  entry.storage = entry.copy->read(stream_);
  entry.stream = stream_;
  entry.reading = true;
  by_identity_[entry.storage->identity()] = &entry;
  set_state(entry, State::kClean);
  set_counted(entry, true);
  record_.start_read(entry.bytes, prefetch);
}

void Residency::finish_read(StorageEntry& entry) {
  entry.reading = false;
  try {
    finish_transfer(entry, TransferKind::kRead);
  } catch (const Error&) {
    set_state(entry, State::kStored);
    release_memory(entry);
    throw;
  }
}

void Residency::hold_for_backward(StorageEntry& entry) {
  if (entry.state == State::kWriting) cancel_write(entry);
  if (entry.storage) set_state(entry, State::kInUse);
  entry.used_by_backward = true;
}

void Residency::borrow(std::span<StorageEntry* const> sources) {
  for (StorageEntry* const source : sources) {
    if (source->state == State::kWriting) cancel_write(*source);
    if (source->storage && source->state != State::kInUse) set_state(*source, State::kBorrowed);
  }
  for (StorageEntry* const source : sources) {
    if (source->state != State::kStored) continue;
    make_room(source->bytes);
    start_read(*source, false);
    set_state(*source, State::kBorrowed);
  }
  for (StorageEntry* const source : sources) await_read(*source);
}

void Residency::give_back(std::span<StorageEntry* const> sources) {
  for (StorageEntry* const source : sources) {
    if (source->state != State::kBorrowed) continue;
    source->hint = policy_.hint_for(*source);
    set_state(*source, source->copy ? State::kClean : State::kDirty);
  }
}

void Residency::restore(StorageEntry& entry, std::shared_ptr<Storage> storage) {
  entry.storage = std::move(storage);
  entry.stream = stream_;
  by_identity_[entry.storage->identity()] = &entry;
  entry.hint = policy_.hint_for(entry);
  set_state(entry, State::kDirty);
  set_counted(entry, true);
}

void Residency::read_if_stored(StorageEntry& entry) {
  if (entry.state != State::kStored) return;
  make_room(entry.bytes);
  start_read(entry, false);
  set_state(entry, State::kInUse);
}

void Residency::await_read(StorageEntry& entry) {
  if (entry.reading) finish_read(entry);
  if (entry.copy && stream_ != entry.stream) entry.copy->finish(stream_);
}

void Residency::prefetch(bool wait_for_writes) {
  while (!stored_.empty() && policy_.is_reload_due(stored_.needed_first()->hint)) {
    StorageEntry& entry = *stored_.needed_first();
    while (!fits(entry.bytes) && is_used_after(used_last(clean_), &entry) &&
           !used_last(clean_)->reading) {
      evict(*used_last(clean_));
    }
    while (wait_for_writes && !fits(entry.bytes) && !writing_.empty() &&
           is_used_after(writing_.front(), &entry)) {
      if (StorageEntry* const written = finish_oldest_write()) evict(*written);
    }
    if (fits(entry.bytes)) {
      start_read(entry, true);
      continue;
    }
    while (!wait_for_writes && !fits(entry.bytes - writing_bytes_) &&
           is_used_after(used_last(dirty_), &entry)) {
      drop_or_write(*used_last(dirty_));
    }
    return;
  }
}

void Residency::update_hint(StorageEntry& entry) {
  if (entry.state == State::kInUse) return;
  ByNextUse* const entries = set_for(entry.state);
  if (entries) entries->erase(&entry);
  entry.hint = policy_.hint_for(entry);
  if (entries) entries->insert(&entry);
}

void Residency::update_all_hints() {
  for (auto& [id, entry] : entries_) update_hint(entry);
}

}  // namespace tilewright::offload
