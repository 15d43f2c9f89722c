// Transcendental functions. Each list of coefficients is a minimax fit over the stated interval,
// rounded one at a time. In float64, exp and log are Taylor series.

/// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
INLINE V polynomial(V x, Lane<V> c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return all<V>(c0);
  else
    return fma(polynomial(x, rest...), x, all<V>(c0));
}

/// `y` where x is positive and finite, and elsewhere the logarithm of x.
template <class V>
INLINE V with_limits_of_log(V y, V x) {
  const V limit = x == 0 ? all<V>(-__builtin_inf()) : x < 0 ? all<V>(__builtin_nan("")) : x;
  return x > 0 ? (x < infinity<Lane<V>>() ? y : x) : limit;
}

namespace single {

template <class V>
using Bits = Vec<i32, lanes<V>>;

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
  /// It leaves n, plus the biases of two exponents, in the low bits of `shifted`.
  static constexpr f32 kShift = kRounder + 254;

  V shifted, n, r;

  INLINE explicit Reduced(V x)
      : shifted(fma(x, all<V>(0x1.715476p0f), all<V>(kShift))),
        n(shifted - kShift),
        r(fma(n, all<V>(-kLn2Low), fma(n, all<V>(-kLn2High), x))) {}

  INLINE Reduced(V whole, V rest) : shifted(whole + kShift), n(whole), r(rest) {}

  INLINE Bits<V> exponent() const { return as<Bits<V>>(shifted) - as<i32>(kShift); }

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
    const Bits<V> both = as<Bits<V>>(parts.shifted);
    const Bits<V> half = both >> 1 << 23;
    return y * as<V>(half) * as<V>((both << 23) - half);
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
  return with_limits_of_log(fma(n, all<V>(kLn2High), f + small), x);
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

/// x = n pi / 2 + r, with |r| <= 0.87.
template <class V>
struct Angle {
  static constexpr f32 kLargest = 0x1p19f;  // beyond it, n has too many digits

  Bits<V> quadrant;
  V r;

  INLINE explicit Angle(V x) {
    const V shifted = fma(x, all<V>(0x1.45f306p-1f), all<V>(kRounder));
    const auto n = convert<f64>(shifted - kRounder);
    quadrant = as<Bits<V>>(shifted);
    r = convert<f32>(convert<f64>(x) - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34);
  }

  /// (sin(r) - r) / r^3
  INLINE V sine_series() const {
    return polynomial(r * r, -0.16666645f, 0.008331585f, -0.00019442929f);
  }

