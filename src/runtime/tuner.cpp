#include "runtime/tuner.h"

#include <chrono>
#include <map>
#include <set>
#include <sstream>

#include "runtime/cache.h"
#include "runtime/cuda/gpu.h"
#include "runtime/threads.h"
#include "runtime/timed_call.h"
#include "runtime/tune_search.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

using Clock = std::chrono::steady_clock;

class Tuner {
 public:
  explicit Tuner(const TuneJob& job) : job_(job) {}

  Tuning run() {
    const std::string key = cache_key();
    std::optional<BestSetting> winner;
    if (const auto text = job_.options.again ? std::nullopt : cache_.find(key))
      winner = parse(*text);
    if (!winner) {
      winner =
          search({.choices = job_.choices,
                  .open_sizes =
                      [&](size_t choice) {
                        return static_cast<int>(sizes_of(kernel_for({choice, {}}), choice).size());
                      },
                  .measure = [&](const Setting& setting) { return measure(setting); },
                  .spent =
                      [&] {
                        return std::chrono::duration<double>(Clock::now() - start_).count() /
                               job_.options.seconds;
                      },
                  .progress = job_.options.progress ? job_.options.progress : [](double) {}});
      if (!winner) std::rethrow_exception(first_refusal_);
      cache_.insert(key, cat(winner->setting.choice, " ", winner->seconds, " ",
                             winner->untuned_seconds, " ", join(winner->setting.scales, " ")));
    }
    const size_t choice = winner->setting.choice;
    const std::shared_ptr<Specialisation> kernel = kernel_for(winner->setting);
    candidate(choice).kernel->prefer(kernel, candidate(choice).arguments);
    return {choice, sizes_of(kernel, choice), winner->seconds, winner->untuned_seconds, trials_};
  }

 private:
  const Candidate& candidate(size_t choice) {
    if (!candidates_.contains(choice)) candidates_[choice] = job_.candidate(choice);
    return candidates_[choice];
  }

  std::shared_ptr<Specialisation> kernel_for(const Setting& setting) {
    std::shared_ptr<Specialisation>& kernel = kernels_[{setting.choice, setting.scales}];
    if (!kernel) kernel = candidate(setting.choice).kernel->rescaled(setting.scales);
    return kernel;
  }

  std::vector<int64_t> sizes_of(const std::shared_ptr<Specialisation>& kernel, size_t choice) {
    return kernel->open_tile_sizes(candidate(choice).arguments);
  }

  /// Calls `attempt`. An ArgumentError only means that a choice does not suit the arguments.
  void try_choice(const std::function<void()>& attempt) {
    try {
      attempt();
    } catch (const ArgumentError&) {
      if (!first_refusal_) first_refusal_ = std::current_exception();
    }
  }

  std::optional<double> measure(const Setting& setting) {
    std::optional<double> seconds;
    try_choice([&] {
      const Candidate& call = candidate(setting.choice);
      const std::shared_ptr<Specialisation> kernel = kernel_for(setting);
      if (!tried_.emplace(setting.choice, sizes_of(kernel, setting.choice)).second) return;
      job_.with_host([&](Host& host) {
        seconds = TimedCall(*kernel, call.arguments, call.stream).time(*kernel, host);
      });
      ++trials_;
    });
    return seconds;
  }

  /// Identifies the kernel, the sizes of its arguments and the machine.
  std::string cache_key() {
    std::string key;
    for (size_t choice = 0; choice < job_.choices && key.empty(); ++choice) {
      try_choice([&] {
        const Candidate& call = candidate(choice);
        const int device = call.kernel->check_call(call.arguments).device;
        key = cat("tuning\n", job_.identity, "\n", join(size_class(call.arguments), " "), "\n",
                  device == kCpu ? cat(cpu::chosen_target().name, " ", thread_count())
                                 : cuda::GpuInfo(device).name,
                  "\n", call.kernel->source(call.arguments, "ir"));
      });
    }
    if (key.empty()) std::rethrow_exception(first_refusal_);
    return key;
  }

  std::optional<BestSetting> parse(const std::string& text) const {
    std::istringstream fields(text);
    fields.imbue(std::locale::classic());
    BestSetting winner;
    if (!(fields >> winner.setting.choice >> winner.seconds >> winner.untuned_seconds) ||
        winner.setting.choice >= job_.choices)
      return {};
    for (int scale = 0; fields >> scale;) winner.setting.scales.push_back(scale);
    return winner;
  }

  const TuneJob& job_;
  const Cache cache_;
  const Clock::time_point start_ = Clock::now();
  std::map<size_t, Candidate> candidates_;
  std::map<std::pair<size_t, passes::TileScales>, std::shared_ptr<Specialisation>> kernels_;
  std::set<std::pair<size_t, std::vector<int64_t>>> tried_;
  std::exception_ptr first_refusal_;
  int trials_ = 0;
};

}  // namespace

Tuning tune(const TuneJob& job) {
  if (job.choices == 0) throw ArgumentError("there is nothing to tune: give at least one choice");
  if (!(job.options.seconds > 0))
    throw ArgumentError(cat("seconds is ", job.options.seconds, ", but must be positive"));
  return Tuner(job).run();
}

}  // namespace tilewright::runtime
