#include <numbers>

#include "tilewright/tilewright.h"

namespace tilewright::ops {
namespace {

/// Both forms are x * gate(x). The compiler drops the derivatives that a kernel does not use.
struct Gate {
  Tile value;
  Tile slope;
  Tile curvature;
};

constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

Gate erf_gate(const Tile& x) {
  const Tile density = kNormalPeak * exp(-0.5 * x * x);
  return {0.5 + 0.5 * erf(x * (std::numbers::sqrt2 / 2)), density, -x * density};
}

// 0.5 (1 + tanh(u)) is sigmoid(2u), which is cheaper and does not cancel for negative x.
Gate tanh_gate(const Tile& x) {
  constexpr double kLinear = 4 * kNormalPeak;
  constexpr double kCubic = kLinear * 0.044715;
  const Tile gate = sigmoid(x * (kLinear + kCubic * (x * x)));
  // The gate is flat long before this, and a finite rate keeps its product with zero at zero.
  const Tile near = clamp(x, -1e3, 1e3);
  const Tile rate = kLinear + 3 * kCubic * (near * near);
  const Tile spread = gate * (1 - gate);
  return {gate, spread * rate, spread * ((1 - 2 * gate) * rate * rate + 6 * kCubic * near)};
}

Gate gate_of(const Tile& x, GeluForm form) {
  return form == GeluForm::Tanh ? tanh_gate(x) : erf_gate(x);
}

/// The common length of `tensors`.
Tile length_of(std::initializer_list<Tensor> tensors) {
  const Tile length = tensors.begin()->shape(0);
  for (const Tensor& tensor : tensors) {
    require(tensor.shape(0) == length,
            {"gelu needs tensors of one length, not ", length, " and ", tensor.shape(0)});
  }
  return length;
}

}  // namespace

const Kernel& gelu() {
  static const Kernel kernel("gelu", {"x", "y", "form"}, [](Tensor x, Tensor y, GeluForm form) {
    tiles(length_of({x, y}), [&](Span i) {
      const Tile v = x(i);
      y(i) = v * gate_of(v, form).value;
    });
  });
  return kernel;
}

const Kernel& gelu_backward() {
  static const Kernel kernel("gelu_backward", {"x", "dy", "dx", "form"},
                             [](Tensor x, Tensor dy, Tensor dx, GeluForm form) {
                               tiles(length_of({x, dy, dx}), [&](Span i) {
                                 const Tile v = x(i);
                                 const Gate gate = gate_of(v, form);
                                 dx(i) = dy(i) * (gate.value + v * gate.slope);
                               });
                             });
  return kernel;
}

const Kernel& gelu_double_backward() {
  static const Kernel kernel(
      "gelu_double_backward", {"x", "dy", "ddx", "dx", "ddy", "form"},
      [](Tensor x, Tensor dy, Tensor ddx, Tensor dx, Tensor ddy, GeluForm form) {
        tiles(length_of({x, dy, ddx, dx, ddy}), [&](Span i) {
          const Tile v = x(i);
          const Tile upstream = ddx(i);
          const Gate gate = gate_of(v, form);
          dx(i) = upstream * dy(i) * (2 * gate.slope + v * gate.curvature);
          ddy(i) = upstream * (gate.value + v * gate.slope);
        });
      });
  return kernel;
}

}  // namespace tilewright::ops
