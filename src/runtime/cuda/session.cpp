#include "runtime/cuda/session.h"

#include <unistd.h>

#include "support/append_only_list.h"

namespace tilewright::cuda {
namespace {

AppendOnlyList<Session>& sessions() {
  static auto& all = *new AppendOnlyList<Session>;
  return all;
}

}  // namespace

Session::Session(int device) : gpu(Gpu::at(device)), mailbox(device), process_(getpid()) {}

Session& Session::on(int device) {
  Session* known = sessions().find([&](const Session& s) { return s.gpu.index == device; });
  return known ? *known : sessions().emplace(device);
}

void Session::synchronize_all(runtime::Host& host) {
  sessions().find([&](Session& session) {
    if (session.process_ == getpid()) session.synchronize(host);
    return false;
  });
}

bool Session::any_unheard() {
  return sessions().find([](const Session& session) {
    return session.process_ == getpid() && session.mailbox.address();
  });
}

void Session::synchronize(runtime::Host& host) {
  const OnGpu on_gpu(gpu);
  driver().synchronize_context();
  mailbox.deliver(host);
}

// The device's own pool gives its memory back at each synchronisation, and is slow to get it again.
Pool Session::pool() {
  if (Pool made = pool_) return made;
  const OutsideCapture outside_capture;
  const PoolProperties properties = {.device = gpu.index};
  uint64_t kept_bytes = 256 << 20;
  Pool made = nullptr;
  driver().create_pool(&made, &properties);
  driver().set_pool_attribute(made, kReleaseThreshold, &kept_bytes);
  return pool_ = made;
}

}  // namespace tilewright::cuda
