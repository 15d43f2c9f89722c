#include "tilewright/cross_entropy.h"

#include <cmath>

#include "support.h"

namespace tilewright::ops {
namespace {

// Three rows of one number and two classes. The first row is ignored.
struct FusedHead : testing::Test {
  std::vector<double> input = {1, 2, 3}, weight = {0, 0}, bias = {0, std::log(3.0)};
  std::vector<int64_t> target = {-100, 0, 1};
  std::vector<double> losses = {7, 7, 7}, grad_input = {0, 0, 0}, grad_weight = {1, 1};
  int64_t products = 0;

  static TensorView view(std::vector<double>& data, const std::vector<int64_t>& shape) {
    return TensorView::dense(data.data(), DType::Float64, shape);
  }

  void run(const CrossEntropyGradients& gradients, const CrossEntropyOptions& options) {
    const auto at = [](const TensorView& matrix, int64_t i, int64_t j) -> double& {
      return static_cast<double*>(matrix.data)[i * matrix.strides[0] + j * matrix.strides[1]];
    };
    const auto multiply = [&](const TensorView& a, const TensorView& b, const TensorView& c,
                              bool accumulate) {
      ++products;
      EXPECT_EQ(c.strides[1], 1);
      for (int64_t i = 0; i < c.shape[0]; ++i) {
        for (int64_t j = 0; j < c.shape[1]; ++j) {
          if (!accumulate) at(c, i, j) = 0;
          for (int64_t k = 0; k < a.shape[1]; ++k) at(c, i, j) += at(a, i, k) * at(b, k, j);
        }
      }
    };
    const TensorView targets = TensorView::dense(target.data(), DType::Int64, {3});
    linear_cross_entropy(
        {view(input, {3, 1}), view(weight, {2, 1}), targets, view(bias, {2})}, multiply,
        options.reduction == Reduction::None ? view(losses, {3}) : view(losses, {}), gradients,
        options);
  }
};

TEST_F(FusedHead, HasTheClosedFormAndAddsItsGradient) {
  run({view(grad_input, {3, 1}), view(grad_weight, {2, 1})}, {});
  EXPECT_NEAR(losses[0], (std::log(4.0) + std::log(4.0 / 3)) / 2, 1e-14);
  EXPECT_NEAR(grad_weight[0], 1 + (2 * -0.75 + 3 * 0.25) / 2, 1e-14);
  EXPECT_EQ(products, 3);
}

TEST_F(FusedHead, WeighsEachRowAndKeepsToItsWorkspace) {
  std::vector<double> upstream = {9, 2, 5};
  run({.linear_weight = view(grad_weight, {2, 1}), .upstream = view(upstream, {3})},
      {.reduction = Reduction::None, .workspace = 24});
  EXPECT_EQ(losses[0], 0);
  EXPECT_NEAR(losses[1], std::log(4.0), 1e-14);
  EXPECT_NEAR(grad_weight[1], 1 + 2 * 2 * 0.75 + 5 * 3 * -0.25, 1e-14);
  EXPECT_EQ(products, 4);
}

TEST_F(FusedHead, RefusesBadInputBeforeItWrites) {
  const auto error = [&](const CrossEntropyGradients& gradients) {
    return message_of<ArgumentError>([&] { run(gradients, {.reduction = Reduction::None}); });
  };
  EXPECT_CONTAINS(error({.input = view(grad_input, {3})}), "gradients.input is float64 (3");
  EXPECT_CONTAINS(error({.linear_weight = view(weight, {2, 1})}), "overlaps");
  target[2] = 2;
  EXPECT_CONTAINS(error({}), "row 2: target is 2, which is outside the 2 classes");
  EXPECT_EQ(losses, std::vector<double>(3, 7));
}

}  // namespace
}  // namespace tilewright::ops
