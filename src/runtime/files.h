#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tilewright::runtime {

namespace fs = std::filesystem;

/// The contents of a regular file that only this user can have written.
std::optional<std::string> read_private_file(const fs::path& path);

/// Creates a file that only this user can open. Returns false, and leaves none, on any failure.
bool write_private_file(const fs::path& path, std::string_view contents);

/// A new folder that only this user can open. The destructor removes it with its contents.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const fs::path& parent);
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  /// Empty if the folder could not be made.
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// A file's real path, size and modification time, for a cache key. Empty if there is no such file.
std::string identity_of(const fs::path& path);

/// The value of an environment variable, or "" when it is not set.
std::string environment(const char* name);

}  // namespace tilewright::runtime
