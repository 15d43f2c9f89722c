#include "offload/residency.h"

#include <algorithm>

#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// A storage that the program holds through this many saves and loads is taken to be its own.
constexpr int kLongHeld = 32;

/// A poll looks at this many of the newest storages in use, and takes the others in turn.
constexpr size_t kNewestPolled = 48, kOthersPolled = 16;

/// Writing ahead keeps this many of the largest storages, or half the budget, ready to go.
constexpr int64_t kWrittenAhead = 8;

template <class Shelf>
Entry* last_needed(const Shelf& shelf) {
  return shelf.empty() ? nullptr : *shelf.rbegin();
}

/// Whether `entry` exists, and is needed after `other` if that does.
bool outlasts(const Entry* entry, const Entry* other) {
  return entry && (!other || entry->advice.need > other->advice.need);
}

void erase_from_back(std::deque<Entry*>& entries, const Entry* entry) {
  entries.erase(std::prev(std::find(entries.rbegin(), entries.rend(), entry).base()));
}

}  // namespace

Residency::Shelf* Residency::shelf_of(State state) {
  switch (state) {
    case State::kDirty: return &dirty_;
    case State::kClean: return &clean_;
    case State::kStored: return &stored_;
    default: return nullptr;
  }
}

void Residency::unplace(Entry& entry) {
  if (Shelf* const shelf = shelf_of(entry.state)) shelf->erase(&entry);
  if (entry.state == State::kInUse) erase_from_back(in_use_, &entry);
  if (entry.state == State::kClean) clean_bytes_ -= entry.bytes;
  if (entry.state == State::kWriting) {
    erase_from_back(writing_, &entry);
    writing_bytes_ -= entry.bytes;
  }
}

void Residency::place(Entry& entry, State state) {
  unplace(entry);
  entry.state = state;
  if (Shelf* const shelf = shelf_of(state)) shelf->insert(&entry);
  if (state == State::kInUse) in_use_.push_back(&entry);
  if (state == State::kClean) clean_bytes_ += entry.bytes;
  if (state == State::kWriting) {
    writing_.push_back(&entry);
    writing_bytes_ += entry.bytes;
  }
}

void Residency::count(Entry& entry, bool counted) {
  if (std::exchange(entry.counted, counted) == counted) return;
  resident_ += counted ? entry.bytes : -entry.bytes;
  if (counted) record_.level(resident_);
}

Entry* Residency::find(const Storage& storage) const {
  const auto found = by_identity_.find(storage.identity());
  return found == by_identity_.end() ? nullptr : found->second;
}

Entry& Residency::add(Serial serial, std::shared_ptr<Storage> storage) {
  const int64_t bytes = std::ssize(storage->bytes());
  Entry& entry = entries_[serial] = {serial, bytes, stream_, std::move(storage)};
  by_identity_[entry.storage->identity()] = &entry;
  in_use_.push_back(&entry);
  return entry;
}

void Residency::remove(Entry& entry) {
  unplace(entry);
  entry.copy.reset();
  let_go(entry);
  record_.free(entry.serial);
  entries_.erase(Serial{entry.serial});
}

void Residency::let_go(Entry& entry) {
  if (entry.storage) by_identity_.erase(entry.storage->identity());
  entry.storage.reset();
  count(entry, false);
}

void Residency::poll(bool thorough, const Entry* wanted) {
  while (!writing_.empty() && writing_.front()->copy->done()) {
    Entry& entry = *writing_.front();
    if (finish_write(entry)) follow_advice(entry);
  }

  const size_t size = in_use_.size();
  const size_t others = thorough ? 0 : size - std::min(size, kNewestPolled);
  const size_t in_turn = std::min(others, kOthersPolled);
  std::rotate(in_use_.begin(), in_use_.begin() + in_turn, in_use_.begin() + others);
  std::vector<Entry*> returning;  // they come last, when all that could make room for them is known
  for (Entry* const entry : std::vector(in_use_.begin() + (others - in_turn), in_use_.end())) {
    if (entry == wanted || entry->storage->shared()) {
      if (!entry->lent && ++entry->age >= kLongHeld) set_aside(*entry);
    } else if (entry->counted && entry->bytes == std::ssize(entry->storage->bytes())) {
      become_idle(*entry);
    } else {
      returning.push_back(entry);
    }
  }
  for (Entry* const entry : returning) {
    recount(*entry);
    become_idle(*entry);
  }
  make_room(0);
  record_.level(resident_);
}

