#include "pipeline/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::pipeline {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

fs::filesystem_error failure(const char* what, const fs::path& path) {
  return {what, path, std::error_code(errno, std::generic_category())};
}

bool write_all(const File& file, std::string_view contents) {
  return file && std::fwrite(contents.data(), 1, contents.size(), file.get()) == contents.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace

std::string read_file(const fs::path& path, size_t most_bytes) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) throw failure("cannot read", path);
  std::error_code unknown;
  const uintmax_t size = fs::file_size(path, unknown);
  std::string contents;
  std::string block(1 << 16, '\0');
  while (const size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    if ((unknown ? contents.size() + count : size) > most_bytes) {
      throw ScheduleError(cat("the file is larger than the limit of ", most_bytes >> 20, " MiB"));
    }
    contents.append(block, 0, count);
  }
  if (std::ferror(file.get())) throw failure("cannot read", path);
  return contents;
}

void write_file(const fs::path& path, std::string_view contents) {
  std::error_code ignored;
  const fs::file_status old = fs::status(path, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    const File stream(std::fopen(path.c_str(), "wb"));
    if (!write_all(stream, contents)) throw failure("cannot write", path);
    return;
  }
  if (fs::exists(old) && access(path.c_str(), W_OK) != 0) throw failure("cannot write", path);

  const fs::path target = fs::exists(old) ? fs::canonical(path) : path;
  const fs::path draft = target.parent_path() / cat(".tilewright-", std::random_device()());
  const File file(std::fopen(draft.c_str(), "wbx"));
  if (!file) throw failure("cannot write", path);
  if (fs::exists(old)) fs::permissions(draft, old.permissions(), ignored);
  if (write_all(file, contents) && fsync(fileno(file.get())) == 0 &&
      std::rename(draft.c_str(), target.c_str()) == 0) {
    return;
  }
  const int cause = errno;
  fs::remove(draft, ignored);
  errno = cause;
  throw failure("cannot write", path);
}

}  // namespace tilewright::pipeline
