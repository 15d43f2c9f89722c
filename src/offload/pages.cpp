#include "offload/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tilewright::offload {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

/// A fault on a huge page costs about a tenth of those on the small pages that it replaces.
void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
}

#ifdef __GLIBC__
constexpr int64_t kSlack = int64_t{16} << 20;

int64_t resident_bytes() {
  int64_t mapped = 0, resident = 0, from_files = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> from_files;
  return (resident - from_files) * getpagesize();
}
#endif

}  // namespace

std::shared_ptr<std::byte> map_pages(size_t size) {
  const size_t padded = size + (size >= kHugePage ? kHugePage : 0);
  void* const base = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(base);
  if (size >= kHugePage) {
    start += -reinterpret_cast<uintptr_t>(base) % kHugePage;
    prefer_huge_pages(start, size);
  }
  return {start, [base, padded](std::byte*) { munmap(base, padded); }};
}

void HeapWarden::patrol() {
#ifdef __GLIBC__
  if (resident_bytes() <= ceiling_) return;
  malloc_trim(0);
  needed_ = std::max(needed_, resident_bytes() + kSlack);
  ceiling_ = std::max(ceiling_, needed_);
#endif
}

}  // namespace tilewright::offload