/// For a storage that the program had kept for itself, or has resized.
void Residency::recount(Entry& entry) {
  set_aside(entry);
  const int64_t bytes = std::ssize(entry.storage->bytes());
  if (std::exchange(entry.bytes, bytes) != bytes) entry.copy.reset();
  make_room(bytes);
  if (!fits(bytes)) set_aside_shared(false);
  count(entry, true);
  record_.count(entry.serial);
}

void Residency::become_idle(Entry& entry) {
  largest_ = std::max(largest_, entry.bytes);
  record_.idle(entry.serial);
  entry.lent = false;
  entry.advice = adviser_.advise(entry);
  place(entry, entry.copy ? State::kClean : State::kDirty);
  follow_advice(entry);
  make_room(0);
}

void Residency::follow_advice(Entry& entry) {
  if (!entry.advice.leave || adviser_.is_due(entry.advice)) return;
  if (entry.state == State::kDirty) return start_write(entry);
  if (entry.state == State::kClean && !entry.reading) drop(entry);
}

void Residency::admit(Entry& entry) {
  make_room(entry.bytes);
  if (!fits(entry.bytes)) set_aside_shared();
  if (!fits(entry.bytes)) return record_.set_aside(entry.serial);
  count(entry, true);
  record_.count(entry.serial);
}

void Residency::renumber(Entry& entry, Serial serial) {
  count(entry, false);
  auto node = entries_.extract(entry.serial);
  node.key() = entry.serial = serial;
  entries_.insert(std::move(node));
}

void Residency::recall(Entry& entry) {
  entry.age = 0;
  entry.lent = false;
  place(entry, State::kInUse);
  entry.copy.reset();  // it may have been changed since it was written
}

void Residency::set_aside(Entry& entry) {
  if (entry.counted) record_.set_aside(entry.serial);
  count(entry, false);
}

void Residency::set_aside_shared(bool even_lent) {
  for (auto entry = in_use_.rbegin(); entry != in_use_.rend() && resident_ > 0; ++entry) {
    if (even_lent || !(*entry)->lent) set_aside(**entry);
  }
}

void Residency::make_room(int64_t bytes) {
  while (!fits(bytes)) {
    Entry* const clean = last_needed(clean_);
    Entry* const dirty = last_needed(dirty_);
    Entry* const writing = writing_.empty() ? nullptr : writing_.front();
    if (outlasts(clean, dirty) && outlasts(clean, writing)) {
      drop(*clean);
    } else if (writing) {
      if (finish_write(*writing)) drop(*writing);
    } else if (dirty) {
      start_write(*dirty);
    } else {
      return;
    }
    overflowed_ = true;
  }
}

void Residency::write_ahead() {
  const int64_t wanted = std::min(budget_ / 2, kWrittenAhead * largest_);
  while (!dirty_.empty() && !fits(wanted - writing_bytes_ - clean_bytes_)) {
    start_write(*last_needed(dirty_));
  }
}

void Residency::await_offload(int64_t reload_at) {
  const auto is_awaited = [&](const Entry* entry) {
    return entry->advice.scheduled && entry->advice.reload == reload_at;
  };
  while (std::any_of(writing_.begin(), writing_.end(), is_awaited)) {
    if (Entry& entry = *writing_.front(); finish_write(entry)) follow_advice(entry);
  }
}

