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

void HostCopies::add(Argument& argument, bool written) {
  for (const TensorView& view : ir::tensors_of(argument)) {
    if (view.device != kCpu && view.size() > 0)
      tensors_.push_back({const_cast<TensorView*>(&view), written});
  }
}

void HostCopies::on_host(runtime::Host& host, const std::function<void()>& work) {
  // All GPUs and the host share one address space, so overlapping views are on one device.
  std::sort(tensors_.begin(), tensors_.end(), [](GpuTensor a, GpuTensor b) {
    return ByteRange(*a.view).begin < ByteRange(*b.view).begin;
  });
  std::deque<PinnedCopy> buffers;
  std::vector<std::pair<const PinnedCopy*, ByteRange>> outputs;
  for (auto first = tensors_.begin(); first != tensors_.end();) {
    ByteRange bytes(*first->view);
    auto last = first + 1;
    for (; last != tensors_.end() && ByteRange(*last->view).begin < bytes.end; ++last)
      bytes.end = std::max(bytes.end, ByteRange(*last->view).end);
    DeviceState::on(first->view->device).synchronize(host);
    const PinnedCopy& buffer = buffers.emplace_back(first->view->device, bytes);
    for (; first != last; ++first) {
      buffer.fetch(ByteRange(*first->view));
      if (first->written) outputs.emplace_back(&buffer, ByteRange(*first->view));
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
