// Python's `//` and `%`, which round down. They are exact, so a lane and a scalar agree whichever
// way they take.

/// C's fmod.
template <class V>
INLINE V real_remainder(V a, V b) {
  if constexpr (!native_real<V> && same<Lane<V>, f32>) {
    return in_float64(
        a, b, [](auto x, auto y) __attribute__((always_inline)) { return real_remainder(x, y); });
  } else {
    // The product of `times` and the divisor must not be rounded: it is fused, or else short.
    constexpr Lane<V> kMostTimes = native_real<V> ? kWhole<V> : 0x1p25;
    const V x = abs(a), y = abs(b), times = floor(abs(a / b));
    if (__builtin_expect(in_any_lane(times > kMostTimes), false))
      return each(a, b, [](auto a, auto b) { return __builtin_fmod(a, b); });
    V rest;
    if constexpr (native_real<V>)
      rest = fma(-times, y, x);
    else
      rest = x - times * leading<26>(y) - times * (y - leading<26>(y));
    // The quotient may have been rounded up to a whole number.
    return x < y ? a : with_sign_of(rest < 0 ? rest + y : rest, a);
  }
}

/// `value` where the remainder `rest` and `b` have opposite signs, and 0 elsewhere.
template <class V>
INLINE V where_signs_differ(V rest, V b, V value) {
  return rest * with_sign_of(all<V>(1), b) < 0 ? value : V{};
}

/// Of whole numbers below 2^50. Half a unit moves the quotient further from a whole number than
/// rounding can move it back. So a reciprocal will do, which a loop computes once if it can.
template <class V>
INLINE V whole_quotient(V a, V b) {
  return floor((a + with_sign_of(all<V>(0.5), b)) * (b == 0 ? b : 1.0 / b));
}

template <class V>
INLINE V integer_floordiv(V a, V b) {
  const auto would_trap = (b == 0) | (b == -1);
  const V divisor = would_trap ? all<V>(1) : b;
  const V quotient = a / divisor;
  const auto rounded_up = (quotient * divisor != a) & ((a ^ b) < 0);
  return would_trap ? a * b : rounded_up ? quotient - 1 : quotient;
}

/// No processor divides vectors of integers, so they are divided as doubles.
template <class V>
INLINE V vector_floordiv(V a, V b) {
  // The compiler makes shifts of it.
  if (__builtin_constant_p(b[0]) && (b[0] & (b[0] - 1)) == 0) return integer_floordiv(a, b);
  if constexpr (sizeof(Lane<V>) == 4) {
    const V quotient = in_float64(
        a, b, [](auto x, auto y) __attribute__((always_inline)) { return whole_quotient(x, y); });
    return b == -1 ? -a : quotient;
  } else {
    using Reals = Vec<f64, lanes<V>>;
    constexpr f64 kOffset = 0x1.8p52;  // adding it leaves a whole number in the low bits
    constexpr i64 kLimit = i64(1) << 50;
    if (in_any_lane((((a + kLimit) | (b + kLimit)) & -2 * kLimit) != 0))
      return each(a, b, integer_floordiv<i64>);
    const Reals x = as<Reals>(a + as<i64>(kOffset)) - kOffset;
    const Reals y = as<Reals>(b + as<i64>(kOffset)) - kOffset;
    return as<V>(whole_quotient(x, y) + kOffset) - as<i64>(kOffset);
  }
}

template <class V>
INLINE V floordiv(V a, V b) {
  if constexpr (!is_real<V>) {
    if constexpr (native<V>)
      return vector_floordiv(a, b);
    else if constexpr (is_better_as_scalars<V>)
      return each(a, b, integer_floordiv<i64>);
    else
      return integer_floordiv(a, b);
  } else if constexpr (!is_vector<V>) {
    return floordiv(splat<16 / sizeof a>(a), splat<16 / sizeof a>(b))[0];
  } else {
    // Dividing after removing the remainder keeps a == b * (a // b) + a % b.
    const V rest = real_remainder(a, b);
    const V quotient = (a - rest) / b - where_signs_differ(rest, b, all<V>(1));
    const V whole = floor(quotient);
    const V nearest = quotient - whole > 0.5f ? whole + 1 : whole;
    return b == 0 ? a / b : with_sign_of(abs(nearest), a / b);
  }
}

template <class V>
INLINE V mod(V a, V b) {
  if constexpr (is_better_as_scalars<V>) {
    return each(a, b, mod<i64>);
  } else if constexpr (!is_real<V>) {
    return b == 0 ? b : a - floordiv(a, b) * b;
  } else if constexpr (!is_vector<V>) {
    return mod(splat<16 / sizeof a>(a), splat<16 / sizeof a>(b))[0];
  } else {
    const V rest = real_remainder(a, b);
    return with_sign_of(rest + where_signs_differ(rest, b, b), b);
  }
}
