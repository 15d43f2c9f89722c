#include "runtime/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "support/text.h"

namespace tilewright::runtime {

std::optional<std::string> read_private_file(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return std::nullopt;
  struct stat status = {};
  std::optional<std::string> contents;
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
      (status.st_mode & (S_IWGRP | S_IWOTH)) == 0) {
    contents.emplace(status.st_size, '\0');
    if (read(file, contents->data(), contents->size()) != status.st_size) contents.reset();
  }
  close(file);
  return contents;
}

bool write_private_file(const fs::path& path, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return false;
  const bool written = write(file, contents.data(), contents.size()) == std::ssize(contents);
  if (close(file) == 0 && written) return true;
  unlink(path.c_str());
  return false;
}

TemporaryFolder::TemporaryFolder(const fs::path& parent) {
  std::error_code ignored;
  std::string name = fs::absolute(parent / "tilewright-XXXXXX", ignored).string();
  if (!parent.empty() && mkdtemp(name.data())) path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

std::string identity_of(const fs::path& path) {
  std::error_code missing;
  const fs::path file = fs::canonical(path, missing);
  if (missing) return "";
  const auto changed = fs::last_write_time(file, missing).time_since_epoch().count();
  return cat(file, " ", fs::file_size(file, missing), " ", static_cast<int64_t>(changed));
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace tilewright::runtime
