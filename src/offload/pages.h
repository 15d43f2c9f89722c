#pragma once

// The process's resident memory: pages for reloads, and free pages that malloc keeps.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

namespace tilewright::offload {

/// Fresh memory that starts on a page, and returns to the system as soon as it is freed.
std::shared_ptr<std::byte> map_pages(size_t size);

/// Fresh pages that will soon be resident. A count of the process's memory must include them.
class UntouchedPages {
 public:
  explicit UntouchedPages(std::span<std::byte> pages);
  UntouchedPages(const UntouchedPages&) = delete;
  ~UntouchedPages();

  /// Makes the pages resident.
  void touch();

  /// The size of all such pages in the process.
  static int64_t total();

 private:
  std::span<std::byte> left_;
};

/// Stops the C library from keeping freed memory resident.
///
/// glibc cannot fit an aligned block into the hole that one of equal size has left, so a heap from
/// which tensors are offloaded grows almost as if they had stayed. Handing back every hole at once
/// would cost a page fault for each page that is then reused, so holes are handed back only when
/// the process is about to set a new peak, and the heap is asked to refill them with huge pages.
/// That advice is withdrawn when the last trimmer that gave it is destroyed. With another C library
/// a trimmer does nothing.
class HeapTrimmer {
 public:
  /// Where `statistics` cannot be read, every call hands the holes back.
  explicit HeapTrimmer(const char* statistics = "/proc/self/statm") : statistics_(statistics) {}
  HeapTrimmer(const HeapTrimmer&) = delete;
  ~HeapTrimmer();

  void trim();
  void trim_if_near_peak();

  /// Lets the next step reach this step's peak without trimming, and forgets earlier peaks.
  void end_step() { ceiling_ = std::exchange(needed_, 0); }

 private:
  void ask_for_huge_pages();

  const char* statistics_;
  bool has_advised_ = false;
  int64_t ceiling_ = 0;  ///< The heap is trimmed when more than this is resident.
  int64_t needed_ = 0;   ///< This step's peak of resident bytes, as measured after trimming.
};

}  // namespace tilewright::offload
