// A C++ program's launches, with the real NVRTC and the driver's double, which runs no cubin.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "double.h"
#include "runtime/cuda/gpu.h"
#include "tilewright/tilewright.h"

#ifdef __linux__

namespace tilewright {
namespace {

const Kernel twice("twice", {"x", "y"},
                   [](Tensor x, Tensor y) { tiles(x.shape(0), [&](Span i) { y(i) = 2 * x(i); }); });

TensorView on_gpu(float* data, int16_t device) {
  TensorView view = TensorView::dense(data, DType::Float32, {4});
  view.device = device;
  return view;
}

TEST(CudaLaunch, GoesToTheGivenStreamAndSynchronizeWaits) {
  if (dlsym(RTLD_DEFAULT, "__asan_init")) GTEST_SKIP() << "NVRTC is not ours to check for leaks";
  try {
    cuda::nvrtc();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const cuda::OnGpu on(cuda::Gpu::at(1));
  cuda::Stream stream = nullptr;
  cuda::driver().create_stream(&stream, cuda::kStreamNonBlocking);
  float x[4] = {};
  twice.launch(std::vector<Argument>{on_gpu(x, 1), on_gpu(x, 1)}, stream);
  cuda::driver().synchronize_stream(nullptr);
  const long waiting = double_count("tasks");
  synchronize();
  EXPECT_LT(double_count("tasks"), waiting);
  cuda::driver().destroy_stream(stream);
  EXPECT_STREQ(double_complaint(), "");
}

TEST(CudaLaunch, CheckCopiesBothWays) {
  float x[4] = {1, 2, 3, 4};
  float y[4] = {};
  twice.check(std::vector<Argument>{on_gpu(x, 0), on_gpu(y, 0)});
  EXPECT_EQ(y[3], 8);
  EXPECT_STREQ(double_complaint(), "");
}

TEST(CudaLaunch, RefusesTwoDevices) {
  float x[4] = {};
  float y[4] = {};
  EXPECT_THROW(twice(on_gpu(x, 0), on_gpu(y, kCpu)), ArgumentError);
}

}  // namespace
}  // namespace tilewright

#endif
