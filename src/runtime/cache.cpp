#include "runtime/cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <iomanip>
#include <random>
#include <vector>

#include "support/text.h"

namespace tilewright::runtime {
namespace {

constexpr size_t kDigestSize = 16;
constexpr const char* kExtension = ".kernel";

/// A hash in hexadecimal. It need not resist collisions, since the whole key is compared.
std::string digest(std::string_view bytes) {
  return cat(std::hex, std::setfill('0'), std::setw(kDigestSize),
             std::hash<std::string_view>()(bytes));
}

std::string header_for(std::string_view key) {
  return std::to_string(key.size()) + "\n" + std::string(key);
}

void create_private_folders(const fs::path& folder) {
  std::error_code ignored;
  if (folder.empty() || fs::exists(folder, ignored)) return;
  if (folder.has_relative_path()) create_private_folders(folder.parent_path());
  mkdir(folder.c_str(), S_IRWXU);
}

}  // namespace

fs::path Cache::default_folder() {
  if (const std::string chosen = environment("TILEWRIGHT_CACHE_DIR"); !chosen.empty())
    return chosen;
  if (const fs::path base = environment("XDG_CACHE_HOME"); base.is_absolute())
    return base / "tilewright";
  const fs::path home = environment("HOME");
  if (home.empty()) return {};
#ifdef __APPLE__
  return home / "Library/Caches/tilewright";
#else
  return home / ".cache/tilewright";
#endif
}

fs::path Cache::path_of(std::string_view key) const { return folder_ / (digest(key) + kExtension); }

std::optional<std::string> Cache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  const std::optional<std::string> entry = read_private_file(path);
  const std::string header = header_for(key);
  if (!entry || !entry->starts_with(header) || entry->size() < header.size() + kDigestSize)
    return std::nullopt;
  std::string value = entry->substr(header.size() + kDigestSize);
  if (entry->compare(header.size(), kDigestSize, digest(value)) != 0) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return value;
}

void Cache::insert(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  create_private_folders(folder_);
  // The draft is named like an entry, so that it is evicted if a killed process leaves it behind.
  const fs::path draft = path_of(std::to_string(std::random_device()()) + std::string(key));
  if (!write_private_file(draft, header_for(key) + digest(value) + std::string(value))) return;
  std::error_code error;
  fs::rename(draft, path_of(key), error);
  if (error) fs::remove(draft, error);
  evict();
}

// The folder may be the user's own, so only names that this class makes are ever removed.
void Cache::evict() const {
  struct CachedFile {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<CachedFile> entries;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    const fs::path& path = file->path();
    if (path.extension() != kExtension || path.stem().native().size() != kDigestSize) continue;
    std::error_code gone;
    const uintmax_t bytes = file->file_size(gone);
    if (gone) continue;
    entries.push_back({file->last_write_time(gone), bytes, path});
    total += bytes;
  }
  if (total <= capacity_) return;
  std::ranges::sort(entries, {}, &CachedFile::used);
  for (auto oldest = entries.begin(); total > capacity_; total -= oldest++->bytes)
    fs::remove(oldest->path, error);
}

}  // namespace tilewright::runtime
