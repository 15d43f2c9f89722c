#include "offload/pinned_store.h"

#include <algorithm>

#include "support/text.h"
#include "support/units.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

using cuda::driver;
using cuda::Gpu;
using cuda::OnGpu;

constexpr size_t kAlignment = 512;
constexpr size_t kSmallestSlab = size_t{2} << 20;
constexpr size_t kLargestSlab = size_t{1} << 30;  // unless one buffer needs more

cuda::Stream handle(Stream stream) { return reinterpret_cast<cuda::Stream>(stream); }

/// For destructors. An error is ignored, since a lost context has freed its resources.
template <class Cleanup>
void clean_up(const Gpu& gpu, Cleanup cleanup) noexcept {
  try {
    const OnGpu on(gpu);
    cleanup();
  } catch (const Error&) {
    return;
  }
}

bool has_happened(const Gpu& gpu, const std::shared_ptr<CUevent_st>& event) {
  const OnGpu on(gpu);
  return driver().query_event.unchecked(event.get()) != cuda::kNotReady;
}

std::shared_ptr<CUstream_st> side_stream(const Gpu& gpu) {
  const OnGpu on(gpu);
  cuda::Stream stream = nullptr;
  driver().create_stream(&stream, cuda::kStreamNonBlocking);
  return {stream,
          [&gpu](cuda::Stream old) { clean_up(gpu, [&] { driver().destroy_stream(old); }); }};
}

}  // namespace

class PinnedStore::PinnedCopy : public StoredCopy {
 public:
  PinnedCopy(PinnedStore& store, size_t size)
      : store_(store), size_(size), padded_(round_up(std::max<size_t>(size, 1), kAlignment)) {
    std::tie(slab_, offset_) = store.take(padded_);
  }

  /// A transfer cannot be stopped, so the stream that owns its device memory must wait for it. That
  /// holds even for the source of a write: with expandable segments, PyTorch unmaps a freed block
  /// after waiting for that stream alone. The next write to this buffer must also follow a read.
  ~PinnedCopy() override {
    slab_->free.give_back(offset_, padded_);
    clean_up(store_.gpu_, [&] {
      if (owner_) driver().wait_for_event(handle(*owner_), finished_.get(), 0);
      if (was_read_) driver().wait_for_event(store_.outbound_.get(), finished_.get(), 0);
    });
  }

  void write(const std::byte* source, Stream stream) {
    cuda::Stream side = store_.outbound_.get();
    transfer(side, stream, [&] {
      driver().copy_to_host(host(), reinterpret_cast<cuda::Address>(source), size_, side);
    });
  }

  std::shared_ptr<Storage> read(Stream stream) override {
    std::shared_ptr<Storage> storage = store_.allocate_(size_, stream);
    const auto target = reinterpret_cast<cuda::Address>(storage->bytes().data());
    cuda::Stream side = store_.inbound_.get();
    transfer(side, stream, [&] { driver().copy_to_device(target, host(), size_, side); });
    was_read_ = true;
    return storage;
  }

  bool done() override { return has_happened(store_.gpu_, finished_); }

  TimeInterval finish(Stream stream) override {
    const OnGpu on(store_.gpu_);
    driver().wait_for_event(handle(stream), finished_.get(), 0);
    if (owner_ == stream) owner_.reset();
    return {store_.timestamp_of(started_), store_.timestamp_of(finished_)};
  }

 private:
  std::byte* host() const { return slab_->start + offset_; }

  /// Runs `copy` on `side`, after the transfer before it and after the work on `stream`, which
  /// produced the source or last used the target.
  template <class Start>
  void transfer(cuda::Stream side, Stream stream, Start copy) {
    const OnGpu on(store_.gpu_);
    driver().wait_for_event(side, store_.record(handle(stream)).get(), 0);
    if (finished_) driver().wait_for_event(side, finished_.get(), 0);
    started_ = store_.record(side);
    copy();
    finished_ = store_.record(side);
    owner_ = stream;
  }

