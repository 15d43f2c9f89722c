#include "runtime/cuda/device_state.h"

#include <unistd.h>

#include "support/append_only_list.h"

namespace tilewright::cuda {
namespace {

AppendOnlyList<DeviceState>& device_states() {
  static auto& all = *new AppendOnlyList<DeviceState>;
  return all;
}

}  // namespace

DeviceState::DeviceState(int device) : gpu(Gpu::at(device)), messages(device), process_(getpid()) {}

DeviceState& DeviceState::on(int device) {
  DeviceState* known =
      device_states().find([&](const DeviceState& s) { return s.gpu.index == device; });
  return known ? *known : device_states().emplace(device);
}

void DeviceState::synchronize_all(runtime::Host& host) {
  device_states().find([&](DeviceState& state) {
    if (state.process_ == getpid()) state.synchronize(host);
    return false;
  });
}

bool DeviceState::any_kernel_can_report() {
  return device_states().find([](const DeviceState& state) {
    return state.process_ == getpid() && state.messages.mailbox_address();
  });
}

void DeviceState::synchronize(runtime::Host& host) {
  const OnGpu on_gpu(gpu);
  driver().synchronize_context();
  messages.deliver(host);
}

// The device's default pool releases its memory at each synchronisation, which makes the next
// allocation slow.
Pool DeviceState::pool() {
  if (Pool made = pool_) return made;
  const RelaxedCaptureMode relaxed;
  const PoolProperties properties = {.device = gpu.index};
  uint64_t kept_bytes = 256 << 20;
  Pool made = nullptr;
  driver().create_pool(&made, &properties);
  driver().set_pool_attribute(made, kReleaseThreshold, &kept_bytes);
  return pool_ = made;
}

}  // namespace tilewright::cuda
