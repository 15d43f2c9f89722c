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

// Bytes. A fixed size, since virtual machines misreport their share of the last cache.
constexpr double kBeyondTheCache = 48 << 20;

/// What the threads of one launch share.
class Run {
 public:
  Run(const cpu::Code& code, bool streams, Host& host)
      : code(code), streams(streams), host_(host) {}

  bool going() const { return !stopped_.load(std::memory_order_relaxed); }

  /// On the launching thread only.
  void attend_to_host() {
    const Clock::time_point now = Clock::now();
    if (!attended_) attended_ = now;
    if (now - *attended_ < Host::kPatience || !going()) return;
    attended_ = now;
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
  std::optional<Clock::time_point> attended_;
  std::mutex mutex_;
  std::string printed_;
};

class Worker : public abi::Worker {
 public:
  Worker(Run& run, bool launching)
      : abi::Worker{nullptr, on_grow, on_poll, on_parallel, on_report, on_print, run.streams},
        run_(run),
        memory_(run.code.scratch_slots),
        launching_(launching) {
    scratch = memory_.slots();
  }

 private:
  static Worker& self(abi::Worker* worker) { return *static_cast<Worker*>(worker); }

  static bool on_grow(abi::Worker* worker, int slot, int64_t bytes) {
    if (self(worker).memory_.grow(slot, bytes)) return true;
    self(worker).run_.fail(
        [&] {
          return cat("there is not enough memory for a tile of ", bytes,
                     " bytes; work through it with tw.steps");
        },
        true);
    return false;
  }

  static bool on_poll(abi::Worker* worker) {
    if (self(worker).launching_) self(worker).run_.attend_to_host();
    return self(worker).run_.going();
  }

  static void on_report(abi::Worker* worker, int site, const int64_t* values) {
    const ir::Node* check = self(worker).run_.code.sites[site];
    const auto explain = [&] {
      std::vector<std::string> shown;
      for (const ir::Node* value : check->values())
        shown.push_back(ir::to_text({values[shown.size()]}, value->dtype));
      return check->where.annotate(ir::fill_in(check, shown));
    };
    self(worker).run_.fail(explain, check->is_fatal());
  }

  static void on_print(abi::Worker* worker, int site, const abi::View* values) {
    const ir::Node* print = self(worker).run_.code.sites[site];
    std::vector<std::string> shown;
    for (const ir::Node* buffer : print->values()) {
      const auto shape = std::span(values->shape).first(buffer->rank());
      const char* data = static_cast<const char*>(values++->data);
      shown.push_back(ir::tile_text(shape, buffer->dtype, [&](int64_t i) {
        return ir::read_element(data + i * size_of(buffer->dtype), buffer->dtype);
      }));
    }
    self(worker).run_.print(ir::fill_in(print, shown));
  }

  static bool on_parallel(abi::Worker* worker, int64_t count, double work, abi::LoopBody body,
                          const void* closure) {
    const int threads = work < abi::kWorthSharing || count < 2 ? 1 : thread_count();
    if (threads > 1) {
      self(worker).share(count, work, threads, body, closure);
    } else if (count > 0) {
      body(closure, worker, 0, count);
    }
    return self(worker).run_.going();
  }

  // Each thread starts on the share that PyTorch would give it, which its cache may still hold, and
  // then helps the others.
  void share(int64_t count, double work, int threads, abi::LoopBody body, const void* closure) {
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
    std::atomic<int> helping = 0;

    const auto drain = [&](Worker& worker, int first) {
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
        return wait_for(helping);
      }
      ++helping;
      Worker helper(run_, false);
      drain(helper, thread);
      --helping;
    });
  }

  // Waiting at OpenMP's barrier instead would leave nobody to hear Ctrl-C.
  void wait_for(const std::atomic<int>& helping) {
    for (const Clock::time_point start = Clock::now(); helping > 0;) {
      run_.attend_to_host();
      const Clock::duration waited = Clock::now() - start;
      if (waited > 10ms) {
        std::this_thread::sleep_for(200us);
      } else if (waited > 20us) {
        std::this_thread::yield();
      }
    }
  }

  Run& run_;
  Scratch memory_;
  bool launching_;
};

}  // namespace

void Host::print(const std::string& text) noexcept {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

std::optional<std::string> launch(abi::Entry entry, const cpu::Code& code, Arguments arguments,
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
  Run run(code, bytes >= kBeyondTheCache, host);
  Worker worker(run, true);
  host.started = true;
  entry(&worker, packed.data());
  run.flush();
  return std::move(run.failure);
}

}  // namespace tilewright::runtime
