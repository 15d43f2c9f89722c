// Preloaded into a process, this makes its direct I/O as slow as one disk of a given bandwidth.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <thread>

namespace {

double bytes_a_second = 0;
std::mutex disk;

ssize_t transfer(long call, int file, const void* bytes, size_t count, off_t offset) {
  if (bytes_a_second == 0 || (fcntl(file, F_GETFL) & O_DIRECT) == 0) {
    return syscall(call, file, bytes, count, offset);
  }
  const std::lock_guard lock(disk);
  const auto due =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(count / bytes_a_second);
  const ssize_t done = syscall(call, file, bytes, count, offset);
  std::this_thread::sleep_until(due);
  return done;
}

}  // namespace

extern "C" {

void slow_disk_to(double bandwidth) { bytes_a_second = bandwidth; }

ssize_t pread(int file, void* bytes, size_t count, off_t offset) {
  return transfer(SYS_pread64, file, bytes, count, offset);
}

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return transfer(SYS_pwrite64, file, bytes, count, offset);
}
}
