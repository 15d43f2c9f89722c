// Element types. A value in a register has 32 or 64 bits, however narrow it is in memory.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using abi::i64;
using f32 = float;
using f64 = double;

// clang-format off
struct b8 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;

template <bool kFirst, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <class T> using Unsigned = typename Choice<sizeof(T) == 8, u64, u32>::Type;
// clang-format on

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class To, class From>
INLINE To as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// The processor's conversions change the bits of a NaN, which matters only to a kernel that looks.
#ifdef KEEP_NAN_BITS
constexpr bool kKeepNanBits = true;
#else
constexpr bool kKeepNanBits = false;
#endif

INLINE f32 from_half(u16 bits) {
  if (!kKeepNanBits || (bits & 0x7FFF) <= 0x7C00) return device::half_to_float(bits);
  return as<f32>(u32(bits & 0x8000) << 16 | 0x7F800000 | u32(bits & 0x3FF) << 13);
}

/// `rounded`, or if `x` is NaN its sign and the high bits of its fraction.
template <int kFractionBits>
INLINE u16 with_nan_bits(u16 rounded, f32 x) {
  if (!kKeepNanBits || x == x) return rounded;
  constexpr u32 kFraction = (1 << kFractionBits) - 1;
  const u32 fraction = as<u32>(x) >> (23 - kFractionBits) & kFraction;
  return (as<u32>(x) >> 16 & 0x8000) | (0x7FFF & ~kFraction) |
         (fraction ? fraction : (kFraction + 1) / 2);
}

template <class S>
INLINE auto read(const S* from) {
  if constexpr (same<S, b8>)
    return from->bits != 0;
  else if constexpr (same<S, f16>)
    return from_half(from->bits);
  else if constexpr (same<S, bf16>)
    return as<f32>(u32{from->bits} << 16);
  else
    return +*from;
}

template <class S>
using Value = decltype(read(static_cast<const S*>(nullptr)));

template <class S>
INLINE void write(S* to, Value<S> x) {
  if constexpr (same<S, b8>)
    to->bits = x;
  else if constexpr (same<S, f16>)
    to->bits = with_nan_bits<10>(device::float_to_half(x), x);
  else if constexpr (same<S, bf16>)
    to->bits = with_nan_bits<7>(device::float_to_bfloat(x), x);
  else
    *to = S(x);
}

template <class From, class To>
INLINE Value<To> bitcast(Value<From> x) {
  From from;
  write(&from, x);
  const To to = as<To>(from);
  return read(&to);
}

template <class T>
INLINE T infinity() {
  return as<f32>(0x7F800000);
}

template <class T>
INLINE T not_a_number() {
  return as<f32>(0x7FC00000);
}
