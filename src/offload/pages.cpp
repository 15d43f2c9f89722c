#include "offload/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <new>
#include <string>

#include "offload/free_list.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tilewright::offload {

constexpr size_t kHugePage = size_t{2} << 20;

std::shared_ptr<std::byte> map_pages(size_t size) {
  const size_t padded = size + (size >= kHugePage ? kHugePage : 0);
  void* const base = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(base);
  if (size >= kHugePage) {
    start += -reinterpret_cast<uintptr_t>(base) % kHugePage;
#ifdef MADV_HUGEPAGE
    // A fault on a huge page costs about a tenth of those on the small pages that it replaces.
    madvise(start, size, MADV_HUGEPAGE);
#endif
  }
  return {start, [base, padded](std::byte*) { munmap(base, padded); }};
}

namespace {
std::atomic<int64_t> untouched_bytes = 0;
}

UntouchedPages::UntouchedPages(std::span<std::byte> pages) : left_(pages) {
  untouched_bytes += std::ssize(left_);
}

UntouchedPages::~UntouchedPages() { untouched_bytes -= std::ssize(left_); }

void UntouchedPages::touch() {
  const size_t page = getpagesize();
  while (!left_.empty()) {
    const size_t count = std::min(left_.size(), kHugePage);
    for (size_t at = 0; at < count; at += page) left_[at] = {};
    left_ = left_.subspan(count);
    untouched_bytes -= static_cast<int64_t>(count);
  }
}

int64_t UntouchedPages::total() { return untouched_bytes; }

#ifdef __GLIBC__
namespace {

constexpr int64_t kSlack = int64_t{16} << 20;

uintptr_t end_of_heap() { return reinterpret_cast<uintptr_t>(sbrk(0)); }

/// The heap below this address holds the program's imports rather than its tensors.
const uintptr_t kStartOfHeap = round_up(end_of_heap(), kHugePage);

void advise_heap(int advice) {
  if (const uintptr_t end = end_of_heap(); end > kStartOfHeap) {
    madvise(reinterpret_cast<void*>(kStartOfHeap), end - kStartOfHeap, advice);
  }
}

/// `madvise` cannot be undone, only reversed. That restores the default only on a system that gives
/// huge pages on request, and no other system needs the advice.
bool huge_pages_are_on_request() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return modes.find("[madvise]") != std::string::npos;
}

std::atomic<int> advising_trimmers = 0;

/// The process's anonymous resident memory, or 0 if `statistics` cannot be read.
int64_t resident_bytes(const char* statistics) {
  int64_t mapped = 0, resident = 0, from_files = 0;
  std::ifstream(statistics) >> mapped >> resident >> from_files;
  return (resident - from_files) * getpagesize();
}

}  // namespace

HeapTrimmer::~HeapTrimmer() {
  if (has_advised_ && --advising_trimmers == 0) advise_heap(MADV_NOHUGEPAGE);
}

void HeapTrimmer::ask_for_huge_pages() {
  if (static const bool needs_advice = huge_pages_are_on_request(); needs_advice) {
    if (!std::exchange(has_advised_, true)) ++advising_trimmers;
    advise_heap(MADV_HUGEPAGE);  // each time, since new parts of the heap do not inherit the advice
  }
}

void HeapTrimmer::trim() {
  ask_for_huge_pages();
  malloc_trim(0);
}

void HeapTrimmer::trim_if_near_peak() {
  ask_for_huge_pages();
  if (const int64_t resident = resident_bytes(statistics_); resident > 0 && resident <= ceiling_)
    return;
  malloc_trim(0);
  needed_ = std::max(needed_, resident_bytes(statistics_) + kSlack);
  ceiling_ = std::max(ceiling_, needed_);
}
#else
HeapTrimmer::~HeapTrimmer() = default;
void HeapTrimmer::trim() {}
void HeapTrimmer::trim_if_near_peak() {}
#endif

}  // namespace tilewright::offload
