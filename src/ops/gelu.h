#pragma once

#include <numbers>

namespace tilewright::ops {

inline constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

// GELU's tanh form is x sigmoid(kGeluLinear x + kGeluCubic x^3).
inline constexpr double kGeluLinear = 4 * kNormalPeak;
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

/// The gate is flat long before this. Clamping here avoids infinity times zero in derivatives.
inline constexpr double kGeluFlat = 1e3;

}  // namespace tilewright::ops
