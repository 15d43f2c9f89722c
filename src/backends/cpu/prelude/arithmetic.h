// Element-wise operations, for scalars and vectors alike. They must agree with the checker.

template <class V>
constexpr bool is_real = same<Lane<V>, f32> || same<Lane<V>, f64>;

/// Whether there is an instruction for floating-point vectors like V.
template <class V>
constexpr bool native_real = native<V>&& is_real<V>;

/// SSE2 can neither compare nor multiply 64-bit integers.
template <class V>
constexpr bool is_better_as_scalars = !AVX2 && is_vector<V> && same<Lane<V>, i64>;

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

/// Sets the sign bit of `magnitude` where `x` has it.
template <class V>
INLINE V with_sign_of(V magnitude, V x) {
  using Bits = decltype(x < x);
  return as<V>(as<Bits>(magnitude) | (as<Bits>(x) & as<Bits>(all<V>(-0.0))));
}

/// The first `count` binary digits of doubles. Products of numbers that short are exact.
template <int count, class V>
INLINE V leading(V x) {
  return as<V>(as<Vec<i64, lanes<V>>>(x) & -(i64(1) << (53 - count)));
}

/// Whether a comparison holds in some lane.
template <class M>
INLINE bool in_any_lane(M mask) {
  if constexpr (!is_vector<M>) {
    return mask;
  } else if constexpr (native<M>) {
    return bits_of(as<Vec<i32, sizeof(M) / 4>>(mask)) != 0;
  } else {
    auto words = as<Vec<u64, sizeof(M) / 8>>(mask);
    u64 any = 0;
    for (int i = 0; i < lanes<decltype(words)>; ++i) any |= words[i];
    return any != 0;
  }
}

/// `f` of 32-bit lanes as doubles, a register at a time.
template <class V, class F>
INLINE V in_float64(V a, V b, F f) {
  if constexpr (sizeof(V) < VECTOR_BYTES) {
    return convert<Lane<V>>(f(convert<f64>(a), convert<f64>(b)));
  } else {
    struct Halves {
      Vec<f64, lanes<V> / 2> low, high;
    };
    const auto x = as<Halves>(convert<f64>(a)), y = as<Halves>(convert<f64>(b));
    return convert<Lane<V>>(as<Vec<f64, lanes<V>>>(Halves{f(x.low, y.low), f(x.high, y.high)}));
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

/// `mode` is the x86 immediate that says in which direction.
template <int mode, class V>
INLINE V round_natively(V x) {
  if constexpr (AVX512) {
    FOR_EITHER_WIDTH("vrndscale", "%1, %0, %0", "+v"(x) : "n"(mode));
  } else {
    FOR_EITHER_WIDTH("vround", "%1, %0, %0", "+x"(x) : "n"(mode));
  }
  return x;
}

/// Floats from this one up have no fraction, so adding it rounds a smaller one.
template <class V>
constexpr Lane<V> kWhole = sizeof(Lane<V>) == 4 ? 0x1p23 : 0x1p52;

template <class V>
INLINE V round(V x) {
  if constexpr (native_real<V>)
    return round_natively<8>(x);
  else if constexpr (is_vector<V>)
    return abs(x) < kWhole<V> ? with_sign_of(abs(x) + kWhole<V> - kWhole<V>, x) : x;
  else
    return __builtin_rint(x);
}

template <class V>
INLINE V stop_gradient(V x) {
  return x;
}

template <class V>
INLINE V floor(V x) {
  if constexpr (native_real<V>)
    return round_natively<9>(x);
  else
    return round(x) - (round(x) > x ? all<V>(1) : V{});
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
