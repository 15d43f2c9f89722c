#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace tilewright::offload {

/// The handle of a CUDA stream. It means nothing on the CPU.
using Stream = uintptr_t;

/// A reading of the device's clock, in seconds. The call waits until the device reaches it.
using Timestamp = std::function<double()>;

/// Tells whether the device has reached a point in its work. The call never waits.
using Fence = std::function<bool()>;

struct TimeInterval {
  Timestamp start, finish;
};

/// In seconds. The call waits until the device reaches the end of the interval.
inline double length(const TimeInterval& interval) {
  return std::max(0.0, interval.finish() - interval.start());
}

/// One reference to a block of the framework's memory.
class Storage {
 public:
  virtual ~Storage() = default;

  /// The block's current memory, which the framework can resize while the block is shared.
  virtual std::span<std::byte> bytes() const = 0;

  /// Whether anything else refers to the block.
  virtual bool shared() const = 0;

  /// The same for all references to one block, for as long as any of them lives.
  virtual uintptr_t identity() const = 0;
};

/// A storage's bytes in a store, and their latest transfer. The destructor frees the space, and
/// either stops the transfer or makes its stream wait, so the storage's memory may then be freed.
class StoredCopy {
 public:
  virtual ~StoredCopy() = default;

  /// Whether the transfer has succeeded or failed.
  virtual bool done() = 0;

  /// Makes work on `stream` wait for the transfer. Throws an Error if the transfer has failed.
  virtual TimeInterval finish(Stream stream) = 0;

  /// Starts to read the bytes into new memory. The previous transfer must have been finished.
  virtual std::shared_ptr<Storage> read(Stream stream) = 0;
};

/// Holds evicted storages. One thread at a time may use it and its copies, which it must outlive.
class Store {
 public:
  virtual ~Store() = default;

  /// Starts to copy `bytes`, after the work that is on `stream`. Throws an Error if it cannot.
  virtual std::unique_ptr<StoredCopy> write(std::span<const std::byte> bytes, Stream stream) = 0;

  virtual Timestamp now(Stream stream) = 0;

  /// The fence is passed once all the timestamps so far can be read without waiting.
  virtual Fence fence() {
    return [] { return true; };
  }

  /// The processor time that transfers have taken so far, and that compute could have used.
  virtual double processor_seconds() const { return 0; }

  /// Returns freed memory to the operating system, where the allocator would keep it.
  virtual void trim_heap() {}

  /// Waits for the transfers and ends the threads. Later transfers start them again.
  virtual void stop_threads() {}

  /// Frees the space that is kept for the next step. There must be no copies.
  virtual void clear() = 0;
};

}  // namespace tilewright::offload
