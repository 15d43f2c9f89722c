#pragma once

// Operations on tiles. Types promote as in PyTorch. Only axes known at compile time to be 1
// broadcast; other extents must be equal, which is checked before the launch where possible.

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "tilewright/tile.h"

namespace tilewright {

Tile zeros(const Shape& shape, DType dtype = DType::Float32);
Tile full(const Shape& shape, const Tile& value, std::optional<DType> dtype = {});
Tile arange(const Tile& stop);
Tile arange(const Tile& start, const Tile& stop, int64_t step = 1);
Tile concat(const std::vector<Tile>& tiles, int axis = 0);

/// Joins tiles of one shape along a new axis.
Tile stack(const std::vector<Tile>& tiles, int axis = 0);

/// Uniform float32 values in [0, 1) that depend on the two integers alone.
Tile random(const Tile& seed, const Tile& index);

Tile operator-(const Tile& x);
Tile operator+(const Tile& a, const Tile& b);
Tile operator-(const Tile& a, const Tile& b);
Tile operator*(const Tile& a, const Tile& b);

/// True division, of integers too.
Tile operator/(const Tile& a, const Tile& b);

/// Rounds down. An integer divided by zero gives 0, and the least integer divided by -1 itself.
Tile floor_divide(const Tile& a, const Tile& b);

/// Takes the divisor's sign. An integer modulo zero gives 0.
Tile operator%(const Tile& a, const Tile& b);

/// Integer division that rounds up.
Tile cdiv(const Tile& a, const Tile& b);
Tile pow(const Tile& base, const Tile& exponent);

Tile operator~(const Tile& x);
Tile operator!(const Tile& x);
Tile operator&(const Tile& a, const Tile& b);
Tile operator|(const Tile& a, const Tile& b);
Tile operator^(const Tile& a, const Tile& b);

/// A count that is negative or not below the width shifts every bit out.
Tile operator<<(const Tile& a, const Tile& count);
Tile operator>>(const Tile& a, const Tile& count);

Tile operator==(const Tile& a, const Tile& b);
Tile operator!=(const Tile& a, const Tile& b);
Tile operator<(const Tile& a, const Tile& b);
Tile operator<=(const Tile& a, const Tile& b);
Tile operator>(const Tile& a, const Tile& b);
Tile operator>=(const Tile& a, const Tile& b);

Tile where(const Tile& condition, const Tile& chosen, const Tile& otherwise);

/// NaN in either operand gives NaN.
Tile minimum(const Tile& a, const Tile& b);
Tile maximum(const Tile& a, const Tile& b);
Tile clamp(const Tile& x, const std::optional<Tile>& low, const std::optional<Tile>& high);

Tile abs(const Tile& x);
Tile rsqrt(const Tile& x);

namespace detail {
/// Applies the element-wise function that has this name in the compiler's table of operations.
Tile call_function(std::string_view name, const Tile& x);
}  // namespace detail

inline Tile sqrt(const Tile& x) { return detail::call_function("sqrt", x); }
inline Tile exp(const Tile& x) { return detail::call_function("exp", x); }
inline Tile exp2(const Tile& x) { return detail::call_function("exp2", x); }
inline Tile expm1(const Tile& x) { return detail::call_function("expm1", x); }
inline Tile log(const Tile& x) { return detail::call_function("log", x); }
inline Tile log1p(const Tile& x) { return detail::call_function("log1p", x); }
inline Tile tanh(const Tile& x) { return detail::call_function("tanh", x); }
inline Tile sigmoid(const Tile& x) { return detail::call_function("sigmoid", x); }
inline Tile erf(const Tile& x) { return detail::call_function("erf", x); }
inline Tile sin(const Tile& x) { return detail::call_function("sin", x); }
inline Tile cos(const Tile& x) { return detail::call_function("cos", x); }

/// These keep the type, and return integers unchanged. `round` takes ties to even, as PyTorch does.
inline Tile floor(const Tile& x) { return detail::call_function("floor", x); }
inline Tile round(const Tile& x) { return detail::call_function("round", x); }

/// `x` itself, which a generated backward takes for a constant.
inline Tile stop_gradient(const Tile& x) { return detail::call_function("stop_gradient", x); }

/// log(exp(a) + exp(b)). Two equal infinities give that infinity.
Tile logaddexp(const Tile& a, const Tile& b);

/// The axes of a reduction: one, several, or by default all of them.
class Axes : public std::optional<std::vector<int>> {
 public:
  Axes() = default;
  Axes(int axis) : optional(std::vector<int>{axis}) {}
  Axes(std::initializer_list<int> axes) : optional(axes) {}
  Axes(std::vector<int> axes) : optional(std::move(axes)) {}
};

inline constexpr bool keepdims = true;

/// Integers and booleans sum in int64.
Tile sum(const Tile& x, const Axes& axes = {}, bool keep = false);
Tile mean(const Tile& x, const Axes& axes = {}, bool keep = false);

/// One NaN makes the result NaN. No elements give the type's lowest value (for min, its highest).
Tile max(const Tile& x, const Axes& axes = {}, bool keep = false);
Tile min(const Tile& x, const Axes& axes = {}, bool keep = false);
Tile logsumexp(const Tile& x, const Axes& axes = {}, bool keep = false);

/// The position of the first largest element, or -1 if there are none. NaN counts as largest.
/// Without an axis, it is the position in the flattened tile.
Tile argmax(const Tile& x, std::optional<int> axis = {}, bool keep = false);

/// The running sum along an axis, or without one over the flattened tile.
Tile cumsum(const Tile& x, std::optional<int> axis = {});

using Tiles = std::vector<Tile>;

/// The inclusive scan along an axis. `combine(earlier, later)` takes scalars, and must be
/// associative, element-wise and free of side effects. With `reverse`, the higher index is the
/// earlier. If `combine` gives a wider type, the scan has that type.
Tile scan(const std::function<Tile(Tile, Tile)>& combine, const Tile& x, int axis,
          bool reverse = false);

/// The same for several tiles at once, which broadcast together.
Tiles scan(const std::function<Tiles(Tiles, Tiles)>& combine, const Tiles& tiles, int axis,
           bool reverse = false);

struct Sorted {  // NOLINT(bugprone-exception-escape): as for Tile
  Tile values;
  Tile indices;  ///< Where along the axis each value was, as int64.
};

/// Equal elements keep their order, in either direction. NaN is the largest, and -0.0 equals 0.0.
Sorted sort(const Tile& x, int axis = -1, bool descending = false);

/// The first `k` of the descending sort. It is an error if the axis is shorter.
Sorted topk(const Tile& x, const Tile& k, int axis = -1);

/// The matrix product, as NumPy's matmul. Floats accumulate in float32, or float64 for float64.
Tile dot(const Tile& a, const Tile& b);

}  // namespace tilewright
