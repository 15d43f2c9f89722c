#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace tilewright::offload {

/// The handle of a CUDA stream. It means nothing on the CPU.
using Stream = uintptr_t;

/// A reading of the device's clock, in seconds. Calling it waits until the device has got there.
using Moment = std::function<double()>;

/// Whether the device has got to a point. Calling it never waits.
using Fence = std::function<bool()>;

struct Interval {
  Moment start, finish;
};

/// One reference to a block of the framework's memory.
class Storage {
 public:
  virtual ~Storage() = default;

  /// Where it is now: while others refer to it, they can resize it.
  virtual std::span<std::byte> bytes() const = 0;

  /// Whether anything else refers to it.
  virtual bool shared() const = 0;

  /// The same for all references to one block, for as long as any of them lives.
  virtual uintptr_t identity() const = 0;
};

/// Bytes in a store, and the latest transfer of them. Destroying it frees the space, and either
/// stops that transfer or makes its stream wait for it. The memory at the other end may then be
/// freed.
class Copy {
 public:
  virtual ~Copy() = default;

  /// Whether the transfer is over, for better or worse.
  virtual bool done() = 0;

  /// Makes work on `stream` wait for the transfer. Throws an Error if that has failed.
  virtual Interval finish(Stream stream) = 0;

  /// Starts to read it into new memory. The transfer before must have been finished.
  virtual std::shared_ptr<Storage> read(Stream stream) = 0;
};

/// Where storages go. One thread at a time may use it and its copies, which it must outlive.
class Store {
 public:
  virtual ~Store() = default;

  /// Starts to copy `bytes`, after the work that is on `stream`. Throws an Error if it cannot.
  virtual std::unique_ptr<Copy> write(std::span<const std::byte> bytes, Stream stream) = 0;

  virtual Moment now(Stream stream) = 0;

  /// Passed once all the moments so far can be read without waiting.
  virtual Fence fence() {
    return [] { return true; };
  }

  /// Sees that the memory which has been freed does not stay with the process.
  virtual void reclaim() {}

  /// Ends its threads, once they have nothing to do. Later transfers start them again.
  virtual void rest() {}

  /// Gives back the space that it keeps for the next step. There must be no copies.
  virtual void clear() = 0;
};

}  // namespace tilewright::offload
