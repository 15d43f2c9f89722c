#include "runtime/scratch.h"

#include <sys/mman.h>

#include <new>

namespace tilewright::runtime {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kMostKept = int64_t{16} << 20;  // in one slot, between launches

}  // namespace

void ask_for_huge_pages([[maybe_unused]] intptr_t begin, [[maybe_unused]] intptr_t end) {
#ifdef MADV_HUGEPAGE
  constexpr intptr_t kHugePage = 2 << 20;
  if (end - begin < 2 * kHugePage) return;
  begin = (begin + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), (end & -kHugePage) - begin, MADV_HUGEPAGE);
#endif
}

ScratchMemory::Buffers& ScratchMemory::idle_buffers() {
  thread_local Buffers buffers;
  return buffers;
}

// The buffers are moved out of the thread's store, so that a launch from a signal handler, which
// runs inside this launch, gets buffers of its own.
ScratchMemory::ScratchMemory(int slots) {
  if (slots == 0) return;
  std::swap(buffers_, idle_buffers());
  if (std::ssize(buffers_.slots) < slots) {
    buffers_.slots.resize(slots);
    buffers_.owners.resize(slots);
  }
}

ScratchMemory::~ScratchMemory() {
  if (buffers_.slots.empty()) return;
  for (size_t slot = 0; slot < buffers_.slots.size(); ++slot) {
    if (buffers_.slots[slot].bytes <= kMostKept) continue;
    buffers_.slots[slot] = {};
    buffers_.owners[slot].reset();
  }
  std::swap(buffers_, idle_buffers());
}

bool ScratchMemory::grow(int slot, int64_t bytes) {
  buffers_.slots[slot] = {};
  buffers_.owners[slot].reset();
  if (bytes > ir::kMaxExtent) return false;
  const int64_t capacity = bytes + std::min(bytes / 2, kMostKept) + kPage;
  buffers_.owners[slot].reset(new (std::nothrow) char[capacity + kPage]);
  char* start = buffers_.owners[slot].get();
  if (!start) return false;
  // Such a slot is new in every launch.
  const auto address = reinterpret_cast<intptr_t>(start);
  if (bytes > kMostKept) ask_for_huge_pages(address, address + bytes);
  // Slots start on different cache lines of a page, so that equal offsets in two slots do not
  // compete for one cache set.
  const uintptr_t wanted = static_cast<uintptr_t>(slot) * 11 * 64;
  buffers_.slots[slot] = {start + (wanted - reinterpret_cast<uintptr_t>(start)) % kPage, capacity};
  return true;
}

}  // namespace tilewright::runtime