void Residency::start_write(Entry& entry) {
  const std::span<const std::byte> bytes = entry.storage->bytes();
  record_.start_write(entry.serial, entry.bytes);
  try {
    entry.copy = store_.write(bytes, entry.stream);
    place(entry, State::kWriting);
  } catch (const Error& error) {
    give_up_write(entry, error.what());
  }
}

bool Residency::finish_write(Entry& entry) {
  try {
    finish(entry, Act::kSave, entry.stream);
  } catch (const Error& error) {
    give_up_write(entry, error.what());
    return false;
  }
  place(entry, State::kClean);
  return true;
}

void Residency::give_up_write(Entry& entry, const std::string& reason) {
  place(entry, State::kStuck);
  entry.copy.reset();
  record_.cancel_write(entry.serial, entry.bytes);
  if (!std::exchange(has_warned_, true)) warning_ = reason;
}

void Residency::finish(Entry& entry, Act act, Stream stream) {
  const Moment began = entry.copy->done() ? nullptr : store_.now(stream);
  Interval transfer = entry.copy->finish(stream);
  if (began) record_.add_wait(act, {began, store_.now(stream)});
  record_.add_transfer(act, entry.serial, entry.bytes, std::move(transfer));
}

void Residency::drop(Entry& entry) {
  if (entry.reading) {
    try {
      finish_read(entry);
    } catch (const Error&) {
      return;  // it is stored again, and the load that needs it will find out
    }
  }
  place(entry, State::kStored);
  let_go(entry);
}

void Residency::start_read(Entry& entry, bool prefetch) {
  entry.storage = entry.copy->read(stream_);
  entry.stream = stream_;
  entry.reading = true;
  by_identity_[entry.storage->identity()] = &entry;
  place(entry, State::kClean);
  count(entry, true);
  record_.start_read(entry.bytes, prefetch);
}

void Residency::finish_read(Entry& entry) {
  entry.reading = false;
  try {
    finish(entry, Act::kLoad, entry.stream);
  } catch (const Error&) {
    place(entry, State::kStored);
    let_go(entry);
    throw;
  }
}

void Residency::lend(Entry& entry) {
  if (entry.state == State::kWriting) {
    entry.copy.reset();
    record_.cancel_write(entry.serial, entry.bytes);
  }
  if (entry.state != State::kStored) place(entry, State::kInUse);
  entry.lent = true;
}

void Residency::request(Entry& entry) {
  if (entry.state != State::kStored) return;
  make_room(entry.bytes);
  start_read(entry, false);
  place(entry, State::kInUse);
}

void Residency::await(Entry& entry) {
  if (entry.reading) finish_read(entry);
  if (entry.copy && stream_ != entry.stream) entry.copy->finish(stream_);
}

void Residency::prefetch(bool insist) {
  while (!stored_.empty() && adviser_.is_due((*stored_.begin())->advice)) {
    Entry& entry = **stored_.begin();
    while (!fits(entry.bytes) && outlasts(last_needed(clean_), &entry) &&
           !last_needed(clean_)->reading) {
      drop(*last_needed(clean_));
    }
    while (insist && !fits(entry.bytes) && !writing_.empty() &&
           outlasts(writing_.front(), &entry)) {
      if (Entry& written = *writing_.front(); finish_write(written)) drop(written);
    }
    if (fits(entry.bytes)) {
      start_read(entry, true);
      continue;
    }
    while (!insist && !fits(entry.bytes - writing_bytes_) &&
           outlasts(last_needed(dirty_), &entry)) {
      start_write(*last_needed(dirty_));
    }
    return;
  }
}

void Residency::reconsider(Entry& entry) {
  if (entry.state == State::kInUse) return;
  Shelf* const shelf = shelf_of(entry.state);
  if (shelf) shelf->erase(&entry);
  entry.advice = adviser_.advise(entry);
  if (shelf) shelf->insert(&entry);
}

void Residency::reconsider_all() {
  for (auto& [serial, entry] : entries_) reconsider(entry);
}

}  // namespace tilewright::offload
