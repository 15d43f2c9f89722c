#pragma once

#include <chrono>
#include <list>
#include <map>

#include "offload/free_list.h"
#include "offload/store.h"
#include "runtime/cuda/gpu.h"

namespace tilewright::offload {

/// Keeps GPU memory in pinned host memory, with a stream for each direction. The host never waits
/// for a transfer: streams wait for events.
class PinnedStore : public Store {
 public:
  /// Allocates device memory for work on `stream`. Once freed, that stream may reuse it at once.
  using Allocate = std::function<std::shared_ptr<Storage>(size_t size, Stream stream)>;

  PinnedStore(int device, Allocate allocate,
              std::chrono::seconds longest_epoch = std::chrono::minutes(1));
  ~PinnedStore() override { free_slabs(); }

  std::unique_ptr<StoredCopy> write(std::span<const std::byte> bytes, Stream stream) override;
  Timestamp now(Stream stream) override;
  Fence fence() override;
  void clear() override { free_slabs(); }

 private:
  class PinnedCopy;
  using Event = std::shared_ptr<CUevent_st>;

  /// Pinning is slow and unpinning stops the device, so buffers are cut from slabs that are kept.
  struct Slab {
    std::byte* start;
    size_t size;
    FreeList free;
  };

  /// Times between events are single-precision, so they are measured from a recent event.
  struct Epoch {
    Event event;
    double seconds = 0;
    std::chrono::steady_clock::time_point began;
  };

  std::pair<Slab*, int64_t> take(size_t size);
  void free_slabs() noexcept;
  Event record(cuda::Stream stream);
  void renew_epoch(const Event& event);
  Timestamp timestamp_of(const Event& event) const;

  const cuda::Gpu& gpu_;
  Allocate allocate_;
  std::shared_ptr<CUstream_st> outbound_, inbound_;
  std::list<Slab> slabs_;
  std::map<cuda::Stream, Event> latest_;  ///< The last event that was recorded on each stream.
  const std::chrono::seconds longest_epoch_;
  Epoch epoch_;
  Event next_epoch_;  ///< Replaces `epoch_` once the device has reached this event.
};

}  // namespace tilewright::offload
