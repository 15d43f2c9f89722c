#include "backends/check/copies.h"

#include <algorithm>

namespace tilewright::check {

void PendingCopies::start(const ir::Node* site, const Region& source, const Lanes& from,
                          const Region& target, const Lanes& to) {
  if (from.active == 0) return;
  const Region* buffer = source.is_tensor ? &target : &source;
  add_side(site, buffer, source, from, false);
  add_side(site, buffer, target, to, true);
}

// Every allocation counts as aligned, so that the verdict does not depend on the host's allocator.
void PendingCopies::add_side(const ir::Node* site, const Region* buffer, const Region& region,
                             const Lanes& lanes, bool is_target) {
  const int64_t start = lanes.offsets[0] * size_of(region.dtype);
  if (start % device_.copy_alignment != 0) {
    progress_.fail(site, "this copy starts at ", region.element_text(lanes.elements[0]),
                   ", which is ", start,
                   " bytes in, but the device's copies start at multiples of ",
                   device_.copy_alignment, " bytes");
  }
  // A copy can conflict only with a tensor that the kernel writes.
  if (region.is_tensor && !region.history) return;
  Side& side = sides_.emplace_back(Side{site, buffer, region.data, lanes.elements, is_target});
  if (!std::ranges::is_sorted(side.elements)) std::ranges::sort(side.elements);
}

void PendingCopies::check_access(const ir::Node* site, const Region& region,
                                 const Lanes& lanes) const {
  if (region.is_tensor && !region.history) return;
  const bool writes = site->op == ir::Op::Store;
  for (const Side& side : sides_) {
    if (side.memory != region.data || (!writes && !side.is_target)) continue;
    lanes.each([&](size_t, int64_t element) {
      if (element < side.elements.front() || element > side.elements.back()) return;
      if (!std::ranges::binary_search(side.elements, element)) return;
      progress_.fail_with(
          site,
          cat(region.element_text(element), " is ", writes ? "written" : "read", " while a copy ",
              side.is_target ? "into" : "out of", " it is in flight"),
          side.site,
          "the copy starts here; wait for it with tw.barrier(), or with its queue's pop or "
          "acquire");
    });
  }
}

void PendingCopies::wait_for(const Region& buffer) {
  std::erase_if(sides_, [&](const Side& side) { return side.buffer == &buffer; });
}

}  // namespace tilewright::check
