#include "ops/layers.h"

#include "ops/gelu.h"
#include "support/text.h"
#include "tilewright/tilewright.h"

namespace tilewright::ops {
namespace {

/// Each activation is `x` times this.
Tile share_of(const Tile& x, GateActivation activation) {
  switch (activation) {
    case GateActivation::Silu: return sigmoid(x);
    case GateActivation::Gelu: return 0.5 + 0.5 * erf(x * (std::numbers::sqrt2 / 2));
    case GateActivation::GeluTanh: {
      const Tile near = clamp(x, -kGeluFlat, kGeluFlat);
      const Tile u = near * (kGeluLinear + kGeluCubic * (near * near));
      // A sigmoid's derivative comes from its value, so it would lose digits near 1.
      const Tile tail = sigmoid(where(x < 0, u, -u));
      return where(x < 0, tail, 1 - tail);
    }
  }
  throw ArgumentError(cat("activation is ", static_cast<int>(activation), ", which names none"));
}

}  // namespace

Tensor record_rms_norm(const Tensor& x, const std::optional<Tensor>& weight, const Tile& eps) {
  if (x.rank() != 2) throw ArgumentError("rms_norm needs a matrix");
  Tensor y = output({x.shape(0), x.shape(1)}, x.dtype(), "y");
  tiles(x.shape(0), [&](Span rows) {
    const Tile v = x(rows, all);
    const Tile unit = v * rsqrt(mean(v * v, -1, keepdims) + eps);
    y(rows, all) = weight ? unit * (*weight)(all) : unit;
  });
  return y;
}

Tensor record_gated(const Tensor& gate, const Tensor& up, GateActivation activation) {
  if (gate.rank() != 2 || up.rank() != 2) throw ArgumentError("gated needs two matrices");
  require((gate.shape(0) == up.shape(0)) & (gate.shape(1) == up.shape(1)),
          {"gated needs two matrices of one shape"});
  // Two types of 16 bits have no wider one but float32.
  const DType mixed = arithmetic_type(size_of(up.dtype()) == 8 ? up.dtype() : gate.dtype());
  Tensor y =
      output({gate.shape(0), gate.shape(1)}, gate.dtype() == up.dtype() ? up.dtype() : mixed, "y");
  tiles(gate.shape(0), gate.shape(1), [&](Span i, Span j) {
    const Tile x = gate(i, j).to(mixed);
    y(i, j) = x * share_of(x, activation) * up(i, j);
  });
  return y;
}

const Kernel& rms_norm() {
  static const Kernel kernel("rms_norm", {"x", "weight", "eps"}, record_rms_norm);
  return kernel;
}

const Kernel& gated() {
  static const Kernel kernel("gated", {"gate", "up", "activation"}, record_gated);
  return kernel;
}

}  // namespace tilewright::ops
