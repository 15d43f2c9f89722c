#include "runtime/outputs.h"

#include <algorithm>
#include <new>

#include "runtime/cuda/device_state.h"
#include "support/text.h"

namespace tilewright::runtime {
namespace {

std::shared_ptr<void> allocate_bytes(int64_t bytes, int device, void* stream) {
  if (device == kCpu) {
    constexpr std::align_val_t kCacheLine{64};
    return {::operator new(bytes, kCacheLine),
            [](void* data) { ::operator delete(data, kCacheLine); }};
  }
  const cuda::Gpu& gpu = cuda::Gpu::at(device);
  const cuda::OnGpu current(gpu);
  const auto* workspace =
      new cuda::Workspace(bytes, cuda::DeviceState::on(device), static_cast<cuda::Stream>(stream));
  return {reinterpret_cast<void*>(workspace->address), [workspace, &gpu](void* /*data*/) {
            const cuda::OnGpu still_current(gpu);
            delete workspace;
          }};
}

Array allocate_array(const ir::Parameter& output, const std::vector<int64_t>& shape, int16_t device,
                     void* stream) {
  TensorView view = TensorView::dense(static_cast<void*>(nullptr), output.dtype, shape);
  if (view.size() > ir::kMaxExtent)
    throw ArgumentError(
        cat(output.name, " would have the shape ", tuple_text(shape), ", which is too large"));
  const std::shared_ptr<void> memory =
      allocate_bytes(view.size() * size_of(view.dtype), device, stream);
  view.data = memory.get();
  view.device = device;
  return {view, memory};
}

}  // namespace

CompletedCall::CompletedCall(const Specialisation& kernel, Arguments given, void* stream)
    : signature_(kernel.signature()), arrays_(signature_.parameters.size()) {
  const Arguments inputs = given.first(signature_.inputs());
  const Arguments results = given.subspan(inputs.size());
  if (!results.empty() && results.size() != signature_.results.size()) {
    throw ArgumentError(cat(signature_.name, " takes ", inputs.size(), " arguments and has ",
                            signature_.results.size(), " result(s), but is given ", given.size()));
  }
  int16_t device = kCpu;
  for (const Argument& input : inputs) {
    for (const TensorView& view : ir::tensors_of(input)) device = view.device;
  }
  arguments.assign(inputs.begin(), inputs.end());
  arguments.resize(signature_.parameters.size());
  const std::vector<int64_t> extents = kernel.output_extents(inputs);
  auto next = extents.begin();
  for (int position = signature_.inputs(); position < std::ssize(arguments); ++position) {
    const ir::Parameter& parameter = signature_.parameters[position];
    const ir::Output& output = *signature_.output_at(position);
    const std::vector<int64_t> shape(next, next + std::ssize(output.shape));
    next += std::ssize(shape);
    std::vector<Array>& arrays = arrays_[position];
    const auto result =
        std::ranges::find(signature_.results, position) - signature_.results.begin();
    if (result < std::ssize(results)) {
      check_argument(parameter.name, arguments[position] = results[result]);
      if (matches(parameter, results[result])) continue;
      throw ArgumentError(cat(parameter.name, " must be of ", name_of(parameter.dtype), ", with ",
                              parameter.rank, " axes"));
    }
    if (parameter.kind == ir::Parameter::Kind::Tensor) {
      arguments[position] = arrays.emplace_back(allocate_array(parameter, shape, device, stream));
    } else if (parameter.kind == ir::Parameter::Kind::List) {
      for (const TensorView& like : ir::tensors_of(inputs[output.like]))
        arrays.push_back(
            allocate_array(parameter, {like.shape, like.shape + like.rank}, device, stream));
      arguments[position] = std::vector<TensorView>(arrays.begin(), arrays.end());
    }
  }
}

std::vector<Array> CompletedCall::results() const {
  std::vector<Array> results;
  for (const int position : signature_.results)
    results.insert(results.end(), arrays_[position].begin(), arrays_[position].end());
  return results;
}

}  // namespace tilewright::runtime
