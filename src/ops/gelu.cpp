#include "ops/gelu.h"

#include <numbers>

#include "tilewright/tilewright.h"

namespace tilewright::ops {
namespace {

/// The function and its derivatives. The compiler drops those that a kernel does not use.
struct Gelu {
  Tile value;
  Tile slope;
  Tile curvature;
};

Gelu erf_form(const Tile& x) {
  const Tile gate = 0.5 + 0.5 * erf(x * (std::numbers::sqrt2 / 2));
  const Tile density = kNormalPeak * exp(-0.5 * x * x);
  return {x * gate, gate + x * density, 2 * density - x * (x * density)};
}

// 0.5 (1 + tanh(u / 2)) is sigmoid(u), which is cheaper and does not cancel for negative x.
Gelu tanh_form(const Tile& x) {
  const Tile minus_u = x * (-kGeluLinear - kGeluCubic * (x * x));
  // The derivatives start from the gate's distance to 0 or 1, which 1 - sigmoid(u) would lose.
  const Tile tail = sigmoid(-abs(minus_u));
  const Tile gate = where(x < 0, tail, 1 - tail);
  const Tile spread = tail * (1 - tail);
  const Tile near = clamp(x, -kGeluFlat, kGeluFlat);
  const Tile rate = kGeluLinear + 3 * kGeluCubic * (near * near);
  const Tile bend = spread * ((1 - 2 * gate) * rate * rate + 6 * kGeluCubic * near);
  return {x / (1 + exp(minus_u)), gate + x * (spread * rate), 2 * (spread * rate) + x * bend};
}

Gelu gelu_at(const Tile& x, GeluForm form) {
  return form == GeluForm::Tanh ? tanh_form(x) : erf_form(x);
}

using Body = std::function<void(const Indices&)>;

/// Parallel loops over the axes of `tensor` that `outer` does not yet index.
void tile_axes(const Tensor& tensor, const Indices& outer, const Body& body) {
  const int axis = static_cast<int>(outer.size());
  if (axis == tensor.rank()) return body(outer);
  tiles(tensor.shape(axis), [&](Span span) {
    Indices index = outer;
    index.emplace_back(span);
    tile_axes(tensor, index, body);
  });
}

/// Calls `body` with the index of each tile of `x`, and checks that `others` have its shape.
void for_each_tile(const Tensor& x, std::initializer_list<Tensor> others, const Body& body) {
  for (const Tensor& other : others) {
    if (other.rank() != x.rank())
      throw ArgumentError("gelu needs tensors of one shape, but their ranks differ");
    for (int axis = 0; axis < x.rank(); ++axis) {
      require(other.shape(axis) == x.shape(axis),
              {"gelu needs tensors of one shape, but an axis has the lengths ", x.shape(axis),
               " and ", other.shape(axis)});
    }
  }
  tile_axes(x, {}, body);
}

}  // namespace

const Kernel& gelu() {
  static const Kernel kernel("gelu", {"x", "y", "form"}, [](Tensor x, Tensor y, GeluForm form) {
    for_each_tile(x, {y}, [&](const Indices& i) { store(y, i, gelu_at(load(x, i), form).value); });
  });
  return kernel;
}

const Kernel& gelu_backward() {
  static const Kernel kernel("gelu_backward", {"x", "dy", "dx", "form"},
                             [](Tensor x, Tensor dy, Tensor dx, GeluForm form) {
                               for_each_tile(x, {dy, dx}, [&](const Indices& i) {
                                 const Gelu f = gelu_at(load(x, i), form);
                                 store(dx, i, load(dy, i) * f.slope);
                               });
                             });
  return kernel;
}

const Kernel& gelu_double_backward() {
  static const Kernel kernel(
      "gelu_double_backward", {"x", "dy", "ddx", "dx", "ddy", "form"},
      [](Tensor x, Tensor dy, Tensor ddx, Tensor dx, Tensor ddy, GeluForm form) {
        for_each_tile(x, {dy, ddx, dx, ddy}, [&](const Indices& i) {
          const Gelu f = gelu_at(load(x, i), form);
          const Tile upstream = load(ddx, i);
          store(dx, i, upstream * load(dy, i) * f.curvature);
          store(ddy, i, upstream * f.slope);
        });
      });
  return kernel;
}

}  // namespace tilewright::ops
