// `**`. The exponent multiplies the error of log(x), so that has more digits than the result. What
// is rounded last is then within half a place, and a power that the type can hold comes out exact.

namespace single {

/// Of doubles that were floats, to 28 digits.
template <class V>
INLINE V widened_power(V x, V y) {
  const auto [n, f] = wide::Factored<V>(x, V{});
  const V s = f / (f + 2.0);  // |s| <= 0.172
  const V log_series = polynomial(s * s, 2.885390081790147, 0.961796673276437, 0.5770835959789523,
                                  0.41167212415971505, 0.3407401530259191);
  const V t = greater(all<V>(-160), lesser(all<V>(130), y * fma(s, log_series, n)));
  const V shifted = t + wide::kRounder;
  const V r = t - (shifted - wide::kRounder);  // |r| <= 0.5
  return wide::power_of_two(shifted) * polynomial(r, 1.0, 0.6931471876420842, 0.2402264852837156,
                                                  0.05550358352345798, 0.009618442390899803,
                                                  0.0013390366828946187, 0.00015337585307549612);
}

/// For a positive x, where both are finite.
template <class V>
INLINE V ordinary_power(V x, V y) {
  return in_float64(
      x, y, [](auto a, auto b) __attribute__((always_inline)) { return widened_power(a, b); });
}

}  // namespace single

namespace wide {

/// A number that is the sum of the two.
template <class V>
struct Pair {
  V high, low;
};

/// log(x) to 64 digits. As in log_plus, it is n ln 2 + 2 s + 2 s^3 / 3 + ... The head of s is so
/// short that its cube is exact.
template <class V>
INLINE Pair<V> long_log(V x) {
  const auto [n, f] = Factored<V>(x);
  const V reciprocal = 1.0 / (f + 2.0);
  const V head = leading<17>(f * reciprocal);
  const V tail = fma(-head, f, f - (head + head)) * reciprocal;
  const V s = head + tail, square = s * s;

  const V cube = head * head * head;
  const V cubic = cube * (2.0 / 3);
  const V rest_of_cube =
      fma(tail, fma(head, s + head, square), fma(cubic, all<V>(-0.5), cube - cubic));
  const V small = fma(rest_of_cube, all<V>(2.0 / 3), fma(n, all<V>(kLn2Low), tail + tail));
  const V rest = fma(square * square * s, series<atanh_term, 11, 1>(square), small);

  const V large = n * kLn2High;
  const V high = large + (head + head) + cubic + rest;
  return {high, large - high + (head + head) + cubic + rest};
}

/// exp(high + low), for a low part near the last place of the high one.
template <class V>
INLINE V long_exp(V high, V low) {
  const V n = Reduced<V>(high).n;
  const V head = fma(n, all<V>(-kLn2High), high), tail = fma(n, all<V>(-kLn2Low), low);
  const V r = head + tail, sum = head + 1.0;
  return scaled(sum + fma(r * r, series<exp_term, 12>(r), 1.0 - sum + head + tail), n);
}

template <class V>
INLINE V ordinary_power(V x, V y) {
  const Pair<V> log = long_log(x);
  const V high = y * log.high, low = fma(y, log.low, fma(y, log.high, -high));
  return long_exp(greater(all<V>(-750), lesser(all<V>(750), high)), abs(high) < 750 ? low : V{});
}

}  // namespace wide

/// C's pow.
template <class V>
INLINE V real_power(V x, V y) {
  const V a = abs(x), one = all<V>(1);
  const V infinite = all<V>(__builtin_inf()), undefined = all<V>(__builtin_nan(""));
  V power;
  if constexpr (same<Lane<V>, f32>)
    power = single::ordinary_power(a, y);
  else
    power = wide::ordinary_power(a, y);

  const V growth = (a - one) * y;
  const V limit = growth > 0 ? infinite : growth < 0 ? V{} : abs(y) == infinite ? a : undefined;
  // A sum that overflows has a power that is its limit too.
  power = a == 0 ? limit : a + abs(y) < infinite ? power : limit;

  const V half = y * 0.5f;
  const V if_whole = round(half) == half ? power : with_sign_of(power, x);
  const V if_fraction = x < 0 ? (a < infinite ? undefined : power) : power;
  return y == 0 ? one : x == one ? one : round(y) == y ? if_whole : if_fraction;
}

/// A negative power is 0, unless the base is 1 or -1.
template <class V>
INLINE V integer_power(V base, V exponent) {
  const V one = all<V>(1);
  V power = (exponent & 1) != 0 ? base : one;
  V square = base;
  for (V rest = greater(exponent, V{}) >> 1; in_any_lane(rest != 0); rest >>= 1) {
    square *= square;
    power *= (rest & 1) != 0 ? square : one;
  }
  return exponent >= 0 ? power : abs(base) == 1 ? power : V{};
}

template <class V>
INLINE V pow(V base, V exponent) {
  if constexpr (!is_real<V>) {
    if constexpr (is_better_as_scalars<V>)
      return each(base, exponent, integer_power<Lane<V>>);
    else
      return integer_power(base, exponent);
  } else if constexpr (!AVX2) {
    // With two doubles to a register and no `fma`, the C library's tables are twice as fast.
    return each(base, exponent, [](auto x, auto y) {
      return sizeof x == 4 ? __builtin_powf(x, y) : __builtin_pow(x, y);
    });
  } else if constexpr (is_vector<V>) {
    return real_power(base, exponent);
  } else {
    return real_power(splat<16 / sizeof base>(base), splat<16 / sizeof base>(exponent))[0];
  }
}