  PinnedStore& store_;
  const size_t size_, padded_;
  Slab* slab_;
  int64_t offset_;
  Event started_, finished_;
  std::optional<Stream> owner_;  ///< The device memory's stream, until it has waited for the copy.
  bool was_read_ = false;
};

PinnedStore::PinnedStore(int device, Allocate allocate, std::chrono::seconds longest_epoch)
    : gpu_(Gpu::at(device)),
      allocate_(std::move(allocate)),
      outbound_(side_stream(gpu_)),
      inbound_(side_stream(gpu_)),
      longest_epoch_(longest_epoch) {
  const OnGpu on(gpu_);
  epoch_ = {record(outbound_.get()), 0, std::chrono::steady_clock::now()};
}

std::unique_ptr<StoredCopy> PinnedStore::write(std::span<const std::byte> bytes, Stream stream) {
  auto buffer = std::make_unique<PinnedCopy>(*this, bytes.size());
  buffer->write(bytes.data(), stream);
  return buffer;
}

Timestamp PinnedStore::now(Stream stream) {
  const OnGpu on(gpu_);
  const Event event = record(handle(stream));
  renew_epoch(event);
  return timestamp_of(event);
}

void PinnedStore::renew_epoch(const Event& event) {
  const auto time = std::chrono::steady_clock::now();
  if (time - epoch_.began < longest_epoch_) return;
  if (!next_epoch_) next_epoch_ = event;
  if (!has_happened(gpu_, next_epoch_) || !has_happened(gpu_, epoch_.event)) return;
  epoch_ = {next_epoch_, timestamp_of(next_epoch_)(), time};
  next_epoch_.reset();
}

Fence PinnedStore::fence() {
  return [&gpu = gpu_, latest = latest_] {
    return std::ranges::all_of(latest,
                               [&](const auto& last) { return has_happened(gpu, last.second); });
  };
}

std::pair<PinnedStore::Slab*, int64_t> PinnedStore::take(size_t size) {
  size_t pinned = 0;
  for (Slab& slab : slabs_) {
    if (const auto offset = slab.free.take(size)) return {&slab, *offset};
    pinned += slab.size;
  }
  // The slab holds a whole number of buffers of this size, since more of them usually follow.
  const size_t ample = round_up(std::clamp(pinned / 4, kSmallestSlab, kLargestSlab), size);
  const OnGpu on(gpu_);
  for (const size_t attempt : {ample, size}) {
    void* start = nullptr;
    const cuda::Status status = driver().allocate_host.unchecked(&start, attempt, 0);
    if (status == cuda::kOutOfMemory) continue;
    driver().allocate_host.check(status);
    slabs_.push_back({static_cast<std::byte*>(start), attempt, FreeList(attempt)});
    return {&slabs_.back(), slabs_.back().free.take(size).value_or(0)};
  }
  throw Error(cat("cannot pin ", size_text(size), " of host memory beyond ", size_text(pinned)));
}

void PinnedStore::free_slabs() noexcept {
  if (slabs_.empty()) return;
  clean_up(gpu_, [&] {
    driver().synchronize_stream(outbound_.get());
    driver().synchronize_stream(inbound_.get());
    for (const Slab& slab : slabs_) driver().free_host(slab.start);
  });
  slabs_.clear();
}

PinnedStore::Event PinnedStore::record(cuda::Stream stream) {
  cuda::Event created = nullptr;
  driver().create_event(&created, 0);
  Event event(created, [&gpu = gpu_](cuda::Event old) {
    clean_up(gpu, [&] { driver().destroy_event(old); });
  });
  driver().record_event(created, stream);
  return latest_[stream] = event;
}

Timestamp PinnedStore::timestamp_of(const Event& event) const {
  return [&gpu = gpu_, epoch = epoch_, event] {
    const OnGpu on(gpu);
    for (const Event& end : {epoch.event, event}) {
      if (!has_happened(gpu, end)) driver().synchronize_event(end.get());
    }
    float milliseconds = 0;
    driver().elapsed_milliseconds(&milliseconds, epoch.event.get(), event.get());
    return epoch.seconds + 1e-3 * milliseconds;
  };
}

}  // namespace tilewright::offload
