#include "offload/disk_store.h"

#include <algorithm>
#include <chrono>
#include <ctime>

#include "offload/checksum.h"
#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// Transfers check for cancellation after each chunk of this size.
constexpr size_t kChunk = size_t{16} << 20;

double clock_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t thread_nanoseconds() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

Timestamp at(double seconds) {
  return [seconds] { return seconds; };
}

}  // namespace

/// The bytes lie in the file as they lay in memory, `skew_` bytes into a block. So direct I/O needs
/// no second copy of them, and a reloaded storage has the alignment that it had.
class DiskStore::FileCopy : public StoredCopy {
 public:
  FileCopy(DiskStore& store, SpillFile& file, std::span<const std::byte> bytes)
      : store_(store),
        file_(file),
        skew_(reinterpret_cast<uintptr_t>(bytes.data()) % kBlock),
        size_(bytes.size()),
        padded_(round_up(skew_ + std::max<size_t>(size_, 1), kBlock)),
        offset_(file.reserve(padded_)) {}

  ~FileCopy() override {
    job_.reset();
    file_.release(offset_, padded_);
  }

  void write(std::span<const std::byte> bytes) {
    start(store_.writer_, [this, bytes](const std::atomic<bool>& cancelled) {
      if (store_.options_.verify) digest_ = checksum(bytes);
      for (size_t done = 0; done < size_ && !cancelled;) done += write_some(bytes, done);
    });
  }

  std::shared_ptr<Storage> read(Stream) override {
    const std::shared_ptr<std::byte> pages = map_pages(padded_);
    std::shared_ptr<Storage> storage = store_.adopt_({pages, pages.get() + skew_}, size_);
    const auto fresh = std::make_shared<UntouchedPages>(std::span(pages.get(), padded_));
    start(store_.reader_, [this, fresh, blocks = pages.get()](const std::atomic<bool>& cancelled) {
      fresh->touch();
      for (size_t done = 0; done < padded_ && !cancelled; done += kChunk) {
        file_.read({blocks + done, std::min(kChunk, padded_ - done)}, offset_ + done);
      }
      if (digest_ && !cancelled && digest_ != checksum({blocks + skew_, size_})) {
        throw StaleTensorError(
            cat("its copy in ", store_.options_.folder, " is corrupt: the checksum differs"));
      }
    });
    return storage;
  }

  bool done() override { return !job_ || job_->done(); }

  TimeInterval finish(Stream) override {
    if (job_) job_->finish();
    return {at(started_), at(finished_)};
  }

 private:
  void start(IoWorker& worker, IoWorker::Work work) {
    job_.emplace(worker, [this, work = std::move(work)](const std::atomic<bool>& cancelled) {
      started_ = clock_seconds();
      const int64_t before = thread_nanoseconds();
      work(cancelled);
      store_.processor_nanoseconds_ += thread_nanoseconds() - before;
      finished_ = clock_seconds();
    });
  }

  /// Returns the number of bytes written. The blocks at either end also hold the storage's
  /// neighbours, which may be changing, so those two go by way of a buffer.
  size_t write_some(std::span<const std::byte> bytes, size_t done) const {
    const size_t within = (skew_ + done) % kBlock, left = size_ - done;
    const int64_t offset = offset_ + skew_ + done - within;
    if (within == 0 && left >= kBlock) {
      const size_t count = std::min(kChunk, left - left % kBlock);
      file_.write(bytes.subspan(done, count), offset);
      return count;
    }
    alignas(kBlock) std::byte block[kBlock] = {};
    const size_t count = std::min(kBlock - within, left);
    std::copy_n(&bytes[done], count, &block[within]);
    file_.write(block, offset);
    return count;
  }

  DiskStore& store_;
  SpillFile& file_;
  const size_t skew_, size_, padded_;
  const int64_t offset_;
  std::optional<uint64_t> digest_;
  double started_ = 0, finished_ = 0;
  std::optional<IoWorker::Job> job_;
};

std::unique_ptr<StoredCopy> DiskStore::write(std::span<const std::byte> bytes, Stream) {
  if (options_.folder.empty()) {
    throw Error("no usual temporary folder is writable and on a disk; name one with to=");
  }
  SpillFile& file = file_ ? *file_ : file_.emplace(options_.folder, options_.io);
  auto copy = std::make_unique<FileCopy>(*this, file, bytes);
  copy->write(bytes);
  return copy;
}

Timestamp DiskStore::now(Stream) { return at(clock_seconds()); }

void DiskStore::stop_threads() {
  writer_.stop();
  reader_.stop();
  trimmer_.end_step();
}

}  // namespace tilewright::offload
