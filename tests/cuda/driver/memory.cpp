// The driver's double: memory. A device's memory is the host's, so any address will do for it.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>

#include "state.h"

struct CUmemPoolHandle_st {
  int card;
};

namespace emulation {
namespace {

constexpr size_t kAlignment = 256;
constexpr char kGarbage = '\xfb';  // a huge float, or a negative index

/// Fresh memory is garbage, and so is a margin on each side, where a stray store shows.
class Allocation {
 public:
  explicit Allocation(size_t bytes) : bytes_(bytes) {
    require(bytes > 0, "no bytes");
    const size_t lines = bytes / kAlignment + 3;
    if (bytes < size_t{1} << 34) base_.reset(std::aligned_alloc(kAlignment, lines * kAlignment));
    require(base_ != nullptr, "", kOutOfMemory);
    spoil();
  }

  char* data() const { return static_cast<char*>(base_.get()) + kAlignment; }
  long bytes() const { return static_cast<long>(bytes_); }

  void spoil() const { std::memset(base_.get(), kGarbage, bytes_ + 2 * kAlignment); }

  void check_margins() const {
    for (const char* margin : {data() - kAlignment, data() + bytes_}) {
      if (std::count(margin, margin + kAlignment, kGarbage) == kAlignment) continue;
      complain("something wrote beside an allocation of " + std::to_string(bytes_) + " bytes");
      state().faulted = true;
    }
  }

 private:
  size_t bytes_;
  std::unique_ptr<void, void (*)(void*)> base_{nullptr, std::free};
};

using Allocations = std::map<const char*, std::shared_ptr<Allocation>>;
Allocations& on_host = *new Allocations;
Allocations& on_device = *new Allocations;
std::vector<Range> declared;
std::list<Range>& being_copied = *new std::list<Range>;

char* pointer_to(Address address) {
  require(address != 0, "the address is null");
  return reinterpret_cast<char*>(address);
}

std::shared_ptr<Allocation> take(Allocations& from, const void* data) {
  const auto entry = from.extract(static_cast<const char*>(data));
  require(!entry.empty(), "this memory is not allocated");
  return entry.mapped();
}

// With other memory the real driver makes the host wait.
void require_pinned(const void* data, size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  const auto above = on_host.upper_bound(begin);
  require(above != on_host.begin() &&
              begin + bytes <= std::prev(above)->first + std::prev(above)->second->bytes(),
          "the host's memory is not pinned");
}

/// A copy between the host and `device`, which is one of its two ends.
void enqueue_copy(Stream stream, void* to, const void* from, size_t bytes, const char* device) {
  being_copied.push_front({device, device + bytes});
  const std::shared_ptr<void> until_run(
      nullptr, [range = being_copied.begin()](void*) { being_copied.erase(range); });
  enqueue(stream, [until_run, to, from, bytes] { std::memcpy(to, from, bytes); });
}

}  // namespace

std::vector<Range> global_memory() {
  std::vector<Range> all = declared;
  for (const Allocations* allocations : {&on_host, &on_device}) {
    for (const auto& [data, memory] : *allocations) all.push_back({data, data + memory->bytes()});
  }
  std::sort(all.begin(), all.end(), [](Range a, Range b) { return a.begin < b.begin; });
  std::vector<Range> merged;
  for (const Range range : all) {
    if (merged.empty() || range.begin > merged.back().end) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

DOUBLE_API void double_declare(const char* begin, const char* end) {
  const std::lock_guard lock(state().mutex);
  begin ? declared.push_back({begin, end}) : declared.clear();
}

DOUBLE_API void double_unmap(const void* data, unsigned long bytes) {
  const std::lock_guard lock(state().mutex);
  const auto* begin = static_cast<const char*>(data);
  const auto overlaps = [&](Range copy) { return copy.begin < begin + bytes && begin < copy.end; };
  if (std::any_of(being_copied.begin(), being_copied.end(), overlaps)) {
    complain("memory was unmapped under a copy");
  }
}

DOUBLE_API Status cuMemHostAlloc(void** data, size_t bytes, unsigned flags) {
  return serve([&] {
    current_context();
    require_no_capture();
    require(flags <= (kHostPortable | kHostMapped), "unknown flags");
    const auto memory = std::make_shared<Allocation>(bytes);
    on_host[memory->data()] = memory;
    state().counts["host bytes"] += memory->bytes();
    *data = memory->data();
  });
}

// As the real one does, it waits for the whole device.
DOUBLE_API Status cuMemFreeHost(void* data) {
  return serve([&] {
    current_context();
    require_no_capture();
    finish_context();
    const auto memory = take(on_host, data);
    memory->check_margins();
    state().counts["host bytes"] -= memory->bytes();
  });
}

DOUBLE_API Status cuMemHostGetDevicePointer_v2(Address* address, void* data, unsigned flags) {
  return serve([&] {
    current_context();
    require(flags == 0, "flags must be 0");
    require_pinned(data, 1);
    *address = reinterpret_cast<Address>(data);
  });
}

DOUBLE_API Status cuMemPoolCreate(Pool* pool, const PoolProperties* properties) {
  return serve([&] {
    require_no_capture();
    require(properties->allocation == kAllocationPinned && properties->location == kLocationDevice,
            "a pool is pinned on a device");
    static auto& pools = *new std::vector<Pool>;
    *pool = pools.emplace_back(new CUmemPoolHandle_st{properties->device});
  });
}

DOUBLE_API Status cuMemPoolSetAttribute(Pool pool, int attribute, void* value) {
  return serve([&] { require(pool && attribute == kReleaseThreshold && value, "bad attribute"); });
}

DOUBLE_API Status cuMemAllocFromPoolAsync(Address* address, size_t bytes, Pool pool,
                                          Stream stream) {
  return serve([&] {
    require(pool->card == stream_of(stream).context->card, "the pool is another card's");
    const auto memory = std::make_shared<Allocation>(bytes);
    enqueue(stream, [memory] { memory->spoil(); });
    on_device[memory->data()] = memory;
    state().counts["device bytes"] += memory->bytes();
    *address = reinterpret_cast<Address>(memory->data());
  });
}

DOUBLE_API Status cuMemFreeAsync(Address address, Stream stream) {
  return serve([&] {
    const auto memory = take(on_device, pointer_to(address));
    state().counts["device bytes"] -= memory->bytes();
    enqueue(stream, [memory] {
      memory->check_margins();
      memory->spoil();
    });
  });
}

DOUBLE_API Status cuMemsetD8Async(Address to, unsigned char value, size_t bytes, Stream stream) {
  return serve(
      [&] { enqueue(stream, [=, data = pointer_to(to)] { std::memset(data, value, bytes); }); });
}

DOUBLE_API Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Stream stream) {
  return serve([&] {
    require_pinned(to, bytes);
    enqueue_copy(stream, to, pointer_to(from), bytes, pointer_to(from));
  });
}

DOUBLE_API Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Stream stream) {
  return serve([&] {
    require_pinned(from, bytes);
    enqueue_copy(stream, pointer_to(to), from, bytes, pointer_to(to));
  });
}

DOUBLE_API Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream stream) {
  return serve([&] {
    enqueue(stream, [bytes, target = pointer_to(to), source = pointer_to(from)] {
      std::memcpy(target, source, bytes);
    });
  });
}

}  // namespace emulation
