// The driver's double must be strict, or the tests that rely on it prove nothing.

#include <gtest/gtest.h>

#include <array>

#include "double.h"
#include "runtime/cuda/gpu.h"
#include "tilewright/error.h"

#ifdef __linux__

namespace tilewright::cuda {
namespace {

class DriverDouble : public testing::Test {
 protected:
  DriverDouble() {
    for (Stream& stream : streams) driver().create_stream(&stream, kStreamNonBlocking);
    driver().create_event(&event, kEventWithoutTiming);
    driver().allocate_host(reinterpret_cast<void**>(&host), 1, kHostPortable);
  }

  ~DriverDouble() override {
    driver().free_host(host);
    driver().destroy_event(event);
    for (Stream stream : streams) driver().destroy_stream(stream);
    EXPECT_STREQ(double_complaint(), "");
  }

  Address device() { return reinterpret_cast<Address>(&memory); }

  OnGpu on_gpu{Gpu::at(0)};
  std::array<Stream, 2> streams = {};
  Event event = nullptr;
  char memory = 1;
  char* host = nullptr;
};

TEST_F(DriverDouble, ACopyThatWaitsForNoEventIsStale) {
  driver().fill(device(), 2, 1, streams[0]);
  driver().copy_to_host(host, device(), 1, streams[1]);
  driver().synchronize_stream(streams[1]);
  EXPECT_EQ(*host, 1);
}

TEST_F(DriverDouble, AnEventOrdersTwoStreams) {
  driver().fill(device(), 2, 1, streams[0]);
  driver().record_event(event, streams[0]);
  driver().fill(device(), 3, 1, streams[0]);
  driver().wait_for_event(streams[1], event, 0);
  driver().copy_to_host(host, device(), 1, streams[1]);
  EXPECT_EQ(driver().query_event.unchecked(event), kNotReady);
  driver().synchronize_stream(streams[1]);
  EXPECT_EQ(*host, 2);
  EXPECT_EQ(driver().query_event.unchecked(event), kSuccess);
}

TEST_F(DriverDouble, RefusesPageableMemory) {
  char pageable = 0;
  EXPECT_THROW(driver().copy_to_host(&pageable, device(), 1, streams[0]), Error);
  EXPECT_STREQ(double_complaint(), "cuMemcpyDtoHAsync_v2: the host's memory is not pinned");
}

TEST_F(DriverDouble, RefusesAStreamOfAnotherCard) {
  {
    const OnGpu other(Gpu::at(1));
    EXPECT_THROW(driver().fill(device(), 2, 1, streams[0]), Error);
    EXPECT_STREQ(double_complaint(), "cuMemsetD8Async: the stream is another context's");
  }
  driver().fill(device(), 2, 1, streams[0]);
}

}  // namespace
}  // namespace tilewright::cuda

#endif
