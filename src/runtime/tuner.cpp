#include "runtime/tuner.h"

#include <chrono>
#include <map>
#include <set>
#include <sstream>

#include "backends/cpu/target.h"
#include "runtime/cache.h"
#include "runtime/cuda/device_state.h"
#include "runtime/overlap.h"
#include "runtime/specialisation_cache.h"
#include "runtime/threads.h"
#include "runtime/tune_search.h"
#include "support/text.h"
#include "tilewright/control.h"

namespace tilewright::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kShortestBatch{200e-6};
constexpr Seconds kTimePerTrial{0.04};
constexpr int64_t kAlignment = 256;

// The copy is a kernel, so that it runs on whichever device holds the bytes.
const Kernel& copy_bytes() {
  static const Kernel kernel("copy_bytes", {"from", "to"}, [](Tensor from, Tensor to) {
    tiles(from.shape(0), [&](Span i) { to(i) = from(i); });
  });
  return kernel;
}

/// New memory for the bytes that an output spans, with the same alignment.
class OutputCopy {
 public:
  OutputCopy(const TensorView& output, void* stream) : output(output), stream_(stream) {
    const ByteRange bytes(output);
    const int64_t size = bytes.size() + kAlignment;
    if (output.device == kCpu) {
      on_cpu_ = std::make_unique<char[]>(size);
    } else {
      on_gpu_.emplace(size, cuda::DeviceState::on(output.device),
                      static_cast<cuda::Stream>(stream));
    }
    const int64_t memory =
        on_cpu_ ? reinterpret_cast<int64_t>(on_cpu_.get()) : static_cast<int64_t>(on_gpu_->address);
    shift_ = memory + ((bytes.begin - memory) & (kAlignment - 1)) - bytes.begin;
  }

  /// The same view of the new memory. `view` lies within the output's bytes.
  TensorView redirected(TensorView view) const {
    view.data = reinterpret_cast<void*>(reinterpret_cast<int64_t>(view.data) + shift_);
    return view;
  }

  /// Fills the new memory from the output.
  void restore(Host& host) const {
    const ByteRange bytes(output);
    TensorView from =
        TensorView::dense(reinterpret_cast<void*>(bytes.begin), DType::UInt8, {bytes.size()});
    from.device = output.device;
    const Argument arguments[] = {from, redirected(from)};
    SpecialisationCache::of(copy_bytes())
        ->specialise(arguments, SpecialisationCache::definition_of(copy_bytes()))
        .launch(arguments, host, stream_);
  }

  const TensorView output;

 private:
  void* stream_;
  int64_t shift_;
  std::unique_ptr<char[]> on_cpu_;
  std::optional<cuda::Workspace> on_gpu_;
};

/// By the address of the output.
using OutputCopies = std::multimap<void*, OutputCopy>;

/// Points each output in `arguments`, and each input that is also an output, at a copy. Returns
/// whether the kernel reads a copy. Whatever overlaps an output must be the very same view.
bool redirect_outputs(const Specialisation& kernel, std::span<Argument> arguments, void* stream,
                      OutputCopies& copies) {
  bool reads_outputs = false;
  for (const bool written : {true, false}) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (kernel.writes(i) != written) continue;
      for (const TensorView& view : ir::tensors_of(arguments[i])) {
        const OutputCopy* copy = nullptr;
        for (auto [at, end] = copies.equal_range(view.data); at != end; ++at) {
          if (same_elements(at->second.output, view)) copy = &at->second;
        }
        if (!copy && written && view.size() > 0) {
          const auto added =
              copies.emplace(std::piecewise_construct, std::tie(view.data), std::tie(view, stream));
          copy = &added->second;
        }
        if (!copy) continue;
        const_cast<TensorView&>(view) = copy->redirected(view);
        reads_outputs |= kernel.reads(i);
      }
    }
  }
  return reads_outputs;
}

/// The best time in seconds of a few launches, which change none of the caller's tensors.
double time_call(Specialisation& kernel, const Candidate& call, Host& host) {
  const int device = kernel.check_call(call.arguments).device;
  std::optional<cuda::OnGpu> on_gpu;
  if (device != kCpu) on_gpu.emplace(cuda::Gpu::at(device));
  std::vector<Argument> arguments(call.arguments.begin(), call.arguments.end());
  OutputCopies copies;
  const bool reads_outputs = redirect_outputs(kernel, arguments, call.stream, copies);

  const auto wait = [&] {
    if (device != kCpu) cuda::DeviceState::on(device).synchronize(host);
  };
  const auto run = [&](int calls) -> Seconds {
    for (const auto& [address, copy] : copies) {
      if (reads_outputs) copy.restore(host);
    }
    wait();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) kernel.launch(arguments, host, call.stream);
    wait();
    return Clock::now() - start;
  };
  run(1);  // compiles
  const Clock::time_point start = Clock::now();
  Seconds best = run(1);
  // Short calls are timed in batches, unless the outputs must be restored before each call.
  const int calls =
      reads_outputs ? 1 : static_cast<int>(kShortestBatch / std::max(best, Seconds(1e-6))) + 1;
  while (Clock::now() - start < kTimePerTrial && !host.interrupted())
    best = std::min(best, run(calls) / calls);
  return best.count();
}

class Tuner {
 public:
  explicit Tuner(const TuneJob& job) : job_(job) {}

  Tuning run() {
    const std::string key = cache_key();
    std::optional<BestSetting> winner;
    if (const auto text = job_.options.again ? std::nullopt : cache_.find(key))
      winner = parse(*text);
    if (!winner) {
      const auto open_sizes = [&](size_t choice) {
        return static_cast<int>(sizes_of({choice, {}}).size());
      };
      winner =
          search({.choices = job_.choices,
                  .open_sizes = open_sizes,
                  .measure = [&](const Setting& setting) { return measure(setting); },
                  .spent = [&] { return (Clock::now() - start_) / Seconds(job_.options.seconds); },
                  .progress = job_.options.progress ? job_.options.progress : [](double) {}});
      if (!winner) std::rethrow_exception(first_refusal_);
      cache_.insert(key, cat(winner->setting.choice, " ", winner->seconds, " ",
                             winner->untuned_seconds, " ", join(winner->setting.scales, " ")));
    }
    const size_t choice = winner->setting.choice;
    candidate(choice).kernel->prefer(kernel_for(winner->setting), candidate(choice).arguments);
    return {choice, sizes_of(winner->setting), winner->seconds, winner->untuned_seconds, trials_};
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

  std::vector<int64_t> sizes_of(const Setting& setting) {
    return kernel_for(setting)->open_tile_sizes(candidate(setting.choice).arguments);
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
      if (!tried_.emplace(setting.choice, sizes_of(setting)).second) return;
      job_.with_host([&](Host& host) {
        seconds = time_call(*kernel_for(setting), candidate(setting.choice), host);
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
