#pragma once

#include "runtime/cuda/device_state.h"
#include "support/text.h"

namespace tilewright::cuda {

/// Device memory that is allocated and freed in stream order, so the host need not wait for it.
/// The GPU's context must be current for both.
class Workspace {
 public:
  Workspace(int64_t bytes, DeviceState& state, Stream stream) : stream_(stream) {
    if (bytes == 0) return;
    const Status status = driver().allocate.unchecked(&address, bytes, state.pool(), stream);
    if (status == kOutOfMemory) {
      throw Error(cat("there is not enough memory on cuda:", state.gpu.index, " for ", bytes,
                      " bytes of workspace; free some, as torch.cuda.empty_cache() does, or work "
                      "through large tiles with tw.steps"));
    }
    driver().allocate.check(status);
  }

  ~Workspace() {
    if (address) driver().free.unchecked(address, stream_);
  }

  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  Address address = 0;

 private:
  Stream stream_;
};

}  // namespace tilewright::cuda
