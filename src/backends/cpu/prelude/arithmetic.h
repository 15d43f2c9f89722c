// Element-wise operations, for scalars and vectors alike. They must agree with the checker.

template <class V>
constexpr bool is_real = same<Lane<V>, f32> || same<Lane<V>, f64>;

/// Whether there is an instruction for floating-point vectors like V.
template <class V>
constexpr bool native_real = native<V>&& is_real<V>;

template <class T>
INLINE T infinity() {
  return __builtin_inf();
}

template <class T>
INLINE T not_a_number() {
  return __builtin_nan("");
}

#define FOR_EITHER_WIDTH(instruction, operands, ...) \
  if constexpr (sizeof(Lane<V>) == 4)                \
    asm(instruction "ps " operands : __VA_ARGS__);   \
  else                                               \
    asm(instruction "pd " operands : __VA_ARGS__)

/// a * b + c, fused where the processor can. Kernels' own arithmetic is never fused.
template <class V>
INLINE V fma(V a, V b, V c) {
  if constexpr (native_real<V>) {
    FOR_EITHER_WIDTH("vfmadd213", "%2, %1, %0", "+v"(a) : "v"(b), SOURCE(c));
    return a;
  } else {
    return a * b + c;
  }
}

// These two give `b` when either is NaN.

template <class V>
INLINE V lesser(V a, V b) {
  if constexpr (native_real<V>) {
    V result;
    FOR_EITHER_WIDTH("vmin", "%2, %1, %0", "=v"(result) : "v"(a), "v"(b));
    return result;
  } else {
    return a < b ? a : b;
  }
}

template <class V>
INLINE V greater(V a, V b) {
  if constexpr (native_real<V>) {
    V result;
    FOR_EITHER_WIDTH("vmax", "%2, %1, %0", "=v"(result) : "v"(a), "v"(b));
    return result;
  } else {
    return a > b ? a : b;
  }
}

template <class V>
INLINE V min(V a, V b) {
  return b != b ? b : lesser(b, a);
}

template <class V>
INLINE V max(V a, V b) {
  return b != b ? b : greater(b, a);
}

template <class V>
INLINE V invert(V x) {
  if constexpr (same<V, bool>)
    return !x;
  else
    return ~x;
}

template <class V>
INLINE V abs(V x) {
  if constexpr (!is_real<V>) {
    return x < 0 ? -x : x;
  } else if constexpr (is_vector<V>) {
    using Bits = decltype(x < x);
    return as<V>(as<Bits>(x) & ~as<Bits>(all<V>(-0.0)));
  } else {
    return __builtin_fabs(x);
  }
}

template <class V>
INLINE V sqrt(V x) {
  if constexpr (native_real<V>) {
    FOR_EITHER_WIDTH("vsqrt", "%0, %0", "+v"(x));
    return x;
  } else {
    return each(
        x, x, [](auto a, auto) { return sizeof a == 4 ? __builtin_sqrtf(a) : __builtin_sqrt(a); });
  }
}

// `mode` is the x86 immediate that rounds as the C library's `function` does.
#define ROUNDING(name, mode, function)                                      \
  template <class V>                                                        \
  INLINE V name(V x) {                                                      \
    if constexpr (native_real<V> && AVX512) {                               \
      FOR_EITHER_WIDTH("vrndscale", mode ", %0, %0", "+v"(x));              \
    } else if constexpr (native_real<V>) {                                  \
      FOR_EITHER_WIDTH("vround", mode ", %0, %0", "+x"(x));                 \
    } else {                                                                \
      x = each(x, x, [](auto a, auto) { return __builtin_##function(a); }); \
    }                                                                       \
    return x;                                                               \
  }
ROUNDING(floor, "$9", floor)
ROUNDING(round, "$8", rint)

template <class T>
INLINE T real_floordiv(T a, T b) {
  if (b == 0) return a / b;
  const T rest = __builtin_fmod(a, b);
  const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return __builtin_copysign(0, a / b);
  const T whole = __builtin_floor(quotient);
  return quotient - whole > T(0.5) ? whole + 1 : whole;
}

template <class T>
INLINE T real_mod(T a, T b) {
  const T rest = __builtin_fmod(a, b);
  if (rest == 0) return __builtin_copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class V>
INLINE V floordiv(V a, V b) {
  if constexpr (is_real<V>) {
    return each(a, b, real_floordiv<Lane<V>>);
  } else {
    const auto would_trap = (b == 0) | (b == -1);
    const V divisor = would_trap ? all<V>(1) : b;
    const V quotient = a / divisor;
    const auto rounded_up = (quotient * divisor != a) & ((a ^ b) < 0);
    return would_trap ? a * b : rounded_up ? quotient - 1 : quotient;
  }
}

template <class V>
INLINE V mod(V a, V b) {
  if constexpr (is_real<V>) {
    return each(a, b, real_mod<Lane<V>>);
  } else {
    return b == 0 ? b : a - floordiv(a, b) * b;
  }
}

template <class V>
INLINE V pow(V base, V exponent) {
  return each(base, exponent, [](Lane<V> a, Lane<V> b) -> Lane<V> {
    if constexpr (is_real<V>) {
      return sizeof a == 4 ? __builtin_powf(a, b) : __builtin_pow(a, b);
    } else {
      Lane<V> result = b >= 0 || a == 1 || a == -1;
      for (u64 rest = b; rest != 0; rest >>= 1, a *= a) result *= rest & 1 ? a : 1;
      return result;
    }
  });
}

template <class V>
INLINE V shl(V a, V count) {
  constexpr int kLast = 8 * sizeof(Lane<V>) - 1;
  return (count & ~kLast) == 0 ? a << (count & kLast) : V{};
}

template <class V>
INLINE V shr(V a, V count) {
  constexpr int kLast = 8 * sizeof(Lane<V>) - 1;
  return a >> ((count & ~kLast) == 0 ? count : all<V>(kLast));
}

/// Narrow integers live in 32-bit lanes, and are cut to size after each operation.
template <class T, class V>
INLINE V wrap(V x) {
  constexpr int kSpare = 32 - 8 * sizeof(T);
  if constexpr (same<T, u8>)
    return x & 255;
  else
    return x << kSpare >> kSpare;
}

/// A float as an integer between `low` and `high`, with NaN as 0.
template <class To, class V>
INLINE auto saturate(V x, To low, To high) {
  const auto is_high = x >= Lane<V>(high);
  const auto inside = convert<To>(is_high | (x != x) ? V{} : greater(x, all<V>(low)));
  return select(convert<i32>(is_high), all<decltype(convert<To>(x))>(high), inside);
}

/// A double as a float whose last bit records any loss, so that rounding it again rounds only once.
template <class V>
INLINE auto round_to_odd(V x) {
  if constexpr (is_vector<V>) {
    const auto nearest = convert<f32>(x);
    const V back = convert<f64>(nearest);
    const auto toward_zero = as<Vec<i32, lanes<V>>>(nearest) + convert<i32>(abs(back) > abs(x));
    return as<Vec<f32, lanes<V>>>(toward_zero | (convert<i32>(back != x) & 1));
  } else {
    return round_to_odd(splat<2>(x))[0];
  }
}
