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

/// A file's new contents, beside it until they take its place.
class Draft {
 public:
  explicit Draft(const FileText& file) : file_(file) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  ~Draft() {
    if (!draft_.empty()) unlink(draft_.c_str());
  }

  void write() {
    std::error_code ignored;
    const fs::file_status old = fs::status(file_.path, ignored);
    const bool is_stream = fs::exists(old) && !fs::is_regular_file(old);
    if (fs::exists(old) && access(file_.path.c_str(), W_OK) != 0) fail();
    if (!is_stream) {
      target_ = fs::exists(old) ? fs::canonical(file_.path) : file_.path;
      draft_ = target_.parent_path() / cat(".tilewright-", std::random_device()());
    }
    std::FILE* out =
        is_stream ? std::fopen(file_.path.c_str(), "wb") : std::fopen(draft_.c_str(), "wbx");
    if (!out) fail();
    if (fs::is_regular_file(old)) fs::permissions(draft_, old.permissions(), ignored);
    const std::string_view text = file_.contents;
    const bool whole = std::fwrite(text.data(), 1, text.size(), out) == text.size() &&
                       std::fflush(out) == 0 && (is_stream || fsync(fileno(out)) == 0);
    const int cause = errno;
    std::fclose(out);
    if (!whole) fail(cause);
  }

  void publish() {
    if (!draft_.empty() && std::rename(draft_.c_str(), target_.c_str()) != 0) fail();
    draft_.clear();
  }

 private:
  [[noreturn]] void fail(int cause = errno) const {
    throw fs::filesystem_error("cannot write", file_.path,
                               std::error_code(cause, std::generic_category()));
  }

  const FileText& file_;
  fs::path target_;
  fs::path draft_;
};

}  // namespace

void replace_files(std::initializer_list<FileText> files) {
  std::list<Draft> drafts;
  for (const FileText& file : files) drafts.emplace_back(file).write();
  for (Draft& draft : drafts) draft.publish();
}

}  // namespace tilewright
