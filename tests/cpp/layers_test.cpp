#include <cmath>

#include "support.h"
#include "tilewright/ops.h"

namespace tilewright::ops {
namespace {

TensorView pair_in(std::vector<double>& data) {
  return TensorView::dense(data.data(), DType::Float64, {1, 2});
}

double element_of(const TensorView& view, int i) { return static_cast<double*>(view.data)[i]; }

TEST(Layers, RmsNormAndItsBackward) {
  std::vector<double> x = {1, 7}, upstream = {1, 0};
  EXPECT_NEAR(element_of(rms_norm().call({pair_in(x), {}, 0.0})[0], 1), 1.4, 1e-14);
  const auto gradients = rms_norm().vjp().call({pair_in(x), {}, 0.0, pair_in(upstream)});
  EXPECT_NEAR(element_of(gradients[0], 1), -7.0 / 250, 1e-14);
}

TEST(Layers, GatedAndItsBackward) {
  std::vector<double> gate = {0, std::log(3.0)}, up = {6, 4}, upstream = {1, 1};
  const auto silu = static_cast<int64_t>(GateActivation::Silu);
  EXPECT_NEAR(element_of(gated().call({pair_in(gate), pair_in(up), silu})[0], 1), 3 * gate[1],
              1e-14);
  const auto gradients = gated().vjp().call({pair_in(gate), pair_in(up), silu, pair_in(upstream)});
  EXPECT_NEAR(element_of(gradients[0], 0), 3, 1e-14);
  EXPECT_NEAR(element_of(gradients[1], 1), 0.75 * gate[1], 1e-14);
}

}  // namespace
}  // namespace tilewright::ops
