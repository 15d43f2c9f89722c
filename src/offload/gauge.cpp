#include "offload/gauge.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <utility>

#include "offload/worker.h"
#include "tilewright/error.h"

namespace tilewright::offload {
namespace {

/// Page faults cannot add more than a few megabytes in this time.
constexpr std::chrono::milliseconds kSamplingPeriod(2);

int64_t high_water_mark() {
  rusage used = {};
  getrusage(RUSAGE_SELF, &used);
  return int64_t{used.ru_maxrss} << 10;
}

/// The number after `key` in a file of such lines. Without a key, the number that starts the file.
std::optional<int64_t> read_number(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The names that one version of control groups gives to its files.
struct GroupFiles {
  const char *mount, *limit, *usage, *reclaimable;
};

constexpr GroupFiles kVersion1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                  "memory.usage_in_bytes", "total_inactive_file"};
constexpr GroupFiles kVersion2 = {"sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"};

}  // namespace

std::shared_ptr<MemoryGauge> ProcessGauge::create() {
  return {new ProcessGauge(), [process = getpid()](MemoryGauge* gauge) {
            if (getpid() == process) delete gauge;
          }};
}

ProcessGauge::ProcessGauge() : statistics_(open("/proc/self/statm", O_RDONLY | O_CLOEXEC)) {
  if (statistics_ < 0) throw Error("cannot measure the process's memory without /proc/self/statm");
}

ProcessGauge::~ProcessGauge() {
  pause();
  close(statistics_);
}

int64_t ProcessGauge::usage() {
  char text[128] = {};
  char* after_mapped = text;
  if (pread(statistics_, text, sizeof(text) - 1, 0) > 0) std::strtoll(text, &after_mapped, 10);
  return std::strtoll(after_mapped, nullptr, 10) * getpagesize() + UntouchedPages::total();
}

int64_t ProcessGauge::take_peak() {
  const std::lock_guard lock(mutex_);
  const int64_t mark = high_water_mark(), earlier = std::exchange(high_water_, mark);
  const int64_t sampled = sampled_.exchange(0);
  if (is_sampling_.exchange(true)) return std::max({usage(), sampled, mark > earlier ? mark : 0});
  sampler_ = std::thread([this] {
    become_background_thread();
    for (; is_sampling_; std::this_thread::sleep_for(kSamplingPeriod)) {
      // If `take_peak` comes in between, the reading belongs to the period that it has ended.
      int64_t highest = sampled_;
      if (const int64_t now = usage(); now > highest)
        sampled_.compare_exchange_strong(highest, now);
    }
  });
  return usage();
}

void ProcessGauge::trim() {
  const std::lock_guard lock(mutex_);
  trimmer_.trim();
}

void ProcessGauge::pause() {
  const std::lock_guard lock(mutex_);
  is_sampling_ = false;
  if (sampler_.joinable()) sampler_.join();
}

int64_t AllocatorGauge::take_peak() {
  const Counters now = read_();
  const std::lock_guard lock(mutex_);
  const Counters before = std::exchange(previous_, now);
  if (now.peak > before.peak) return now.peak;
  const int64_t without_frees = before.current + (now.total - before.total);
  return std::max(now.current,
                  now.peak < before.peak ? without_frees : std::min(now.peak, without_frees));
}

int64_t available_memory(const std::filesystem::path& root) {
  const std::optional<int64_t> kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) throw Error("cannot tell how much memory is free without /proc/meminfo");
  int64_t available = *kibibytes << 10;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, name);) {
    if (!controllers.empty() && controllers.find("memory") == std::string::npos) continue;
    const GroupFiles& files = controllers.empty() ? kVersion2 : kVersion1;
    // The limits of all ancestors hold. A container may see its own group at the mount point.
    for (auto group = std::filesystem::path(name).relative_path();; group = group.parent_path()) {
      const std::filesystem::path folder = root / files.mount / group;
      if (const auto limit = read_number(folder / files.limit)) {
        const int64_t used = read_number(folder / files.usage).value_or(0) -
                             read_number(folder / "memory.stat", files.reclaimable).value_or(0);
        available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
      }
      if (group.empty()) break;
    }
  }
  return available;
}

}  // namespace tilewright::offload
