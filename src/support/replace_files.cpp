#include "support/replace_files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <list>
#include <random>

#include "support/text.h"

namespace tilewright {
namespace {

namespace fs = std::filesystem;

/// A file's new contents, kept in a temporary file of the same folder until `commit` renames it.
class PendingFile {
 public:
  explicit PendingFile(const FileText& file) : file_(file) {}
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;

  ~PendingFile() {
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  void write() {
    std::error_code ignored;
    const fs::file_status old = fs::status(file_.path, ignored);
    const bool is_stream = fs::exists(old) && !fs::is_regular_file(old);
    if (fs::exists(old) && access(file_.path.c_str(), W_OK) != 0) fail();
    if (!is_stream) {
      target_ = fs::exists(old) ? fs::canonical(file_.path) : file_.path;
      temporary_ = target_.parent_path() / cat(".tilewright-", std::random_device()());
    }
    std::FILE* out =
        is_stream ? std::fopen(file_.path.c_str(), "wb") : std::fopen(temporary_.c_str(), "wbx");
    if (!out) fail();
    if (fs::is_regular_file(old)) fs::permissions(temporary_, old.permissions(), ignored);
    const std::string_view text = file_.contents;
    const bool whole = std::fwrite(text.data(), 1, text.size(), out) == text.size() &&
                       std::fflush(out) == 0 && (is_stream || fsync(fileno(out)) == 0);
    const int cause = errno;
    std::fclose(out);
    if (!whole) fail(cause);
  }

  void commit() {
    if (!temporary_.empty() && std::rename(temporary_.c_str(), target_.c_str()) != 0) fail();
    temporary_.clear();
  }

 private:
  [[noreturn]] void fail(int cause = errno) const {
    throw fs::filesystem_error("cannot write", file_.path,
                               std::error_code(cause, std::generic_category()));
  }

  const FileText& file_;
  fs::path target_;
  fs::path temporary_;
};

}  // namespace

void replace_files(std::initializer_list<FileText> files) {
  std::list<PendingFile> pending;
  for (const FileText& file : files) pending.emplace_back(file).write();
  for (PendingFile& file : pending) file.commit();
}

}  // namespace tilewright
