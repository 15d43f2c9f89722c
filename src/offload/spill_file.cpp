#include "offload/spill_file.h"

#include <fcntl.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "runtime/files.h"
#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// Returns a descriptor, or -1 and sets errno.
int open_nameless(const fs::path& folder, [[maybe_unused]] Io io = Io::kNative) {
#ifdef O_TMPFILE
  if (io == Io::kNative) {
    const int file = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (file >= 0) return file;
  }
#endif
  std::string name = folder / "tilewright-XXXXXX";
  const int named = mkostemp(name.data(), O_CLOEXEC);
  if (named >= 0) unlink(name.c_str());
  return named;
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

bool is_in_memory([[maybe_unused]] const fs::path& folder) {
#ifdef __linux__
  struct statfs status = {};
  return statfs(folder.c_str(), &status) == 0 &&
         (status.f_type == TMPFS_MAGIC || status.f_type == RAMFS_MAGIC);
#else
  return false;
#endif
}

fs::path default_folder() {
  const std::string places[] = {runtime::environment("TMPDIR"), "/var/tmp", "/tmp",
                                runtime::environment("HOME"), "."};
  for (const std::string& place : places) {
    if (place.empty() || is_in_memory(place)) continue;
    if (const int file = open_nameless(place); file >= 0) {
      close(file);
      return fs::absolute(place);
    }
  }
  return {};
}

SpillFile::SpillFile(const fs::path& folder, Io io)
    : folder_(folder), descriptor_(open_nameless(folder, io)) {
  if (descriptor_ < 0) throw Error(cat("cannot create a file in ", folder, ": ", last_error()));
  if (io == Io::kNative) set_direct(true);
}

SpillFile::~SpillFile() {
  // A forked child, such as a data loader's, would otherwise keep the space.
  [[maybe_unused]] const int status = ftruncate(descriptor_, 0);
  close(descriptor_);
}

#ifdef O_DIRECT
bool SpillFile::set_direct(bool direct) const {
  return fcntl(descriptor_, F_SETFL, direct ? O_DIRECT : 0) == 0;
}
bool SpillFile::is_direct() const { return (fcntl(descriptor_, F_GETFL) & O_DIRECT) != 0; }
#elif defined(F_NOCACHE)
bool SpillFile::set_direct(bool direct) const { return fcntl(descriptor_, F_NOCACHE, direct) == 0; }
bool SpillFile::is_direct() const { return false; }
#else
bool SpillFile::set_direct(bool) const { return false; }
bool SpillFile::is_direct() const { return false; }
#endif

template <class Byte, class Move>
void SpillFile::transfer(std::span<Byte> blocks, int64_t offset, const char* verb,
                         Move move) const {
  const auto fail = [&](const std::string& reason) {
    throw Error(cat("cannot ", verb, " the offload file in ", folder_, ": ", reason));
  };
  for (size_t done = 0; done < blocks.size();) {
    const bool direct = is_direct();
    const ssize_t count = move(descriptor_, &blocks[done], blocks.size() - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    // Some file systems accept the flag and then refuse the transfer.
    if (count < 0 && errno == EINVAL && direct && set_direct(false)) continue;
    if (count <= 0) fail(count < 0 ? last_error() : "it ends early");
    done += count;
  }
#ifdef POSIX_FADV_DONTNEED
  if (blocks.empty() || is_direct()) return;
  // Only clean pages can be dropped, and a buffered write reports its errors only now.
  if (std::is_const_v<Byte> && fdatasync(descriptor_) != 0) fail(last_error());
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
#endif
}

void SpillFile::write(std::span<const std::byte> blocks, int64_t offset) const {
  transfer(blocks, offset, "write to", pwrite);
}

void SpillFile::read(std::span<std::byte> blocks, int64_t offset) const {
  transfer(blocks, offset, "read", pread);
}

}  // namespace tilewright::offload
