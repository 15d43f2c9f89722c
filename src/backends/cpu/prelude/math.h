// Transcendental functions. In float32 they are polynomials, each a minimax fit over the stated
// interval whose coefficients were rounded one at a time. In float64, exp and log are Taylor series
// and the functions that are not made of them are the C library's.

namespace single {

template <class V>
using Bits = Vec<i32, lanes<V>>;

/// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
INLINE V polynomial(V x, f32 c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return all<V>(c0);
  else
    return fma(polynomial(x, rest...), x, all<V>(c0));
}

/// Sets the sign bit of `magnitude` where `x` has it.
template <class V>
INLINE V with_sign_of(V magnitude, V x) {
  return as<V>(as<Bits<V>>(magnitude) | (as<Bits<V>>(x) & as<i32>(-0.0f)));
}

// Adding this rounds a small float to an integer, and leaves that in the low bits.
constexpr f32 kRounder = 0x1.8p23f;
// The high part is short, so that its product with a small integer is exact.
constexpr f32 kLn2High = 0x1.62e4p-1f;
constexpr f32 kLn2Low = 0x1.7f7d1cp-20f;

template <class V>
INLINE V power_of_two(Bits<V> n) {
  return as<V>((n + 127) << 23);
}

/// x = n ln 2 + r, with |r| <= ln 2 / 2.
template <class V>
struct Reduced {
  V shifted, n, r;

  INLINE explicit Reduced(V x)
      : shifted(fma(x, all<V>(0x1.715476p0f), all<V>(kRounder))),
        n(shifted - kRounder),
        r(fma(n, all<V>(-kLn2Low), fma(n, all<V>(-kLn2High), x))) {}

  INLINE Reduced(V whole, V rest) : shifted(whole + kRounder), n(whole), r(rest) {}

  INLINE Bits<V> exponent() const { return as<Bits<V>>(shifted) - as<i32>(kRounder); }

