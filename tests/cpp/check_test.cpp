// The checker, probes and queues, from C++.

#include <numeric>

#include "support.h"

namespace tilewright {
namespace {

const Kernel kSquares("squares", {"x", "y"}, [](Tensor x, Tensor y) {
  split(x.shape(0), 8, 2, [&](Span share) {
    const Queue inbound({8}, x.dtype());
    steps({share, 8}, [&](Span part) {
      const Tensor slot = inbound.acquire();
      copy_async(slot, {x, {part}});
      inbound.push(slot);

      const Tensor source = inbound.pop();
      const Tile v = probe("arrived", source(all));
      y(part) = v * v;
      inbound.release(source);
    });
  });
});

std::vector<float> ramp(size_t length) {
  std::vector<float> values(length);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

TEST(Check, WritesWhatALaunchWritesAndCountsIt) {
  std::vector<float> x = ramp(43), checked(45), launched(45);
  const CheckReport report = kSquares.check(std::vector<Argument>{view_of(x), view_of(checked)});
  kSquares(view_of(x), view_of(launched));
  for (size_t i = 0; i < x.size(); ++i) EXPECT_EQ(checked[i], x[i] * x[i]);
  EXPECT_EQ(checked, launched);

  EXPECT_EQ(report.bytes_read, 43 * 4);
  EXPECT_EQ(report.operations, 43);
  EXPECT_EQ(report.scratch_bytes, 2 * 8 * 4);
  ASSERT_EQ(report.unwritten.size(), 1U);
  EXPECT_EQ(report.unwritten[0].count, 2);
  EXPECT_EQ(report.unwritten[0].first, std::vector<int64_t>{43});
  EXPECT_CONTAINS(report.timeline(), "Modelled");
}

TEST(Check, ComparesAProbe) {
  std::vector<float> x = ramp(43), y(43), golden = x;
  const std::vector<Argument> arguments = {view_of(x), view_of(y)};
  const CheckOptions options = {.expect = {{"arrived", view_of(golden)}}};
  kSquares.check(arguments, options);
  golden[41] = 0;
  EXPECT_CONTAINS(message_of<CheckError>([&] { kSquares.check(arguments, options); }),
                  "the worst is arrived[41] = 41.0");
}

TEST(Check, HoldsAKernelToItsDevice) {
  std::vector<float> x = ramp(43), y(43);
  const std::vector<Argument> arguments = {view_of(x), view_of(y)};
  const auto check_on = [&](Device device) { kSquares.check(arguments, {.device = device}); };
  EXPECT_CONTAINS(message_of<CheckError>([&] { check_on({.local_bytes = 63}); }), "over capacity");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { check_on({.cores = 0}); }), "cores is 0");
}

TEST(Check, PointsAtTheLineOfADeadlock) {
  const int line = __LINE__ + 3;
  const Kernel stuck("stuck", {"y"}, [](Tensor y) {
    const Queue queue({8}, y.dtype());
    const Tensor slot = queue.pop();
    y(all) = slot(all);
  });
  std::vector<float> y(8);
  EXPECT_CONTAINS(message_of<CheckError>([&] { stuck.check(std::vector<Argument>{view_of(y)}); }),
                  "check_test.cpp:" + std::to_string(line) + ": deadlock: pop waits");
}

}  // namespace
}  // namespace tilewright
