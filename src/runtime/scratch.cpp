#include "runtime/scratch.h"

#include <new>

namespace tilewright::runtime {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kMostKept = int64_t{16} << 20;  // in one slot, between launches

}  // namespace

Scratch::Pool& Scratch::idle_pool() {
  thread_local Pool pool;
  return pool;
}

// Taking the pool, rather than pointing at it, lets a signal handler launch a kernel too.
Scratch::Scratch(int slots) {
  if (slots == 0) return;
  std::swap(pool_, idle_pool());
  if (std::ssize(pool_.slots) < slots) {
    pool_.slots.resize(slots);
    pool_.owners.resize(slots);
  }
}

Scratch::~Scratch() {
  if (pool_.slots.empty()) return;
  for (size_t slot = 0; slot < pool_.slots.size(); ++slot) {
    if (pool_.slots[slot].bytes <= kMostKept) continue;
    pool_.slots[slot] = {};
    pool_.owners[slot].reset();
  }
  std::swap(pool_, idle_pool());
}

bool Scratch::grow(int slot, int64_t bytes) {
  pool_.slots[slot] = {};
  pool_.owners[slot].reset();
  if (bytes > ir::kMaxExtent) return false;
  const int64_t capacity = bytes + std::min(bytes / 2, kMostKept) + kPage;
  pool_.owners[slot].reset(new (std::nothrow) char[capacity + kPage]);
  char* start = pool_.owners[slot].get();
  if (!start) return false;
  // Slots start on different cache lines of a page, or equal offsets in them would collide.
  const uintptr_t wanted = static_cast<uintptr_t>(slot) * 11 * 64;
  pool_.slots[slot] = {start + (wanted - reinterpret_cast<uintptr_t>(start)) % kPage, capacity};
  return true;
}

}  // namespace tilewright::runtime
