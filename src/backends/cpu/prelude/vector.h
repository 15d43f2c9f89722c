// Vectors, by way of the GCC and Clang extension. There is no #include, because <immintrin.h> alone
// takes longer to compile than a kernel. The few instructions that the extension cannot express
// are inline assembly, which both compilers spell alike.

#define INLINE inline __attribute__((always_inline))
#define AVX512 (VECTOR_BYTES == 64)
#define AVX2 (VECTOR_BYTES >= 32)
#ifdef __clang__
#define SOURCE "v"  // given the choice, Clang always takes memory
#else
#define SOURCE "vm"
#endif

using abi::i64;
using i8 = signed char;
using i16 = short;
using i32 = int;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vec = typename VectorOf<T, N>::type;

template <class A, class B>
constexpr bool same = __is_same(A, B);

// clang-format off
template <bool kFirst, class A, class B> struct Chooser { using Type = A; };
template <class A, class B> struct Chooser<false, A, B> { using Type = B; };
template <bool kFirst, class A, class B> using Choice = typename Chooser<kFirst, A, B>::Type;
// clang-format on

template <class V>
constexpr bool is_vector = requires(V v) {
  v[0];
};

template <class V>
auto first_lane(V v) {
  if constexpr (is_vector<V>)
    return v[0];
  else
    return v;
}
template <class V>
using Lane = decltype(first_lane(V{}));
template <class V>
constexpr int lanes = sizeof(V) / sizeof(Lane<V>);

/// Whether V is one whole x86 register.
template <class V>
constexpr bool native = AVX2 && sizeof(V) >= 16 && sizeof(V) <= VECTOR_BYTES;

template <class To, class From>
INLINE To as(From x) {
  return __builtin_bit_cast(To, x);
}

template <int N, class T>
INLINE Vec<T, N> splat(T x) {
  return x - Vec<T, N>{};  // unlike adding zero, this keeps -0.0
}

/// `x` in every lane of a V, which may be a scalar.
template <class V, class T>
INLINE V all(T x) {
  return Lane<V>(x) - V{};
}

template <class To, class V>
INLINE auto convert(V x) {
  if constexpr (is_vector<V>)
    return __builtin_convertvector(x, Vec<To, lanes<V>>);
  else
    return To(x);
}

template <class T, int N>
INLINE Vec<T, N> iota() {
  if constexpr (N == 2) return Vec<T, N>{0, 1};
  if constexpr (N == 4) return Vec<T, N>{0, 1, 2, 3};
  if constexpr (N == 8) return Vec<T, N>{0, 1, 2, 3, 4, 5, 6, 7};
  if constexpr (N == 16) return Vec<T, N>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

/// 0, 1, 2, ... in integers as wide as the lanes of V.
template <class V>
INLINE auto lane_numbers() {
  return iota<Lane<decltype(V{} < V{})>, lanes<V>>();
}

/// The lanes that `from` picks out of `a` followed by `b`.
template <class V, class I>
INLINE V shuffle(V a, V b, I from) {
#ifdef __clang__
  V mixed;
  for (int i = 0; i < lanes<V>; ++i)
    mixed[i] = from[i] < lanes<V> ? a[from[i]] : b[from[i] - lanes<V>];
  return mixed;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

/// `f` of each lane of `a` and `b`.
template <class V, class F>
INLINE V each(V a, V b, F f) {
  if constexpr (is_vector<V>) {
    for (int i = 0; i < lanes<V>; ++i) a[i] = f(a[i], b[i]);
    return a;
  } else {
    return f(a, b);
  }
}

// A vector of booleans is a vector of i32, each 0 or -1. Memory operations take them as bits.

template <int N>
constexpr u32 kAllLanes = (1u << N) - 1;

template <int N>
INLINE u32 first_lanes(i64 count) {
  return count >= N ? kAllLanes<N> : count > 0 ? (1u << count) - 1 : 0;
}

template <int N>
INLINE Vec<i32, N> mask_of(bool x) {
  return splat<N>(-i32(x));
}

template <class M>
INLINE u32 bits_of(M mask) {
  u32 bits = 0;
  if constexpr (AVX512 && sizeof(M) >= 16) {
    u16 k;
    asm("vpmovd2m %1, %0" : "=k"(k) : "v"(mask));
    bits = k;
  } else if constexpr (native<M>) {
    asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  } else {
    for (int i = 0; i < lanes<M>; ++i) bits |= u32(mask[i] & 1) << i;
  }
  return bits;
}

template <class M, class V>
INLINE V select(M mask, V a, V b) {
  if constexpr (sizeof(Lane<V>) == 8 && is_vector<M>) {
    return convert<i64>(mask) < 0 ? a : b;
  } else {
    return mask ? a : b;
  }
}

// Comparing first, first + 1, ... with one number does not make a nest's lanes 64 bits wide.

template <int N>
INLINE Vec<i32, N> lanes_at(i64 first, i64 value) {
  const u64 lane = u64(value) - first;
  return iota<i32, N>() == i32(lane < N ? lane : N);
}

/// `test` of 64-bit lanes, a register at a time. It has no branch, since a kernel may hold hundreds
/// of these, and GCC's time grows with the square of a function's branches.
template <int N, class Test>
INLINE Vec<i32, N> lanes_where(i64 first, Test test) {
  if constexpr (N * sizeof(i64) <= VECTOR_BYTES) {
    return convert<i32>(test(first + iota<i64, N>()));
  } else {
    const auto low = first + iota<i64, N / 2>();
    return shuffle(as<Vec<i32, N>>(test(low)), as<Vec<i32, N>>(test(low + N / 2)),
                   2 * iota<i32, N>());
  }
}

template <int N>
INLINE Vec<i32, N> lanes_below(i64 first, i64 limit) {
  return lanes_where<N>(
      first, [=](auto i) __attribute__((always_inline)) { return i < limit; });
}

template <int N>
INLINE Vec<i32, N> lanes_above(i64 first, i64 limit) {
  return lanes_where<N>(
      first, [=](auto i) __attribute__((always_inline)) { return i > limit; });
}

/// Combines the lanes pairwise, halving the vector each time.
template <class V, class F>
INLINE Lane<V> reduce(V v, F combine) {
  if constexpr (lanes<V> == 2) {
    return combine(v[0], v[1]);
  } else {
    using Half = Vec<Lane<V>, lanes<V> / 2>;
    Half low, high;
    __builtin_memcpy(&low, &v, sizeof low);
    __builtin_memcpy(&high, reinterpret_cast<char*>(&v) + sizeof low, sizeof high);
    return reduce(combine(low, high), combine);
  }
}
