// Element-wise operations. They must agree with the checker.

// Integers wrap, and floats are rounded after each operation.
#define ARITHMETIC(name, symbol)                      \
  template <class T>                                  \
  INLINE T name(T a, T b) {                           \
    if constexpr (is_real<T>)                         \
      return device::name(a, b);                      \
    else                                              \
      return T(Unsigned<T>(a) symbol Unsigned<T>(b)); \
  }
ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)

#define FROM_LIBRARY(name)                        \
  INLINE f32 name(f32 x) { return ::name##f(x); } \
  INLINE f64 name(f64 x) { return ::name(x); }
FROM_LIBRARY(floor)
FROM_LIBRARY(sqrt)
FROM_LIBRARY(exp)
FROM_LIBRARY(exp2)
FROM_LIBRARY(expm1)
FROM_LIBRARY(log)
FROM_LIBRARY(log1p)
FROM_LIBRARY(tanh)
FROM_LIBRARY(erf)
FROM_LIBRARY(sin)
FROM_LIBRARY(cos)
FROM_LIBRARY(fabs)

template <class T>
INLINE T stop_gradient(T x) {
  return x;
}

// The C library's `round` takes halves away from zero, and ours takes them to the even neighbour.
INLINE f32 round(f32 x) { return ::rintf(x); }
INLINE f64 round(f64 x) { return ::rint(x); }

#define FROM_LIBRARY_FOR_TWO(name)                          \
  INLINE f32 name(f32 a, f32 b) { return ::name##f(a, b); } \
  INLINE f64 name(f64 a, f64 b) { return ::name(a, b); }
FROM_LIBRARY_FOR_TWO(pow)
FROM_LIBRARY_FOR_TWO(fmod)
FROM_LIBRARY_FOR_TWO(copysign)

template <class T>
INLINE T neg(T x) {
  return is_real<T> ? -x : sub(T(0), x);
}

/// A long sum would soon be too large to notice its terms, so it is taken in blocks. This moves a
/// block's sum to the total, and leaves in it what the total had no room for (Kahan's method).
template <class T>
INLINE void end_block(T& total, T& sum) {
  const T both = add(total, sum);
  sum = fabs(both) < infinity<T>() ? sub(sum, sub(both, total)) : T(0);
  total = both;
}

template <class T>
INLINE T abs(T x) {
  if constexpr (is_real<T>)
    return fabs(x);
  else
    return x < 0 ? neg(x) : x;
}

template <class T>
INLINE T invert(T x) {
  if constexpr (same<T, bool>)
    return !x;
  else
    return ~x;
}

template <class T>
INLINE T min(T a, T b) {
  return b < a || b != b ? b : a;
}

template <class T>
INLINE T max(T a, T b) {
  return b > a || b != b ? b : a;
}

template <class T>
INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
INLINE T sigmoid(T x) {
  const T small = exp(-fabs(x));  // exp(-x) would overflow where the result is subnormal
  const T above = x < 0 ? small : 1;
  const T below = small + 1;
  if constexpr (same<T, f64>) return above / below;
  // A divisor from 1 to 2 needs none of a division's tests.
  const f32 inverse = device::reciprocal(below);
  const f32 quotient = mul<f32>(above, inverse);
  return ::fmaf(::fmaf(-below, quotient, above), inverse, quotient);
}

COLD f32 divide(f32 a, f32 b) { return a / b; }

/// One correction of the product with the rounded inverse gives the correctly rounded quotient,
/// unless something overflows or underflows (Brisebarre, Muller and Raina, 2004).
template <int N>
INLINE void divide_all(f32 (&x)[N], f32 divisor) {
  const f32 inverse = divide(1, divisor);
  const auto size_of = [](f32 y) { return as<u32>(y) * 2 - 1; };  // zero becomes the largest
  u32 least = ~0U;
  f32 most = 0;
  UNROLLED for (const f32 each : x) least = min(least, size_of(each)),
                                    most = ::fmaxf(most, fabs(each));
  if (least >= size_of(0x1p-90f) && most <= 0x1p90f && divisor >= 0x1p-30f && divisor <= 0x1p30f) {
    UNROLLED for (f32& each : x) {
      const f32 rough = mul(each, inverse);
      each = ::fmaf(-::fmaf(divisor, rough, -each), inverse, rough);
    }
  } else {
    UNROLLED for (f32& each : x) each = divide(each, divisor);
  }
}

template <class T>
INLINE T floordiv(T a, T b) {
  if constexpr (is_real<T>) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return copysign(T(0), a / b);
    const T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    if (b == 0 || b == -1) return mul(a, b);
    const T quotient = a / b;
    return quotient - T(quotient * b != a && (a ^ b) < 0);
  }
}

template <class T>
INLINE T mod(T a, T b) {
  if constexpr (is_real<T>) {
    const T rest = fmod(a, b);
    if (rest == 0) return copysign(T(0), b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
  } else {
    return b == 0 ? b : sub(a, mul(floordiv(a, b), b));
  }
}

template <class T>
INLINE T pow(T base, T exponent) {
  T result = exponent >= 0 || base == 1 || base == -1;
  for (u64 rest = exponent; rest != 0; rest >>= 1, base = mul(base, base)) {
    if (rest & 1) result = mul(result, base);
  }
  return result;
}

template <class T>
INLINE T shl(T a, T count) {
  return Unsigned<T>(count) < 8 * sizeof a ? T(Unsigned<T>(a) << count) : 0;
}

template <class T>
INLINE T shr(T a, T count) {
  return a >> min<Unsigned<T>>(count, 8 * sizeof a - 1);
}

template <class To, class From>
INLINE To convert(From x) {
  return To(x);
}

/// Narrow integers are cut to size after each operation.
template <class S>
INLINE i32 wrap(i32 x) {
  return S(x);
}

template <class S>
INLINE f32 rounded(f32 x) {
  S narrow;
  write(&narrow, x);
  return read(&narrow);
}

/// A float as an integer between `low` and `high`, with NaN as 0.
template <class To, class T>
INLINE To saturate(T x, To low, To high) {
  return x != x ? 0 : x >= T(high) ? high : x <= T(low) ? low : To(x);
}

/// A double as a float whose last bit records any loss, so that rounding it again rounds only once.
INLINE f32 round_to_odd(f64 x) {
  const f32 nearest = f32(x);
  const u32 toward_zero = as<u32>(nearest) - (fabs(f64(nearest)) > fabs(x));
  return as<f32>(toward_zero | (nearest != x));
}
