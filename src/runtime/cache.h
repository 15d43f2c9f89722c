#pragma once

#include <cstdint>

#include "runtime/files.h"

namespace tilewright::runtime {

/// Compiled code on disk. An entry is one file, published by a rename, that holds its whole key and
/// a checksum. So processes need no lock, and a damaged entry is merely a miss. Nothing here fails:
/// without a usable folder, nothing is kept.
class Cache {
 public:
  static constexpr uintmax_t kDefaultCapacity = uintmax_t{256} << 20;

  /// TILEWRIGHT_CACHE_DIR, or else a folder in the user's cache folder.
  static fs::path default_folder();

  explicit Cache(const fs::path& folder = default_folder(), uintmax_t capacity = kDefaultCapacity)
      : folder_(folder), capacity_(capacity) {}

  std::optional<std::string> find(std::string_view key) const;

  /// Evicts the entries that were used longest ago, to stay within the capacity.
  void insert(std::string_view key, std::string_view value) const;

  const fs::path& folder() const { return folder_; }

 private:
  fs::path path_of(std::string_view key) const;
  void evict() const;

  fs::path folder_;
  uintmax_t capacity_;
};

}  // namespace tilewright::runtime
