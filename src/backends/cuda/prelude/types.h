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

template <class S>
INLINE auto read(const S* from) {
  if constexpr (same<S, b8>)
    return from->bits != 0;
  else if constexpr (same<S, f16>)
    return device::half_to_float(from->bits);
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
    to->bits = device::float_to_half(x);
  else if constexpr (same<S, bf16>)
    to->bits = device::float_to_bfloat(x);
  else
    *to = S(x);
}

template <class T>
INLINE T infinity() {
  return as<f32>(0x7F800000);
}

template <class T>
INLINE T not_a_number() {
  return as<f32>(0x7FC00000);
}
