// The attention-residual kernels as a C++ program calls them. Python's tests cover the mathematics.

#include "tilewright/attn_res.h"

#include <cmath>

#include "support.h"

namespace tilewright::ops {
namespace {

using List = std::vector<TensorView>;

/// One token of width 2, and two sources whose root mean squares are 1 and 2.
struct Call {
  std::vector<float> a = {1, 1}, b = {2, -2}, query = {0, 0.5};
  std::vector<float> mix = {0, 0}, log_sum = {0}, weights = {0, 0}, scores = {0, 0},
                     scales = {0, 0};

  void operator()(const List& sources, const Argument& others = {}) {
    attn_res()(view_of(query, {1, 2}), std::nullopt, 0.0, sources, others,
               List{view_of(mix, {1, 2})}, view_of(log_sum, {1, 1}), view_of(weights, {1, 1, 2}),
               view_of(scores, {1, 1, 2}), view_of(scales, {1, 2}));
  }
};

TEST(AttnRes, TwoListsOfSourcesMixAsOne) {
  Call call;
  call({view_of(call.a, {1, 2})}, List{view_of(call.b, {1, 2})});
  const double first = 1 / (1 + std::exp(-1.0));
  EXPECT_EQ(call.scales, (std::vector<float>{1, 0.5}));
  EXPECT_EQ(call.scores, (std::vector<float>{0.5, -0.5}));
  EXPECT_NEAR(call.weights[0], first, 2e-7);
  EXPECT_NEAR(call.log_sum[0], std::log(2 * std::cosh(0.5)), 2e-7);
  EXPECT_NEAR(call.mix[0], 2 - first, 4e-7);
  EXPECT_NEAR(call.mix[1], 3 * first - 2, 4e-7);
}

TEST(AttnRes, TensorsThatDoNotFitAreRefusedBeforeAnythingIsWritten) {
  Call call;
  std::vector<float> wide(3);
  const TensorView a = view_of(call.a, {1, 2});
  EXPECT_CONTAINS(message_of<ArgumentError>([&] {
                    call({a, view_of(wide, {1, 3})});
                  }),
                  "axis 1 of a tensor of sources has length 3, but needs 2");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { call({a}); }),
                  "axis 2 of weights has length 2, but needs 1");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { call({view_of(call.a)}); }), "an axis of tokens");
  EXPECT_EQ(call.mix, (std::vector<float>{0, 0}));
}

}  // namespace
}  // namespace tilewright::ops
