#include "runtime/cuda/host_copies.h"

#include <algorithm>
#include <deque>

#include "ir/launch_values.h"
#include "runtime/cuda/device_state.h"
#include "runtime/overlap.h"

namespace tilewright::cuda {
namespace {

using runtime::ByteRange;

/// A range of a GPU's memory, and its copy in pinned memory.
class PinnedCopy {
 public:
  PinnedCopy(int device, ByteRange bytes)
      : gpu_(Gpu::at(device)), begin_(bytes.begin & -kAlignment) {
    const OnGpu on_gpu(gpu_);
    void* memory = nullptr;
    driver().allocate_host(&memory, bytes.end - begin_, kHostPortable);
    copy_ = static_cast<char*>(memory);
  }

  ~PinnedCopy() {
    Context popped = nullptr;
    if (driver().push_context.unchecked(gpu_.context) != kSuccess) return;
    driver().free_host.unchecked(copy_);
    driver().pop_context.unchecked(&popped);
  }

  PinnedCopy(const PinnedCopy&) = delete;
  PinnedCopy& operator=(const PinnedCopy&) = delete;

  char* copy_of(intptr_t address) const { return copy_ + (address - begin_); }

  void fetch(ByteRange part) const {
    const OnGpu on_gpu(gpu_);
    driver().copy_to_host(copy_of(part.begin), part.begin, part.size(), nullptr);
    driver().synchronize_stream(nullptr);
  }

  void write_back(ByteRange part) const {
    const OnGpu on_gpu(gpu_);
    driver().copy_to_device(part.begin, copy_of(part.begin), part.size(), nullptr);
    driver().synchronize_stream(nullptr);
  }

 private:
  static constexpr intptr_t kAlignment = 256;

  const Gpu& gpu_;
  intptr_t begin_;
  char* copy_;
};

}  // namespace

void with_host_copies(const std::vector<CopiedArgument>& arguments, runtime::Host& host,
                      const std::function<void()>& work) {
  struct GpuTensor {
    TensorView* view;
    ByteRange bytes;
    bool written;
  };
  std::vector<GpuTensor> tensors;
  for (const auto& [argument, written] : arguments) {
    for (const TensorView& view : ir::tensors_of(*argument)) {
      if (view.device != kCpu && view.size() > 0)
        tensors.push_back({const_cast<TensorView*>(&view), ByteRange(view), written});
    }
  }
  // All GPUs and the host share one address space, so overlapping views are on one device.
  std::ranges::sort(tensors, {}, [](const GpuTensor& tensor) { return tensor.bytes.begin; });
  std::deque<PinnedCopy> buffers;
  std::vector<std::pair<const PinnedCopy*, ByteRange>> outputs;
  for (auto first = tensors.begin(); first != tensors.end();) {
    ByteRange bytes = first->bytes;
    auto last = first + 1;
    for (; last != tensors.end() && last->bytes.begin < bytes.end; ++last)
      bytes.end = std::max(bytes.end, last->bytes.end);
    DeviceState::on(first->view->device).synchronize(host);
    const PinnedCopy& buffer = buffers.emplace_back(first->view->device, bytes);
    for (; first != last; ++first) {
      buffer.fetch(first->bytes);
      if (first->written) outputs.emplace_back(&buffer, first->bytes);
      first->view->data = buffer.copy_of(reinterpret_cast<intptr_t>(first->view->data));
      first->view->device = kCpu;
    }
  }

  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  for (const auto& [buffer, part] : outputs) buffer->write_back(part);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tilewright::cuda
