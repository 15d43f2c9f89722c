#include "runtime/cuda/executable.h"

#include <utility>

#include "backends/cuda/codegen.h"
#include "runtime/cuda/compile.h"
#include "runtime/cuda/workspace.h"

namespace tilewright::cuda {

struct Executable::Loaded {
  DeviceState& state;
  Code code;
  std::vector<Function> entries = {};
  int64_t sender = 0;
};

Executable::Executable(const ir::Graph& safe, const passes::Layout& layout, int device) {
  check_supported(GpuInfo(device));
  Loaded loaded = {DeviceState::on(device), generate(safe, layout)};
  const Gpu& gpu = loaded.state.gpu;
  const OnGpu on_gpu(gpu);
  const RelaxedCaptureMode relaxed;
  Module module = load(std::exchange(loaded.code.source, {}), gpu);
  for (const std::string& name : loaded.code.entries) {
    Function& entry = loaded.entries.emplace_back();
    driver().find_function(&entry, module, name.c_str());
    driver().set_function_attribute(entry, kDynamicSharedLimit, gpu.shared_bytes);
  }
  if (loaded.code.uses_mailbox)
    loaded.sender = loaded.state.messages.register_kernel(safe.name, loaded.code);
  loaded_ = std::make_shared<Loaded>(std::move(loaded));
}

void Executable::launch(runtime::Arguments arguments, runtime::Host& host, void* handle) const {
  const auto stream = static_cast<Stream>(handle);
  DeviceState& state = loaded_->state;
  state.messages.deliver(host);
  Plan plan(loaded_->code, arguments, {state.gpu.multiprocessors, state.gpu.shared_bytes});
  const OnGpu on_gpu(state.gpu);
  const Workspace workspace(plan.workspace_bytes(), state, stream);
  host.started = true;
  for (Launch& launch : std::move(plan).launches(
           workspace.address, state.messages.mailbox_address(), loaded_->sender)) {
    void* parameters[] = {launch.words.data()};
    driver().launch(loaded_->entries[launch.entry], launch.blocks, 1, 1, abi::kThreads, 1, 1,
                    launch.shared_bytes, stream, parameters, nullptr);
  }
}

}  // namespace tilewright::cuda
