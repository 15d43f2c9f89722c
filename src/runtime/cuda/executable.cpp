#include "runtime/cuda/executable.h"

#include <utility>

#include "backends/cuda/codegen.h"
#include "runtime/cuda/compile.h"
#include "runtime/cuda/workspace.h"

namespace tilewright::cuda {

struct Executable::Loaded {
  Session& session;
  Code code;
  std::vector<Function> entries = {};
  int64_t sender = 0;
};

Executable::Executable(const ir::Graph& safe, const passes::Layout& layout, int device) {
  check_supported(Card(device));
  Loaded loaded = {Session::on(device), generate(safe, layout)};
  const Gpu& gpu = loaded.session.gpu;
  const OnGpu on_gpu(gpu);
  const OutsideCapture outside_capture;
  Module module = load(std::exchange(loaded.code.source, {}), gpu);
  for (const std::string& name : loaded.code.entries) {
    Function& entry = loaded.entries.emplace_back();
    driver().find_function(&entry, module, name.c_str());
    driver().set_function_attribute(entry, kDynamicSharedLimit, gpu.shared_bytes);
  }
  // An atomic on a narrow element may take the mailbox's lock.
  const auto may_lock = [](const ir::Node* node) {
    return node->op == ir::Op::Store && node->update() == ir::Update::AtomicAdd &&
           size_of(node->memory()->dtype) < 4;
  };
  if (!loaded.code.sites.empty() || ir::contains(safe.body, may_lock))
    loaded.sender = loaded.session.mailbox.enrol(safe.name, loaded.code);
  loaded_ = std::make_shared<Loaded>(std::move(loaded));
}

void Executable::launch(runtime::Arguments arguments, runtime::Host& host, void* handle) const {
  const auto stream = static_cast<Stream>(handle);
  Session& session = loaded_->session;
  session.mailbox.deliver(host);
  Plan plan(loaded_->code, arguments, {session.gpu.multiprocessors, session.gpu.shared_bytes});
  const OnGpu on_gpu(session.gpu);
  const Workspace workspace(plan.workspace_bytes(), session, stream);
  host.started = true;
  for (Launch& launch :
       std::move(plan).launches(workspace.address, session.mailbox.address(), loaded_->sender)) {
    void* parameters[] = {launch.words.data()};
    driver().launch(loaded_->entries[launch.entry], launch.blocks, 1, 1, abi::kThreads, 1, 1,
                    launch.shared_bytes, stream, parameters, nullptr);
  }
}

}  // namespace tilewright::cuda
