#include "runtime/launch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "ir/launch_values.h"
#include "ir/printer.h"
#include "runtime/compiler.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

namespace abi = cpu::abi;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

static_assert(sizeof(abi::View) == sizeof(TensorView) &&
              offsetof(abi::View, strides) == offsetof(TensorView, strides));

constexpr double kWorkPerChunk = 4 * abi::kWorthSharing;

// A launch that moves this many bytes uses streaming stores. The size is fixed, since virtual
// machines misreport their share of the last-level cache.
constexpr double kStreamingBytes = 48 << 20;

/// The state that the threads of one launch share.
class LaunchState {
 public:
  LaunchState(const cpu::Code& code, bool streams, Host& host)
      : code(code), streams(streams), host_(host) {}

  bool is_running() const { return !stopped_.load(std::memory_order_relaxed); }

  /// Passes on prints and looks for an interrupt, if that is due. For the launching thread only.
  void poll_host() {
    const Clock::time_point now = Clock::now();
    if (!last_poll_) last_poll_ = now;
    if (now - *last_poll_ < Host::kPollInterval || !is_running()) return;
    last_poll_ = now;
    flush();
    if (host_.interrupted()) stopped_ = true;
  }

  void fail(const std::function<std::string()>& explain, bool fatal) {
    if (fatal) stopped_ = true;
    if (!failed_.load(std::memory_order_relaxed) && !failed_.exchange(true)) failure = explain();
  }

  void print(const std::string& line) {
    const std::lock_guard lock(mutex_);
    printed_ += line + "\n";
  }

  void flush() {
    std::unique_lock lock(mutex_);
    const std::string text = std::exchange(printed_, {});
    lock.unlock();
    if (!text.empty()) host_.print(text);
  }

  const cpu::Code& code;
  const bool streams;
  std::optional<std::string> failure;

 private:
  Host& host_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> failed_ = false;
  std::optional<Clock::time_point> last_poll_;
  std::mutex mutex_;
  std::string printed_;
};

/// The callbacks through which one thread of the kernel reaches memory, threads and the host.
class LaunchThread : public abi::Worker {
 public:
  LaunchThread(LaunchState& state, bool launching)
      : abi::Worker{nullptr,   on_grow,  on_poll,        on_parallel,
                    on_report, on_print, thread_count(), state.streams},
        state_(state),
        memory_(state.code.scratch_slots),
        launching_(launching) {
    scratch = memory_.slots();
  }

 private:
  static LaunchThread& self(abi::Worker* worker) { return *static_cast<LaunchThread*>(worker); }

  static bool on_grow(abi::Worker* worker, int slot, int64_t bytes) {
    if (self(worker).memory_.grow(slot, bytes)) return true;
    self(worker).state_.fail(
        [&] {
          return cat("there is not enough memory for a tile of ", bytes,
                     " bytes; work through it with tw.steps");
        },
        true);
    return false;
  }

  static bool on_poll(abi::Worker* worker) {
    if (self(worker).launching_) self(worker).state_.poll_host();
    return self(worker).state_.is_running();
  }

  static void on_report(abi::Worker* worker, int site, const int64_t* values) {
    const ir::Node* check = self(worker).state_.code.sites[site];
    const auto explain = [&] {
      return check_message(check, [&](size_t i) { return ir::Scalar{values[i]}; });
    };
    self(worker).state_.fail(explain, check->is_fatal());
  }

  static void on_print(abi::Worker* worker, int site, const abi::View* values) {
    const ir::Node* print = self(worker).state_.code.sites[site];
    std::vector<std::string> shown;
    for (const ir::Node* buffer : print->values()) {
      const auto shape = std::span(values->shape).first(buffer->rank());
      const char* data = static_cast<const char*>(values++->data);
      shown.push_back(ir::tile_text(shape, buffer->dtype, [&](int64_t i) {
        return ir::read_element(data + i * size_of(buffer->dtype), buffer->dtype);
      }));
    }
    self(worker).state_.print(ir::fill_in(print, shown));
  }

  static bool on_parallel(abi::Worker* worker, int64_t count, double work, abi::LoopBody body,
                          const void* closure) {
    const int threads = work < abi::kWorthSharing || count < 2 ? 1 : thread_count();
    if (threads > 1) {
      self(worker).run_on_threads(count, work, threads, body, closure);
    } else if (count > 0) {
      body(closure, worker, 0, count);
    }
    return self(worker).state_.is_running();
  }