  /// (exp(r) - 1) / r
  INLINE V series() const {
    return polynomial(r, 1.0f, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366273f, 0.0013870709f);
  }
};

template <class V>
INLINE V exp_of(Reduced<V> parts) {
  V y = fma(parts.series(), parts.r, all<V>(1));
  if constexpr (AVX512 && native<V>) {
    asm("vscalefps %1, %0, %0" : "+v"(y) : "v"(parts.n));
    return y;
  } else {
    // Two factors reach the subnormals and infinity, which one cannot.
    const Bits<V> half = parts.exponent() >> 1;
    return y * power_of_two<V>(half) * power_of_two<V>(parts.exponent() - half);
  }
}

template <class V>
INLINE V exp_below_100(V x) {
  return exp_of(Reduced<V>(greater(all<V>(-110), x)));
}

template <class V>
INLINE V exp(V x) {
  return exp_below_100(lesser(all<V>(100), x));
}

template <class V>
INLINE V exp2(V x) {
  x = greater(all<V>(-160), lesser(all<V>(130), x));
  const V n = x + kRounder - kRounder;
  return exp_of(Reduced<V>(n, (x - n) * 0x1.62e43p-1f));
}

template <class V>
INLINE V expm1(V x) {
  const Reduced<V> parts(greater(all<V>(-20), lesser(all<V>(89), x)));
  const V scale = power_of_two<V>(parts.exponent() - 1);  // halved, since 2^128 would overflow
  const V half = fma(parts.series(), parts.r * scale, scale - 0.5f);
  return abs(x) < 0x1p-25f ? x : half + half;
}

/// log(x) + correction, for a correction below the last place of the result.
template <class V>
INLINE V log_plus(V x, V correction) {
  constexpr i32 kRootHalf = 0x3F3504F3;
  const auto subnormal = x < 0x1p-126f;
  const Bits<V> bits = as<Bits<V>>(subnormal ? x * 0x1p23f : x) - kRootHalf;
  const V n = convert<f32>((bits >> 23) - (subnormal & 23));
  const V f = as<V>((bits & 0x7FFFFF) + kRootHalf) - 1.0f;  // in [-0.293, 0.415]
  const V series = polynomial(f, -0.49999988f, 0.33333325f, -0.2500161f, 0.20002013f, -0.1660843f,
                              0.14180596f, -0.132475f, 0.12914729f, -0.0762317f);
  const V small = fma(f * f, series, fma(n, all<V>(kLn2Low), correction));
  const V y = fma(n, all<V>(kLn2High), f + small);
  const V special = x == 0 ? all<V>(-__builtin_inff()) : x < 0 ? all<V>(__builtin_nanf("")) : x;
  return x > 0 ? (x < __builtin_inff() ? y : x) : special;
}

template <class V>
INLINE V log(V x) {
  return log_plus(x, V{});
}

template <class V>
INLINE V log1p(V x) {
  const V sum = x + 1.0f;
  return sum == 1.0f ? x : log_plus(sum, (x - (sum - 1.0f)) / sum);
}

template <class V>
INLINE V tanh(V x) {
  const Reduced<V> parts(lesser(all<V>(20), abs(x + x)));
  const V scale = power_of_two<V>(parts.exponent());
  const V less_one = fma(parts.series(), parts.r * scale, scale - 1.0f);
  return with_sign_of(less_one / (less_one + 2.0f), x);
}

template <class V>
INLINE V sigmoid(V x) {
  const V small = exp_below_100(
      with_sign_of(x, all<V>(-1)));  // exp(-x) would overflow where the result is subnormal
  return (x < 0 ? small : all<V>(1)) / (small + 1.0f);
}

template <class V>
INLINE V erf(V x) {
  const V a = lesser(all<V>(4), abs(x));
  // Below 1, erf(a) / a - 1 in terms of a^2. Above, log(erfc(a)) in terms of a - 1.
  const V near = polynomial(a * a, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f,
                            0.005187162f, -0.0007997853f, 7.806903e-05f);
  const V far = polynomial(a - 1.0f, -1.8496056f, -2.6389627f, -0.8431724f, -0.041262165f,
                           0.00945244f, -0.0014806791f, 8.99248e-05f);
  return with_sign_of(a < 1 ? fma(near, a, a) : 1.0f - exp_below_100(far), x);
}

/// sin(x + quarter_turns * pi / 2)
template <int quarter_turns, class V>
INLINE V turned_sin(V x) {
  const V shifted = fma(x, all<V>(0x1.45f306p-1f), all<V>(kRounder));
  const auto n = convert<f64>(shifted - kRounder);
  const V r = convert<f32>(convert<f64>(x) - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34);
  const V t = r * r;  // |r| <= 0.87
  const V sine =
      r == 0 ? r : fma(polynomial(t, -0.16666645f, 0.008331585f, -0.00019442929f), t * r, r);
  const V cosine = polynomial(t, 1.0f, -0.5f, 0.04166663f, -0.0013886619f, 2.4358002e-05f);
  const Bits<V> quadrant = as<Bits<V>>(shifted) + quarter_turns;
  const V y = as<V>(as<Bits<V>>((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
  constexpr f32 kLargest = 0x1p19f;  // beyond it, n has too many digits for that reduction
  if (__builtin_expect(bits_of(abs(x) > kLargest) == 0, true)) return y;
  return each(x, y, [](f32 a, f32 usual) {
    return abs(a) > kLargest ? f32(quarter_turns ? __builtin_cos(a) : __builtin_sin(a)) : usual;
  });
}

}  // namespace single

namespace wide {

template <class V>
using Bits = Vec<u64, lanes<V>>;

constexpr f64 kRounder = 0x1.8p52;
constexpr f64 kLn2High = 0x1.62e42feep-1;
constexpr f64 kLn2Low = 0x1.a39ef35793c76p-33;

constexpr f64 exp_term(int i) { return i == 0 ? 0.5 : exp_term(i - 1) / (i + 2); }
constexpr f64 atanh_term(int i) { return 2.0 / (2 * i + 3); }

/// The sum of term(first + i) x^i for i below `count`. By halves, for a short latency.
template <f64 (*term)(int), int count, int first = 0, class V>
INLINE V series(V x) {
  if constexpr (count == 1) {
    constexpr f64 kTerm = term(first);
    return all<V>(kTerm);
  } else {
    constexpr int kLower = 1 << (31 - __builtin_clz(count - 1));
    V power = x;
#pragma GCC unroll 4
    for (int i = 1; i < kLower; i *= 2) power *= power;
    return fma(series<term, count - kLower, first + kLower>(x), power,
               series<term, kLower, first>(x));
  }
}

/// 2 to the power of the integer that adding kRounder has left in `shifted`.
template <class V>
INLINE V power_of_two(V shifted) {
  return as<V>((as<Bits<V>>(shifted) + 1023) << 52);
}

/// x = n ln 2 + r, with |r| <= ln 2 / 2.
template <class V>
struct Reduced {
  V n, r;

  INLINE explicit Reduced(V x)
      : n(fma(x, all<V>(0x1.71547652b82fep0), all<V>(kRounder)) - kRounder),
        r(fma(n, all<V>(-kLn2Low), fma(n, all<V>(-kLn2High), x))) {}

  INLINE Reduced(V whole, V rest) : n(whole), r(rest) {}

  INLINE V expm1_of_r() const { return fma(r * r, series<exp_term, 12>(r), r); }
};

template <class V>
INLINE V exp_of(Reduced<V> parts) {
  const V n = parts.n;
  V y = parts.expm1_of_r() + 1.0;
  if constexpr (AVX512 && native<V>) {
    asm("vscalefpd %1, %0, %0" : "+v"(y) : "v"(n));
    return y;
  } else {
    const V half = n * 0.5 + kRounder;
    return y * power_of_two(half) * power_of_two(n - (half - kRounder) + kRounder);
  }
}

template <class V>
INLINE V exp(V x) {
  return exp_of(Reduced<V>(greater(all<V>(-750), lesser(all<V>(710), x))));
}

template <class V>
INLINE V exp2(V x) {
  x = greater(all<V>(-1080), lesser(all<V>(1025), x));
  const V n = x + kRounder - kRounder;
  return exp_of(Reduced<V>(n, (x - n) * 0x1.62e42fefa39efp-1));
}

template <class V>
INLINE V expm1(V x) {
  const Reduced<V> parts(greater(all<V>(-40), lesser(all<V>(710), x)));
  const V scale = power_of_two(parts.n - 1.0 + kRounder);  // halved, since 2^1024 would overflow
  const V half = fma(parts.expm1_of_r(), scale, scale - 0.5);
  return abs(x) < 0x1p-54 ? x : half + half;
}

/// As single::log_plus. With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2 s is f - f s.
template <class V>
INLINE V log_plus(V x, V correction) {
  constexpr u64 kRootHalf = 0x3FE6A09E667F3BCD;
  constexpr u64 kOne = u64(1023) << 52;
  const auto subnormal = x < 0x1p-1022;
  const Bits<V> bits = as<Bits<V>>(subnormal ? x * 0x1p52 : x) + (kOne - kRootHalf);
  const V biased = as<V>((bits >> 52) + as<u64>(kRounder)) - kRounder;
  const V n = biased - (subnormal ? all<V>(1023 + 52) : all<V>(1023));
  const V f = as<V>((bits & ((u64(1) << 52) - 1)) + kRootHalf) - 1.0;
  const V s = f / (f + 2.0);
  const V square = s * s;
  const V small =
      fma(s, fma(square, series<atanh_term, 10>(square), -f), fma(n, all<V>(kLn2Low), correction));
  const V y = fma(n, all<V>(kLn2High), f + small);
  const V special = x == 0 ? all<V>(-__builtin_inf()) : x < 0 ? all<V>(__builtin_nan("")) : x;
  return x > 0 ? (x < __builtin_inf() ? y : x) : special;
}

template <class V>
INLINE V log(V x) {
  return log_plus(x, V{});
}

template <class V>
INLINE V log1p(V x) {
  const V sum = x + 1.0;
  return sum == 1.0 ? x : log_plus(sum, (x - (sum - 1.0)) / sum);
}

template <class V>
INLINE V sigmoid(V x) {
  const V small = exp(-abs(x));
  return (x < 0 ? small : all<V>(1)) / (small + 1.0);
}

#define FROM_LIBRARY(name)                                             \
  template <class V>                                                   \
  INLINE V name(V x) {                                                 \
    return each(x, x, [](f64 a, f64) { return __builtin_##name(a); }); \
  }
FROM_LIBRARY(tanh)
FROM_LIBRARY(erf)
FROM_LIBRARY(sin)
FROM_LIBRARY(cos)

}  // namespace wide

// A scalar goes through the vector code, so that a result does not depend on where it is computed.
#define DEFINE(name, in_single)                \
  template <class V>                           \
  INLINE V name(V x) {                         \
    if constexpr (!is_vector<V>)               \
      return name(splat<16 / sizeof x>(x))[0]; \
    else if constexpr (same<Lane<V>, f64>)     \
      return wide::name(x);                    \
    else                                       \
      return single::in_single(x);             \
  }
DEFINE(exp, exp)
DEFINE(exp2, exp2)
DEFINE(expm1, expm1)
DEFINE(log, log)
DEFINE(log1p, log1p)
DEFINE(tanh, tanh)
DEFINE(sigmoid, sigmoid)
DEFINE(erf, erf)
DEFINE(sin, turned_sin<0>)
DEFINE(cos, turned_sin<1>)
