#include "runtime/cuda/gpu.h"

#include "support/append_only_list.h"
#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright::cuda {

GpuInfo::GpuInfo(int index) : index(index) {
  int count = 0;
  driver().device_count(&count);
  if (index < 0 || index >= count) {
    throw Error(cat("there is no cuda:", index, ", since the driver shows ", count,
                    count == 1 ? " GPU" : " GPUs", "; check CUDA_VISIBLE_DEVICES"));
  }
  driver().device(&handle, index);
  char text[256] = {};
  driver().device_name(text, sizeof(text) - 1, handle);
  name = text;
  const auto attribute = [&](int which) {
    int value = 0;
    driver().device_attribute(&value, which, handle);
    return value;
  };
  architecture = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  multiprocessors = attribute(kMultiprocessors);
  shared_bytes = attribute(kSharedOptIn);
}

std::string GpuInfo::description() const {
  return cat("cuda:", index, " (", name, ", sm_", architecture, ")");
}

Gpu::Gpu(int index) : GpuInfo(index) { driver().retain_primary_context(&context, handle); }

const Gpu& Gpu::at(int index) {
  static auto& known = *new AppendOnlyList<Gpu>;
  const Gpu* found = known.find([&](const Gpu& gpu) { return gpu.index == index; });
  return found ? *found : known.emplace(index);
}

OnGpu::OnGpu(const Gpu& gpu) {
  Context current = nullptr;
  driver().current_context(&current);
  if (current == gpu.context) return;
  driver().push_context(gpu.context);
  pushed_ = true;
}

OnGpu::~OnGpu() {
  Context popped = nullptr;
  if (pushed_) driver().pop_context.unchecked(&popped);
}

}  // namespace tilewright::cuda
