#pragma once

#include <optional>

#include "offload/pages.h"
#include "offload/spill_file.h"
#include "offload/store.h"
#include "offload/worker.h"

namespace tilewright::offload {

/// Keeps CPU memory in one file, with a thread that writes and a thread that reads.
class DiskStore : public Store {
 public:
  /// Makes a storage of the first `size` bytes of `memory`.
  using Adopt = std::function<std::shared_ptr<Storage>(std::shared_ptr<std::byte>, size_t size)>;

  struct Options {
    fs::path folder;
    bool verify = false;  ///< Whether reads are checked against a checksum of what was written.
    Io io = Io::kNative;
  };

  DiskStore(Options options, Adopt adopt)
      : options_(std::move(options)), adopt_(std::move(adopt)) {}

  std::unique_ptr<StoredCopy> write(std::span<const std::byte> bytes, Stream) override;
  Timestamp now(Stream) override;
  double processor_seconds() const override { return 1e-9 * processor_nanoseconds_; }
  void trim_heap() override { trimmer_.trim_if_near_peak(); }
  void stop_threads() override;
  void clear() override { file_.reset(); }

 private:
  class FileCopy;

  Options options_;
  Adopt adopt_;
  std::optional<SpillFile> file_;
  std::atomic<int64_t> processor_nanoseconds_ = 0;
  IoWorker writer_, reader_;
  HeapTrimmer trimmer_;
};

}  // namespace tilewright::offload
