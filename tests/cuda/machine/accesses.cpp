// The machine's memory: checked accesses, late copies, and what C++ leaves undefined.

#include <algorithm>
#include <cstring>

#include "double.h"
#include "machine.h"

namespace emulation {
namespace {

struct Constant {
  const void* memory;
  char was[16];
  int bytes;
  int line;
};

/// The first of a grid's loads that promise that their memory will not change.
std::vector<Constant> constants;
constexpr size_t kMostConstants = 1 << 14;

bool holds(Range range, const void* memory, int bytes) {
  return range.begin <= memory && static_cast<const char*>(memory) + bytes <= range.end;
}

bool is_shared(const void* memory, int bytes) {
  return holds({position.shared_memory, position.shared_memory + running->shared_bytes}, memory,
               bytes);
}

bool is_global(const void* memory, int bytes) {
  const Range* above =
      std::upper_bound(running->memory, running->memory + running->ranges, memory,
                       [](const void* address, Range range) { return address < range.begin; });
  return above != running->memory && holds(above[-1], memory, bytes);
}

bool is_local(const void* memory) {
  const auto* frame = static_cast<const char*>(__builtin_frame_address(0));
  return holds({frame, frame + (512 << 10)}, memory, 0);
}

void require_aligned(const void* memory, int bytes, int line) {
  if (reinterpret_cast<uintptr_t>(memory) & (bytes - 1))
    fail(line, "misaligned access of %d bytes at %p", bytes, memory);
}

}  // namespace

void check_access(const void* memory, int bytes, Access access, int line) {
  require_aligned(memory, bytes, line);
  if (access != Access::ConstantLoad && is_shared(memory, bytes)) return;
  if (access == Access::SharedLoad) fail(line, "a row at %p is outside shared memory", memory);
  if (!is_global(memory, bytes)) {
    if ((access == Access::Load || access == Access::Store) && is_local(memory)) return;
    constexpr const char* kNames[] = {"a load", "a load", "a load", "a store", "an atomic"};
    fail(line, "%s of %d bytes at %p is outside every tensor and allocation",
         kNames[static_cast<int>(access)], bytes, memory);
  }
  if (access != Access::ConstantLoad || constants.size() == kMostConstants) return;
  std::memcpy(constants.emplace_back(Constant{memory, {}, bytes, line}).was, memory, bytes);
}

void forget_constants() { constants.clear(); }

void check_constants() {
  for (const Constant& load : constants) {
    if (std::memcmp(load.memory, load.was, load.bytes) != 0)
      fail(load.line, "memory at %p was loaded as constant, and then written", load.memory);
  }
}

// A copy may land at any time until it is waited for, so meanwhile its target is neither old nor
// new.
void copy_async(void* shared, const void* global, int bytes, bool reads, int line) {
  require_aligned(shared, bytes, line);
  require_aligned(global, bytes, line);
  if (!is_shared(shared, bytes) || (reads && !is_global(global, bytes)))
    fail(line, "a copy from %p to %p is not from global to shared memory", global, shared);
  std::memset(shared, kGarbage, bytes);
  current->copies.push_back({shared, reads ? global : nullptr, bytes, current->committed});
}

void commit_copies() { ++current->committed; }

void wait_for_copies(int pending) {
  std::erase_if(current->copies, [&](const Copy& copy) {
    const bool lands = copy.group < current->committed - pending;
    constexpr char kZeros[16] = {};
    if (lands) std::memcpy(copy.to, copy.from ? copy.from : kZeros, copy.bytes);
    return lands;
  });
}

// Kernels are built with -fsanitize, which calls these. NVRTC would do as it liked in each case.

struct Place {
  const char* file;
  int line;
};

#define UNDEFINED(check, text) \
  DOUBLE_API void __ubsan_handle_##check(const Place* place) { fail(place->line, text); }

UNDEFINED(add_overflow, "a signed sum overflows")
UNDEFINED(sub_overflow, "a signed difference overflows")
UNDEFINED(mul_overflow, "a signed product overflows")
UNDEFINED(negate_overflow, "a signed negation overflows")
UNDEFINED(divrem_overflow, "a division is by zero, or overflows")
UNDEFINED(shift_out_of_bounds, "a shift is too far")
UNDEFINED(out_of_bounds, "an index is outside its array")
UNDEFINED(float_cast_overflow, "a float does not fit in an integer")
UNDEFINED(type_mismatch_v1, "misaligned access")

}  // namespace emulation