  INLINE V cosine() const {
    return polynomial(r * r, 1.0f, -0.5f, 0.04166663f, -0.0013886619f, 2.4358002e-05f);
  }
};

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

/// As `polynomial`, with half the latency.
template <class V, class... Rest>
INLINE V long_polynomial(V x, f64 c0, f64 c1, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return polynomial(x, c0, c1);
  else
    return fma(long_polynomial(x, rest...), x * x, polynomial(x, c0, c1));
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

/// y 2^n, for a whole n.
template <class V>
INLINE V scaled(V y, V n) {
  if constexpr (AVX512 && native<V>) {
    asm("vscalefpd %1, %0, %0" : "+v"(y) : "v"(n));
    return y;
  } else {
    const V half = n * 0.5 + kRounder;
    return y * power_of_two(half) * power_of_two(n - (half - kRounder) + kRounder);
  }
}

template <class V>
INLINE V exp_of(Reduced<V> parts) {
  return scaled(parts.expm1_of_r() + 1.0, parts.n);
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

/// x = 2^n (1 + f), with f in [-0.293, 0.415].
template <class V>
struct Factored {
  V n, f;

  /// Of x 2^-shift, for a normal x.
  INLINE Factored(V x, V shift) {
    constexpr u64 kRootHalf = 0x3FE6A09E667F3BCD;
    const Bits<V> bits = as<Bits<V>>(x) + (as<u64>(1.0) - kRootHalf);
    n = as<V>((bits >> 52) + as<u64>(kRounder)) - (shift + (kRounder + 1023));
    f = as<V>((bits & ((u64(1) << 52) - 1)) + kRootHalf) - 1.0;
  }

  INLINE explicit Factored(V x)
      : Factored(x < 0x1p-1022 ? x * 0x1p52 : x, x < 0x1p-1022 ? all<V>(52) : V{}) {}
};

/// As single::log_plus. With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2 s is f - f s.
template <class V>
INLINE V log_plus(V x, V correction) {
  const auto [n, f] = Factored<V>(x);
  const V s = f / (f + 2.0);
  const V square = s * s;
  const V small =
      fma(s, fma(square, series<atanh_term, 10>(square), -f), fma(n, all<V>(kLn2Low), correction));
  return with_limits_of_log(fma(n, all<V>(kLn2High), f + small), x);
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
INLINE V tanh(V x) {
  const Reduced<V> parts(lesser(all<V>(40), abs(x + x)));
  const V scale = power_of_two(parts.n + kRounder);
  const V less_one = fma(parts.expm1_of_r(), scale, scale - 1.0);
  return with_sign_of(less_one / (less_one + 2.0), x);
}

template <class V>
INLINE V sigmoid(V x) {
  const V small = exp(-abs(x));
  return (x < 0 ? small : all<V>(1)) / (small + 1.0);
}

/// As single::erf.
template <class V>
INLINE V erf(V x) {
  const V a = lesser(all<V>(6), abs(x));
  const V near =
      long_polynomial(a * a, 0.12837916709551256, -0.3761263890318334, 0.11283791670936535,
                      -0.02686617064186809, 0.005223977595822638, -0.0008548325434785804,
                      0.00012055278840953459, -1.4924431495296297e-05, 1.6443706732751054e-06,
                      -1.6180459449324576e-07, 1.3600992399350509e-08, -7.577910697773325e-10);
  const Reduced<V> far(long_polynomial(
      a - 1.0, -1.849605509933249, -2.638967514234572, -0.8431072563700449, -0.041561097813263406,
      0.010033823027896056, -0.0019778883564242544, 0.00023726720838268518, 2.642364349189667e-05,
      -2.7429370840634816e-05, 9.96969196786153e-06, -2.4117931861594463e-06,
      3.9578467963254625e-07, -3.632898528543012e-08, -1.7184206912063364e-10,
      4.329316562586571e-10, -3.3581305302411874e-11));
  const V complement = (far.expm1_of_r() + 1.0) * power_of_two(far.n + kRounder);
  return with_sign_of(a < 1 ? fma(near, a, a) : 1.0 - complement, x);
}

/// x = n pi / 2 + r, with |r| <= pi / 4.
template <class V>
struct Angle {
  static constexpr f64 kLargest = 0x1p24;

  Bits<V> quadrant;
  V r;

  INLINE explicit Angle(V x) {
    const V shifted = fma(x, all<V>(0x1.45f306dc9c883p-1), all<V>(kRounder));
    const V n = shifted - kRounder;
    quadrant = as<Bits<V>>(shifted);
    // All but the last part of pi / 2 have 29 digits, so that their products with n are exact.
    r = fma(n, all<V>(-0x1.921fb54p0), x);
    r = fma(n, all<V>(-0x1.10b4612p-30), r);
    r = fma(n, all<V>(0x1.676733bp-60), r);
    r = fma(n, all<V>(-0x1.701b839a25205p-92), r);
  }

  INLINE V sine_series() const {
    return polynomial(r * r, -0.16666666666666632, 0.00833333333332249, -0.00019841269829857776,
                      2.7557313706981028e-06, -2.505076023534488e-08, 1.58969086891624e-10);
  }

  INLINE V cosine() const {
    return polynomial(r * r, 1.0, -0.5, 0.0416666666666666, -0.0013888888888874474,
                      2.4801587289671533e-05, -2.755731440102781e-07, 2.087572928054242e-09,
                      -1.1359934189914766e-11);
  }
};

}  // namespace wide

/// sin(x + quarter_turns * pi / 2)
template <int quarter_turns, class V>
INLINE V turned_sin(V x) {
  using T = Lane<V>;
  using Angle = Choice<same<T, f32>, single::Angle<V>, wide::Angle<V>>;
  const Angle angle(x);
  const V r = angle.r;
  const V sine = x == 0 ? x : fma(angle.sine_series(), r * r * r, r);
  // The quadrant's upper bit lands on the sign, and its lower bit makes the number 2.
  const V turn = as<V>((angle.quadrant + quarter_turns) << (8 * sizeof(T) - 2));
  using Bits = decltype(x < x);
  const V y =
      as<V>(as<Bits>(turn != 0 ? angle.cosine() : sine) ^ as<Bits>(with_sign_of(V{}, turn)));
  if (__builtin_expect(!in_any_lane(abs(x) > Angle::kLargest), true)) return y;
  return each(x, y, [](T a, T usual) {
    return abs(a) > Angle::kLargest ? T(quarter_turns ? __builtin_cos(a) : __builtin_sin(a))
                                    : usual;
  });
}

// A scalar goes through the vector code, so that a result does not depend on where it is computed.
#define DEFINE(name, in_single, in_wide)       \
  template <class V>                           \
  INLINE V name(V x) {                         \
    if constexpr (!is_vector<V>)               \
      return name(splat<16 / sizeof x>(x))[0]; \
    else if constexpr (same<Lane<V>, f64>)     \
      return in_wide(x);                       \
    else                                       \
      return in_single(x);                     \
  }
DEFINE(exp, single::exp, wide::exp)
DEFINE(exp2, single::exp2, wide::exp2)
DEFINE(expm1, single::expm1, wide::expm1)
DEFINE(log, single::log, wide::log)
DEFINE(log1p, single::log1p, wide::log1p)
DEFINE(tanh, single::tanh, wide::tanh)
DEFINE(sigmoid, single::sigmoid, wide::sigmoid)
DEFINE(erf, single::erf, wide::erf)
DEFINE(sin, turned_sin<0>, turned_sin<0>)
DEFINE(cos, turned_sin<1>, turned_sin<1>)
