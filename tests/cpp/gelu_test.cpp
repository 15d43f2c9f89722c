// The GELU kernels against the definitions, and against finite differences of those.

#include <cmath>
#include <numbers>

#include "support.h"

namespace tilewright::ops {
namespace {

class Gelu : public ::testing::TestWithParam<GeluForm> {
 protected:
  static constexpr int kCount = 1031;

  static double value(double x) {
    if (GetParam() == GeluForm::Erf) return 0.5 * x * std::erfc(-x / std::numbers::sqrt2);
    return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }

  // Five-point differences, good to about 1e-9.
  static constexpr double h = 4e-3;
  static double slope(double x) {
    return (8 * (value(x + h) - value(x - h)) - (value(x + 2 * h) - value(x - 2 * h))) / (12 * h);
  }
  static double curvature(double x) {
    const double near = value(x + h) + value(x - h);
    return (16 * near - 30 * value(x) - value(x + 2 * h) - value(x - 2 * h)) / (12 * h * h);
  }

  template <class T>
  static void check_all_three(double tolerance) {
    std::vector<T> x(kCount), dy(kCount), ddx(kCount);
    for (int i = 0; i < kCount; ++i) {
      x[i] = static_cast<T>(16.0 * i / (kCount - 1) - 8);
      dy[i] = static_cast<T>(std::sin(i));
      ddx[i] = static_cast<T>(std::cos(i));
    }
    std::vector<T> y(kCount), dx(kCount), second_dx(kCount), ddy(kCount);
    gelu()(view_of(x), view_of(y), GetParam());
    gelu_backward()(view_of(x), view_of(dy), view_of(dx), GetParam());
    gelu_double_backward()(view_of(x), view_of(dy), view_of(ddx), view_of(second_dx), view_of(ddy),
                           GetParam());
    for (int i = 0; i < kCount; ++i) {
      SCOPED_TRACE(x[i]);
      ASSERT_NEAR(y[i], value(x[i]), tolerance);
      ASSERT_NEAR(dx[i], dy[i] * slope(x[i]), tolerance);
      ASSERT_NEAR(second_dx[i], ddx[i] * dy[i] * curvature(x[i]), tolerance);
      ASSERT_NEAR(ddy[i], ddx[i] * slope(x[i]), tolerance);
    }
  }
};

TEST_P(Gelu, ValueAndTwoDerivativesInFloat32) { check_all_three<float>(4e-6); }
TEST_P(Gelu, ValueAndTwoDerivativesInFloat64) { check_all_three<double>(1e-8); }

TEST_P(Gelu, FarFromZeroInPlace) {
  std::vector<float> x = {-1e30F, -50, 0, 50, 1e30F}, gradient(5, 1);
  gelu_backward()(view_of(x), view_of(gradient), view_of(gradient), GetParam());
  gelu()(view_of(x), view_of(x), GetParam());
  EXPECT_EQ(x, (std::vector<float>{0, 0, 0, 50, 1e30F}));
  EXPECT_EQ(gradient, (std::vector<float>{0, 0, 0.5, 1, 1}));
}

TEST_P(Gelu, RefusesTensorsOfTwoLengths) {
  std::vector<float> x(3), y(4);
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { gelu()(view_of(x), view_of(y), GetParam()); }),
                  "lengths 3 and 4");
}

INSTANTIATE_TEST_SUITE_P(, Gelu, ::testing::Values(GeluForm::Erf, GeluForm::Tanh),
                         [](const auto& form) {
                           return form.param == GeluForm::Erf ? "Erf" : "Tanh";
                         });

}  // namespace
}  // namespace tilewright::ops
