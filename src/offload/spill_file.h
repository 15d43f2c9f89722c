#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "offload/free_list.h"

namespace tilewright::offload {

namespace fs = std::filesystem;

/// Direct I/O needs addresses, offsets and sizes that are multiples of this.
inline constexpr size_t kBlock = 4096;

enum class Io {
  kNative,    ///< Files created without a name, and direct I/O, where the system has them.
  kPortable,  ///< The fallback: a name that is removed at once, and buffered I/O.
};

/// Whether the files in `folder` are really held in RAM.
bool is_in_memory(const fs::path& folder);

/// The first of the usual places for temporary files that is writable and on a disk, or else "".
fs::path default_folder();

/// A private file without a name, so that it vanishes however the process ends. Its contents stay
/// out of the page cache. Failures are thrown as Errors.
class SpillFile {
 public:
  explicit SpillFile(const fs::path& folder, Io io = Io::kNative);
  ~SpillFile();
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;

  /// Allocates `size` bytes of the file, and returns their offset.
  int64_t reserve(int64_t size) { return free_.take(size).value_or(0); }
  void release(int64_t offset, int64_t size) { free_.give_back(offset, size); }

  /// These two take whole blocks, and may be called from any thread.
  void write(std::span<const std::byte> blocks, int64_t offset) const;
  void read(std::span<std::byte> blocks, int64_t offset) const;

 private:
  bool set_direct(bool direct) const;
  bool is_direct() const;
  template <class Byte, class Move>
  void transfer(std::span<Byte> blocks, int64_t offset, const char* verb, Move move) const;

  fs::path folder_;
  int descriptor_;
  FreeList free_{INT64_MAX};
};

}  // namespace tilewright::offload