  // Each thread starts on the iterations that PyTorch would give it, whose data its cache may still
  // hold, and then steals chunks from the other threads.
  void run_on_threads(int64_t count, double work, int threads, abi::LoopBody body,
                      const void* closure) {
    struct alignas(64) Share {
      std::atomic<int64_t> next;
      int64_t end;
    };
    std::vector<Share> shares(threads);
    const int64_t each = (count + threads - 1) / threads;
    for (int i = 0; i < threads; ++i) {
      shares[i].next = i * each;
      shares[i].end = std::min(count, (i + 1) * each);
    }
    const auto chunks =
        static_cast<int64_t>(std::clamp(work / threads / kWorkPerChunk, 2.0, 256.0));
    const int64_t chunk = (each + chunks - 1) / chunks;
    std::atomic<int> busy_threads = 0;

    const auto drain = [&](LaunchThread& worker, int first) {
      for (int i = 0; i < threads; ++i) {
        Share& from = shares[(first + i) % threads];
        while (from.next < from.end && on_poll(&worker)) {
          const int64_t begin = from.next.fetch_add(chunk);
          if (begin < from.end) body(closure, &worker, begin, std::min(begin + chunk, from.end));
        }
      }
    };
    on_each_thread([&](int thread) {
      if (thread == 0) {
        drain(*this, 0);
        return wait_for(busy_threads);
      }
      ++busy_threads;
      LaunchThread helper(state_, false);
      drain(helper, thread);
      --busy_threads;
    });
  }

  // The launching thread must keep polling for Ctrl-C, which it could not do at OpenMP's barrier.
  void wait_for(const std::atomic<int>& busy_threads) {
    for (const Clock::time_point start = Clock::now(); busy_threads > 0;) {
      state_.poll_host();
      const Clock::duration waited = Clock::now() - start;
      if (waited > 10ms) {
        std::this_thread::sleep_for(200us);
      } else if (waited > 20us) {
        std::this_thread::yield();
      }
    }
  }

  LaunchState& state_;
  ScratchMemory memory_;
  bool launching_;
};

/// Returns the first failure that the kernel reported.
std::optional<std::string> run_entry(abi::Entry entry, const cpu::Code& code, Arguments arguments,
                                     Host& host) {
  std::vector<abi::Argument> packed(arguments.size());
  double bytes = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto tensors = ir::tensors_of(arguments[i]);
    for (const TensorView& view : tensors)
      bytes += 1.0 * size_of(view.dtype) * static_cast<double>(view.size());
    packed[i] = {reinterpret_cast<const abi::View*>(tensors.data()),
                 tensors.empty() ? ir::scalar_of(arguments[i]).integer : std::ssize(tensors)};
  }
  LaunchState state(code, bytes >= kStreamingBytes, host);
  LaunchThread worker(state, true);
  host.started = true;
  entry(&worker, packed.data());
  state.flush();
  return std::move(state.failure);
}

}  // namespace

void Host::print(const std::string& text) noexcept {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

Executable compile_for_cpu(const ir::Graph& safe, const passes::Layout& layout) {
  const cpu::Target& target = cpu::chosen_target();
  const std::shared_ptr<ir::Graph> lowered = safe.clone();  // owns the nodes of `code.sites`
  passes::lower(*lowered, layout);
  cpu::Code code = cpu::generate(*lowered, target);
  const std::shared_ptr<void> entry = load_entry(std::exchange(code.source, {}), target);
  return [lowered, code, entry](Arguments arguments, Host& host, void* /*stream*/) {
    const auto function = reinterpret_cast<abi::Entry>(entry.get());
    if (const auto failure = run_entry(function, code, arguments, host))
      throw ArgumentError(cat(*failure, "\n", summary(*lowered, arguments)));
  };
}

std::string check_message(const ir::Node* check, const std::function<ir::Scalar(size_t)>& value) {
  std::vector<std::string> shown;
  for (const ir::Node* node : check->values())
    shown.push_back(ir::to_text(value(shown.size()), node->dtype));
  return check->where.annotate(ir::fill_in(check, shown));
}

}  // namespace tilewright::runtime
