// Scans, sorts, bitcasts, stacks and ragged loops from C++.

#include <bit>

#include "support.h"

namespace tilewright {
namespace {

using Integers = std::vector<int64_t>;

/// Expects a launch and the checker to leave `expected` in the last argument.
void expect_output(const Kernel& kernel, std::vector<Integers> inputs, const Integers& expected) {
  for (const bool checked : {false, true}) {
    Integers output(expected.size());
    std::vector<Argument> arguments;
    for (Integers& input : inputs) arguments.emplace_back(view_of(input));
    arguments.emplace_back(view_of(output));
    checked ? static_cast<void>(kernel.check(arguments)) : kernel.launch(arguments);
    EXPECT_EQ(output, expected) << (checked ? "checked" : "compiled");
  }
}

TEST(Ordering, ScansOneTileOrSeveral) {
  const Kernel kernel("digits", {"x", "y"}, [](Tensor x, Tensor y) {
    const auto compose = [](const Tiles& p, const Tiles& q) {
      return Tiles{p[0] * q[0], p[1] * q[0] + q[1]};
    };
    const Tile numbers = scan(compose, {10, x(all)}, 0)[1];
    y(all) = concat({numbers, scan(maximum, x(all), 0, true)});
  });
  expect_output(kernel, {{3, 7, 1, 2}}, {3, 37, 371, 3712, 7, 7, 2, 2});
}

TEST(Ordering, SortsStablyInBothDirections) {
  const Kernel kernel("orders", {"x", "y"}, [](Tensor x, Tensor y) {
    const Sorted best = topk(x(all), 2);
    const Tile pairs = stack({best.values, best.indices}, 1).reshape({-1});
    y(all) = concat({sort(x(all)).indices, sort(x(all), 0, true).indices, pairs});
  });
  expect_output(kernel, {{5, -1, 5, 0}}, {1, 3, 0, 2, 0, 2, 3, 1, 5, 0, 5, 2});
}

TEST(Ordering, BitcastKeepsASignallingNan) {
  const Kernel kernel("bits", {"y"}, [](Tensor y) {
    y(0) = Tile(0x7F800001).to(DType::Int32).bitcast(DType::Float32).bitcast(DType::Int32);
    y(1) = Tile(1.5).bitcast(DType::Int64);
  });
  expect_output(kernel, {}, {0x7F800001, std::bit_cast<int64_t>(1.5)});
}

TEST(Ordering, ARaggedLoopVisitsEachSegment) {
  const Kernel kernel("owners", {"starts", "y"}, [](Tensor starts, Tensor y) {
    grid(starts.shape(0) - 1, [&](Tile b) {
      tiles({Span(starts(b), starts(b + 1)), 2}, [&](Span i) { y(i) = 10 * b + i.size(); });
    });
  });
  expect_output(kernel, {{0, 1, 1, 6}}, {1, 22, 22, 22, 22, 21});
}

TEST(Ordering, NoVariableIsSharedByInnerIterationsOrChangedByCombine) {
  const Kernel shared("shared", {"y"}, [](Tensor y) {
    grid(y.shape(0), [&](Tile b) {
      Variable count(0);
      grid(b, [&](Tile i) { count += i; });
    });
  });
  const Kernel counting("counting", {"y"}, [](Tensor y) {
    Variable calls(0);
    const auto add = [&](const Tile& p, const Tile& q) {
      calls += 1;
      return p + q;
    };
    y(all) = scan(add, y(all), 0);
  });
  Integers y(3);
  EXPECT_CONTAINS(message_of<KernelError>([&] { shared(view_of(y)); }), "cannot be carried");
  EXPECT_CONTAINS(message_of<KernelError>([&] { counting(view_of(y)); }), "cannot store");
}

}  // namespace
}  // namespace tilewright
