#include "offload/recomputer.h"

#include <algorithm>

namespace tilewright::offload {
namespace {

bool is_dropped(const StorageEntry* entry) { return entry->state == StorageEntry::State::kDropped; }

}  // namespace

void Recomputer::note_save(StorageEntry& entry, bool is_first, Origin origin) {
  if (origin.tape) origin.tape->set_storage(origin.value, entry.id);
  if (is_first) {
    entry.origin = std::move(origin);
  } else if (origin.tape != entry.origin.tape || origin.value != entry.origin.value) {
    never_drop(entry);
  }
}

void Recomputer::never_drop(StorageEntry& entry) {
  entry.origin = {};
  entry.recipe.reset();
}

void Recomputer::find_recipe(StorageEntry& entry) {
  if (!entry.origin.tape || entry.recipe) return;
  entry.recipe = entry.origin.tape->recipe_for(entry.origin.value);
  if (!entry.recipe) return never_drop(entry);
  record_.add_recipe(entry.id, entry.recipe->cost);
}

bool Recomputer::prepare_drop(StorageEntry& entry, int64_t limit) {
  if (!entry.recipe) return false;
  const RecipeCost& cost = entry.recipe->cost;
  std::vector<StorageEntry*> sources;
  int64_t earlier = 0;
  for (const StorageId id : cost.sources) {
    const StorageEntry* const source = sources.emplace_back(residency_.find(id));
    if (!source) return false;
    earlier = std::max(earlier, is_dropped(source) ? source->segment_bytes : source->bytes);
  }
  if (entry.bytes + earlier + cost.workspace > limit) return false;

  const Timestamp began = store_.now(entry.stream);
  entry.origin.tape->replayer().fingerprint(entry.origin.value, *entry.storage);
  record_.note_dropped(entry.id, {began, store_.now(entry.stream)});
  for (StorageEntry* const source : sources) ++source->dependents;
  if (cost.shared) sharers_.emplace(cost.shared->first, &entry);
  entry.sources = std::move(sources);
  entry.segment_bytes = entry.bytes + earlier;
  return true;
}

void Recomputer::recompute(StorageEntry& wanted, Stream stream) {
  // An entry below the top keeps the one above it alive. Making room may drop further sources.
  for (std::vector<StorageEntry*> pending = {&wanted}; !pending.empty();) {
    StorageEntry& entry = *pending.back();
    const auto missing = std::ranges::find_if(entry.sources, is_dropped);
    if (missing != entry.sources.end()) {
      pending.push_back(*missing);
      continue;
    }
    replay(entry, stream);
    pending.pop_back();
  }
}

/// The entry, and the others that share its costly operation and can be made now.
std::vector<StorageEntry*> Recomputer::with_sharers(StorageEntry& entry) const {
  constexpr size_t kMostAtOnce = 4;
  std::vector<StorageEntry*> entries = {&entry};
  if (!entry.recipe || !entry.recipe->cost.shared) return entries;
  auto [next, end] = sharers_.equal_range(entry.recipe->cost.shared->first);
  for (; next != end && entries.size() < kMostAtOnce; ++next) {
    StorageEntry* const other = next->second;
    const bool is_ready = std::ranges::none_of(other->sources, is_dropped);
    if (other != &entry && is_ready) entries.push_back(other);
  }
  return entries;
}

void Recomputer::replay(StorageEntry& entry, Stream stream) {
  const std::vector<StorageEntry*> entries = with_sharers(entry);
  Program program;
  std::vector<StorageEntry*> sources;
  std::vector<ValueId> values;
  int64_t bytes = 0, workspace = 0;
  for (const StorageEntry* const each : entries) {
    if (!each->recipe) continue;
    program.merge(each->recipe->program);
    sources.insert(sources.end(), each->sources.begin(), each->sources.end());
    values.insert(values.end(), each->recipe->sources.begin(), each->recipe->sources.end());
    bytes += each->bytes;
    workspace = std::max(workspace, each->recipe->cost.workspace);
  }

  Replayer::Storages results;
  try {
    residency_.borrow(sources);
    residency_.make_room(bytes + workspace);
    Replayer::Inputs inputs;
    for (size_t i = 0; i < sources.size(); ++i) inputs.emplace_back(values[i], sources[i]->storage);
    const Timestamp began = store_.now(stream);
    policy_.before_allocating(bytes + workspace);
    results = entry.origin.tape->replayer().replay(program, inputs);
    record_.add_recomputation(entry.id, {began, store_.now(stream)});
  } catch (...) {
    residency_.give_back(sources);
    throw;
  }
  residency_.give_back(sources);

  std::vector<StorageEntry*> unused;
  for (size_t i = 0; i < entries.size(); ++i) {
    release_sources(*entries[i], unused);
    residency_.restore(*entries[i], std::move(results[i]));
  }
  remove_all(std::move(unused));
}

void Recomputer::release_sources(StorageEntry& entry, std::vector<StorageEntry*>& unused) {
  for (StorageEntry* const source : std::exchange(entry.sources, {})) {
    if (--source->dependents == 0 && source->uses.empty()) unused.push_back(source);
  }
  if (is_dropped(&entry) && entry.recipe && entry.recipe->cost.shared) {
    const auto [first, end] = sharers_.equal_range(entry.recipe->cost.shared->first);
    sharers_.erase(
        std::find_if(first, end, [&](const auto& pair) { return pair.second == &entry; }));
  }
  never_drop(entry);
}

void Recomputer::remove(StorageEntry& entry) {
  record_.note_freed(entry.id);
  if (entry.dependents == 0) remove_all({&entry});
}

void Recomputer::remove_all(std::vector<StorageEntry*> unused) {
  while (!unused.empty()) {
    StorageEntry& entry = *unused.back();
    unused.pop_back();
    release_sources(entry, unused);
    residency_.remove(entry);
  }
}

}  // namespace tilewright::offload
