#include "runtime/timed_call.h"

#include <chrono>
#include <map>

#include "runtime/cuda/workspace.h"
#include "runtime/overlap.h"
#include "runtime/specialisation_cache.h"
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

}  // namespace

/// New memory for the bytes that an output spans, with the same alignment.
class TimedCall::OutputCopy {
 public:
  OutputCopy(const TensorView& view, void* stream) : stream_(static_cast<cuda::Stream>(stream)) {
    const ByteRange bytes(view);
    original_ =
        TensorView::dense(reinterpret_cast<void*>(bytes.begin), DType::UInt8, {bytes.size()});
    original_.device = view.device;
    const int64_t size = bytes.size() + kAlignment;
    if (view.device == kCpu) {
      on_cpu_ = std::make_unique<char[]>(size);
    } else {
      on_gpu_.emplace(size, cuda::DeviceState::on(view.device), stream_);
    }
    const int64_t memory =
        on_cpu_ ? reinterpret_cast<int64_t>(on_cpu_.get()) : static_cast<int64_t>(on_gpu_->address);
    copy_ = original_;
    copy_.data = reinterpret_cast<void*>(memory + ((bytes.begin - memory) & (kAlignment - 1)));
  }

  void redirect(TensorView& view) const {
    view.data = static_cast<char*>(copy_.data) +
                (static_cast<char*>(view.data) - static_cast<char*>(original_.data));
  }

  void restore(Host& host) const {
    const Argument arguments[] = {original_, copy_};
    SpecialisationCache::of(copy_bytes())
        ->specialise(arguments, SpecialisationCache::definition_of(copy_bytes()))
        .launch(arguments, host, stream_);
  }

 private:
  cuda::Stream stream_;
  TensorView original_;
  TensorView copy_;
  std::unique_ptr<char[]> on_cpu_;
  std::optional<cuda::Workspace> on_gpu_;
};

TimedCall::TimedCall(const Specialisation& kernel, Arguments arguments, void* stream)
    : arguments_(arguments.begin(), arguments.end()),
      stream_(stream),
      device_(kernel.check_call(arguments).device) {
  if (device_ != kCpu) on_gpu_.emplace(cuda::Gpu::at(device_));
  // `check_call` has made sure that whatever overlaps an output is the very same view.
  std::multimap<void*, std::pair<TensorView, const OutputCopy*>> outputs;
  for (const bool written : {true, false}) {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (kernel.writes(i) != written) continue;
      for (const TensorView& view : ir::tensors_of(arguments_[i])) {
        const OutputCopy* copy = nullptr;
        for (auto [at, end] = outputs.equal_range(view.data); at != end; ++at) {
          if (same_elements(at->second.first, view)) copy = at->second.second;
        }
        if (!copy && written && view.size() > 0) {
          copy = &copies_.emplace_back(view, stream);
          outputs.emplace(view.data, std::pair(view, copy));
        }
        if (!copy) continue;
        copy->redirect(const_cast<TensorView&>(view));
        reads_outputs_ |= kernel.reads(i);
      }
    }
  }
}

TimedCall::~TimedCall() = default;

void TimedCall::wait(Host& host) const {
  if (device_ != kCpu) cuda::DeviceState::on(device_).synchronize(host);
}

void TimedCall::restore(Host& host) {
  for (const OutputCopy& copy : copies_) {
    if (reads_outputs_) copy.restore(host);
  }
  wait(host);
}

double TimedCall::time(Specialisation& kernel, Host& host) {
  const auto run = [&](int calls) -> Seconds {
    restore(host);
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) kernel.launch(arguments_, host, stream_);
    wait(host);
    return Clock::now() - start;
  };
  run(1);
  const Clock::time_point start = Clock::now();
  Seconds best = run(1);
  // Short calls are timed in batches, unless the outputs must be restored before each call.
  const int calls =
      reads_outputs_ ? 1 : static_cast<int>(kShortestBatch / std::max(best, Seconds(1e-6))) + 1;
  while (Clock::now() - start < kTimePerTrial && !host.interrupted())
    best = std::min(best, run(calls) / calls);
  return best.count();
}

}  // namespace tilewright::runtime
