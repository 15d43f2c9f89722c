#include "runtime/cuda/compile.h"

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/cuda/codegen.h"
#include "runtime/cache.h"
#include "runtime/cuda/device_state.h"
#include "support/append_only_list.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

/// Machine code needs no work from the driver, which may be older than NVRTC. Only a card that is
/// newer than NVRTC gets PTX, which its driver then compiles.
struct NvrtcTarget {
  explicit NvrtcTarget(const GpuInfo& card) {
    int count = 0;
    nvrtc().architecture_count(&count);
    std::vector<int> known(count);
    nvrtc().architectures(known.data());
    for (const int each : known) {
      if (each <= card.architecture) architecture = std::max(architecture, each);
    }
    if (architecture == 0) {
      throw Error(cat("NVRTC ", version_text(nvrtc().version), " no longer compiles for ",
                      card.description(), "; install an older one"));
    }
    exact = architecture == card.architecture;
  }

  std::vector<std::string> options() const {
    return {cat("--gpu-architecture=", exact ? "sm_" : "compute_", architecture), "--std=c++17",
            "--device-as-default-execution-space"};
  }

  int architecture = 0;
  bool exact = false;
};

std::string output(Program program, const Api::Symbol<Program, size_t*>& measure,
                   const Api::Symbol<Program, char*>& fetch) {
  size_t size = 0;
  measure(program, &size);
  std::string bytes(size, '\0');
  fetch(program, bytes.data());
  return bytes;
}

/// Polls for an interrupt on behalf of NVRTC, through which no exception may pass.
struct Cancellation {
  static int is_wanted(void* payload, void*) {
    auto& [mutex, interrupt] = *static_cast<Cancellation*>(payload);
    const std::lock_guard lock(mutex);
    try {
      if (!interrupt) poll_interrupt();
    } catch (...) {
      interrupt = std::current_exception();
    }
    return interrupt ? 1 : 0;
  }

  std::mutex mutex;
  std::exception_ptr interrupt;
};

std::string compile(const std::string& source, const NvrtcTarget& target) {
  const Nvrtc& api = nvrtc();
  Program program = nullptr;
  api.create(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  const std::unique_ptr<Program, Status (*)(Program*)> owner(&program, api.destroy.unchecked);

  const std::vector<std::string> options = target.options();
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());
  Cancellation cancellation;
  if (api.set_flow_callback) api.set_flow_callback(program, Cancellation::is_wanted, &cancellation);
  const Status status = api.compile.unchecked(program, std::ssize(pointers), pointers.data());
  if (cancellation.interrupt) std::rethrow_exception(cancellation.interrupt);
  if (status == kSuccess) {
    return target.exact ? output(program, api.cubin_size, api.cubin)
                        : output(program, api.ptx_size, api.ptx);
  }
  constexpr size_t kMostShown = 3000;
  const std::string log = output(program, api.log_size, api.log).substr(0, kMostShown).c_str();
  if (status == kCompilationFailed)
    throw InternalError(cat("NVRTC ", version_text(api.version), " rejects a kernel:\n", log));
  throw Error(cat("NVRTC cannot compile (status ", status, "); reinstall ", api.path, "\n", log));
}

/// Compiles CUDA C++ for the current context's GPU, or finds it in the cache, and loads it. The
/// module is never unloaded, as a CUDA graph may launch it at any later time.
Module load(const std::string& source, const GpuInfo& card) {
  const NvrtcTarget target(card);
  const runtime::Cache cache;
  const std::string key = cat("NVRTC ", nvrtc().version, " ", runtime::identity_of(nvrtc().path),
                              "\n", join(target.options(), " "), "\n", source);
  std::optional<std::string> image = cache.find(key);
  const bool fresh = !image;
  if (fresh) image = compile(source, target);
  Module module = nullptr;
  driver().load_module(&module, image->c_str());
  if (fresh) cache.insert(key, *image);
  return module;
}

/// A kernel's code for the calls that match its assumptions, loaded on one GPU.
class Variant {
 public:
  Variant(Code code, const std::string& name, DeviceState& state)
      : code_(std::move(code)), state_(state) {
    const OnGpu loading(state.gpu);
    const RelaxedCaptureMode relaxed;
    Module module = load(std::exchange(code_.source, {}), state.gpu);
    for (const std::string& entry : code_.entries) {
      driver().find_function(&entries_.emplace_back(), module, entry.c_str());
      driver().set_function_attribute(entries_.back(), kDynamicSharedLimit, state.gpu.shared_bytes);
    }
    if (code_.uses_mailbox) sender_ = state.register_sender(name, code_);
  }

  bool serves(runtime::Arguments arguments) const { return code_.assumptions->match(arguments); }

  void launch(runtime::Arguments arguments, runtime::Host& host, Stream stream) const {
    state_.deliver_messages(host);
    Plan plan(code_, arguments, {state_.gpu.multiprocessors, state_.gpu.shared_bytes});
    const OnGpu on_gpu(state_.gpu);
    const Workspace workspace(plan.workspace_bytes(), state_, stream);
    host.started = true;
    for (Launch& launch :
         std::move(plan).launches(workspace.address, state_.mailbox_address(), sender_)) {
      void* parameters[] = {launch.words.data()};
      driver().launch(entries_[launch.entry], launch.blocks, 1, 1, launch.threads, 1, 1,
                      launch.shared_bytes, stream, parameters, nullptr);
    }
  }

 private:
  Code code_;
  DeviceState& state_;
  std::vector<Function> entries_;
  int64_t sender_ = 0;
};

}  // namespace

runtime::Executable compile_for_gpu(const ir::Graph& safe, const passes::Layout& layout,
                                    int device) {
  if (const GpuInfo card(device); card.architecture < kOldestArchitecture) {
    throw Error(cat(card.description(), " is too old: kernels need sm_", kOldestArchitecture,
                    " (Ampere) or later. Use a newer card, or move the tensors to the CPU"));
  }
  const auto variants = std::make_shared<AppendOnlyList<Variant>>();
  return [&state = DeviceState::on(device), graph = safe.shared_from_this(), layout, variants](
             runtime::Arguments arguments, runtime::Host& host, void* stream) {
    const Variant* variant =
        variants->find([&](const Variant& known) { return known.serves(arguments); });
    if (!variant)
      variant = &variants->emplace(generate(*graph, layout, arguments), graph->name, state);
    variant->launch(arguments, host, static_cast<Stream>(stream));
  };
}

std::string describe_gpus() {
  std::vector<std::string> parts;
  try {
    int count = 0;
    driver().device_count(&count);
    for (int index = 0; index < count; ++index) {
      const GpuInfo card(index);
      parts.push_back(card.description() +
                      (card.architecture < kOldestArchitecture ? ", too old for kernels" : ""));
    }
    parts.push_back("driver for CUDA " + version_text(driver().version));
    parts.push_back("NVRTC " + version_text(nvrtc().version));
  } catch (const Error& error) {
    parts.push_back(cat(parts.empty() ? "none: " : "", error.what()));
  }
  return join(parts, "; ");
}

}  // namespace tilewright::cuda
