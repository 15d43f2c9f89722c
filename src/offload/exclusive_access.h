#pragma once

#include "offload/engine.h"
#include "tilewright/error.h"

namespace tilewright::offload {

/// Locks the engine. A plain mutex will not do: a garbage collector can destroy a `SaveHandle` on
/// any thread at any time, even within a call to a `Storage`, and that must never wait.
class Engine::ExclusiveAccess {
 public:
  explicit ExclusiveAccess(Engine& engine) : engine_(engine) {
    if (engine.is_in_forked_child())
      throw Error("a graph that was offloaded cannot be used after a fork");
    const std::thread::id self = std::this_thread::get_id();
    std::unique_lock lock(engine.mutex_);
    if (engine.owner_ == self)
      throw Error("a finaliser or signal handler re-entered the offloader");
    engine.access_released_.wait(lock, [&] { return engine.owner_ == std::thread::id(); });
    engine.owner_ = self;
  }

  ExclusiveAccess(Engine& engine, Stream stream) : ExclusiveAccess(engine) {
    engine.residency_.set_stream(stream);
  }
  ExclusiveAccess(const ExclusiveAccess&) = delete;
  ~ExclusiveAccess() { engine_.release_access(); }

 private:
  Engine& engine_;
};

}  // namespace tilewright::offload
