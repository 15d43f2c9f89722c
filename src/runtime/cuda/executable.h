#pragma once

#include <memory>

#include "runtime/launch.h"

namespace tilewright::cuda {

/// A kernel, compiled for one layout and loaded on one GPU.
class Executable {
 public:
  Executable(const ir::Graph& safe, const passes::Layout& layout, int device);

  /// Queues the kernel on `stream`, without waiting. Throws instead if the report of a fault in an
  /// earlier kernel has arrived.
  void launch(runtime::Arguments arguments, runtime::Host& host, void* stream) const;

 private:
  struct Loaded;
  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace tilewright::cuda
