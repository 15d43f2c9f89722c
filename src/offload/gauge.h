#pragma once

// Measures the memory that a cap applies to.

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "offload/pages.h"

namespace tilewright::offload {

/// Any thread may call a gauge. Sizes are in bytes.
class MemoryGauge : public std::enable_shared_from_this<MemoryGauge> {
 public:
  virtual ~MemoryGauge() = default;

  virtual int64_t usage() = 0;

  /// The highest usage since the previous call, or a bound on it.
  virtual int64_t take_peak() = 0;

  /// Returns free memory that still counts as used.
  virtual void trim() {}
  virtual bool keeps_free_memory() const { return false; }

  /// Stops watching for peaks until the next `take_peak`.
  virtual void pause() {}
};

/// The process's resident memory.
///
/// The kernel has one high-water mark, and resetting it would spoil the program's own measurements.
/// So a thread samples the peaks that stay below that mark.
class ProcessGauge final : public MemoryGauge {
 public:
  /// Throws an Error where there is no /proc. A forked child never destroys its parent's gauge.
  static std::shared_ptr<MemoryGauge> create();
  ~ProcessGauge() override;

  int64_t usage() override;
  int64_t take_peak() override;
  void trim() override;
  bool keeps_free_memory() const override { return true; }
  void pause() override;

 private:
  ProcessGauge();

  const int statistics_;
  std::atomic<int64_t> sampled_ = 0;
  std::atomic<bool> is_sampling_ = false;

  std::mutex mutex_;  ///< Guards the members below.
  HeapTrimmer trimmer_;
  int64_t high_water_ = 0;
  std::thread sampler_;
};

/// A device's allocator, which keeps counters.
class AllocatorGauge final : public MemoryGauge {
 public:
  struct Counters {
    int64_t current;
    int64_t peak;   ///< The program may reset this.
    int64_t total;  ///< All the allocations so far, freed or not.
  };

  explicit AllocatorGauge(std::function<Counters()> read) : read_(std::move(read)) {}

  int64_t usage() override { return read_().current; }
  int64_t take_peak() override;

 private:
  const std::function<Counters()> read_;
  std::mutex mutex_;
  Counters previous_ = read_();
};

/// What the process can still take, by the system's estimate and by the limits of its control
/// groups. `root` is where /proc and /sys are.
int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace tilewright::offload
