// Loads and stores. In registers, 16-bit floats are f32 and narrow integers are i32.

enum class f16 : u16 {};
enum class bf16 : u16 {};
enum class b8 : u8 {};

template <class S>
constexpr bool is_half = same<S, f16> || same<S, bf16>;

/// The number that holds the bits of an element.
template <class S>
using BitsOf = Choice<is_half<S>, u16, Choice<same<S, b8>, u8, S>>;

template <class S, int N>
using Raw = Vec<BitsOf<S>, N>;

template <class S>
using Value = Choice<is_half<S>, f32, Choice<(sizeof(S) < 4), i32, S>>;

// GCC would split these two in halves.

template <class R>
INLINE Vec<i32, lanes<R>> extend(R raw) {
  Vec<i32, lanes<R>> x;
  if constexpr (!native<R>)
    x = convert<i32>(raw);
  else if constexpr (same<Lane<R>, u16>)
    asm("vpmovzxwd %1, %0" : "=v"(x) : SOURCE(raw));
  else if constexpr (same<Lane<R>, i16>)
    asm("vpmovsxwd %1, %0" : "=v"(x) : SOURCE(raw));
  else if constexpr (same<Lane<R>, u8>)
    asm("vpmovzxbd %1, %0" : "=v"(x) : SOURCE(raw));
  else
    asm("vpmovsxbd %1, %0" : "=v"(x) : SOURCE(raw));
  return x;
}

template <class R, class V>
INLINE R truncate(V x) {
  R raw;
  if constexpr (AVX2 && sizeof(V) == 32 && sizeof(R) == 8) {
    Vec<u32, 8> halves;  // each starts with the low bytes of its four lanes
    asm("vpshufb %2, %1, %0" : "=x"(halves) : "x"(x), "x"(splat<8>(0x0C080400)));
    raw = as<R>(halves[0] | u64{halves[4]} << 32);
  } else if constexpr (!AVX512 || !native<R>)
    raw = convert<Lane<R>>(x);
  else if constexpr (sizeof(Lane<R>) == 2)
    asm("vpmovdw %1, %0" : "=v"(raw) : "v"(x));
  else
    asm("vpmovdb %1, %0" : "=v"(raw) : "v"(x));
  return raw;
}

// The processor's conversions change the bits of a NaN, which matters only to a kernel that looks.
#ifdef KEEP_NAN_BITS
constexpr bool kKeepNanBits = true;
#else
constexpr bool kKeepNanBits = false;
#endif

template <int N>
INLINE Vec<f32, N> from_half(Vec<u16, N> raw) {
  using F = Vec<f32, N>;
  using I = Vec<i32, N>;
  if constexpr (native<Vec<u16, N>> && !kKeepNanBits) {
    F x;
    asm("vcvtph2ps %1, %0" : "=v"(x) : SOURCE(raw));
    return x;
  } else {
    const I bits = extend(raw);
    const I magnitude = bits & 0x7FFF;
    const I subnormal = as<I>(convert<f32>(magnitude) * 0x1p-24f);
    const I normal =
        (magnitude << 13) + (magnitude < 0x7C00 ? all<I>(112 << 23) : all<I>(224 << 23));
    return as<F>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
  }
}

template <int N>
INLINE Vec<u16, N> to_half(Vec<f32, N> x) {
  using I = Vec<i32, N>;
  Vec<u16, N> raw;
  if constexpr (native<Vec<u16, N>>) {
    asm("vcvtps2ph $0, %1, %0" : "=v"(raw) : "v"(x));
  } else {
    const I magnitude = as<I>(abs(x));
    const I normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Beside 0.5, a float's last place is that of a subnormal half.
    const I subnormal = as<I>(abs(x) + 0.5f) - (126 << 23);
    const I finite = magnitude < (113 << 23) ? subnormal : lesser(normal, all<I>(0x7C00));
    raw = convert<u16>((x == x ? finite : all<I>(0x7E00)) | (as<I>(x) >> 16 & 0x8000));
  }
  return raw;
}

// AVX-512's own conversion would flush subnormals to zero.
template <int N>
INLINE Vec<u16, N> to_bfloat(Vec<f32, N> x) {
  using U = Vec<u32, N>;
  U bits = as<U>(x);
  if constexpr (AVX512 && N == 16) {
    u16 odd, number;
    U sum = all<U>(0x7FC00000);
    asm("vptestmd %3, %4, %0\n vcmpordps %4, %4, %1\n vpaddd %5, %4, %2%{%1%}\n vpaddd %6, %2, "
        "%2%{%0%}"
        : "=&Yk"(odd), "=&Yk"(number), "+&v"(sum)
        : "v"(all<U>(0x10000)), "v"(bits), "v"(all<U>(0x7FFF)), "v"(all<U>(1)));
    Vec<u16, N> high;
    asm("vpermw %1, %2, %g0" : "=v"(high) : "v"(sum), "v"(iota<u32, N>() * 0x40004 + 0x30001));
    return high;
  } else {
    bits = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : all<U>(0x7FC00000);
    if constexpr (AVX2 && N == 8) {
      Vec<u16, N> high;
      asm("vpshufb %2, %1, %t0\n vpermq $8, %t0, %t0"
          : "=x"(high)
          : "x"(bits), "x"(iota<u32, N>() % 2 * 0x08080808 + 0x07060302));
      return high;
    } else {
      return truncate<Vec<u16, N>>(bits >> 16);
    }
  }
}

/// `rounded`, with the sign and the high bits of the fraction of each NaN in `x`.
template <int kFractionBits, class R, class V>
INLINE R with_nan_bits(R rounded, V x) {
  if constexpr (!kKeepNanBits) return rounded;
  using I = Vec<i32, lanes<V>>;
  constexpr int kFraction = (1 << kFractionBits) - 1;
  const I fraction = as<I>(x) >> (23 - kFractionBits) & kFraction;
  const I nan = (as<I>(x) >> 16 & 0x8000) | (0x7FFF & ~kFraction) |
                (fraction != 0 ? fraction : I{} + (kFraction + 1) / 2);
  return truncate<R>(x == x ? extend(rounded) : nan);
}

template <class S, int N>
INLINE Vec<Value<S>, N> widen(Raw<S, N> raw) {
  if constexpr (same<S, f16>)
    return from_half<N>(raw);
  else if constexpr (same<S, bf16>)
    return as<Vec<f32, N>>(extend(raw) << 16);
  else if constexpr (same<S, b8>)
    return extend(raw) != 0;
  else if constexpr (sizeof(S) < 4)
    return extend(raw);
  else
    return raw;
}

/// Floats round to nearest, ties to even. What is raw already stays as it is.
template <class S, class V>
INLINE Raw<S, lanes<V>> narrow(V x) {
  using R = Raw<S, lanes<V>>;
  if constexpr (same<V, R> || sizeof(S) >= 4) {
    return x;
  } else if constexpr (same<S, f16>) {
    return with_nan_bits<10>(to_half<lanes<V>>(x), x);
  } else if constexpr (same<S, bf16>) {
    return with_nan_bits<7>(to_bfloat<lanes<V>>(x), x);
  } else {
    return truncate<R>(same<S, b8> ? x & 1 : x);
  }
}

template <class S>
INLINE Value<S> read(const S* p) {
  if constexpr (is_half<S>)
    return widen<S, 8>(Raw<S, 8>{u16(*p)})[0];
  else
    return Value<S>(*p);
}

template <class S>
INLINE void write(S* p, Value<S> x) {
  if constexpr (is_half<S>)
    *p = S(narrow<S>(splat < AVX2 ? 8 : 4 > (x))[0]);
  else
    *p = S(x);
}

/// `x` rounded to a 16-bit float, and still held as f32.
template <class S, class V>
INLINE V rounded(V x) {
  if constexpr (is_vector<V>)
    return widen<S, lanes<V>>(narrow<S>(x));
  else
    return rounded<S>(splat < AVX2 ? 8 : 4 > (x))[0];
}

template <class From, class To, class V>
INLINE auto bitcast(V x) {
  if constexpr (is_vector<V>) {
    return widen<To, lanes<V>>(as<Raw<To, lanes<V>>>(narrow<From>(x)));
  } else {
    From from;
    write(&from, x);
    const To to = as<To>(from);
    return read(&to);
  }
}

// In what follows, lanes whose bit in `live` is clear are not touched, and load as zero.

template <class Visit>
INLINE void for_lanes(u32 live, Visit visit) {
  for (; live != 0; live &= live - 1) visit(__builtin_ctz(live));
}

template <int N, class S, class Offset>
INLINE auto gather(const S* p, u32 live, Offset offset) {
  using Bits = BitsOf<S>;
  Raw<S, N> raw = {};
  if (live == kAllLanes<N>) {
#pragma GCC unroll 16
    for (int lane = 0; lane < N; ++lane) raw[lane] = Bits(p[offset(lane)]);
  } else {
    Bits some[N] = {};
    for_lanes(live, [&](int lane) { some[lane] = Bits(p[offset(lane)]); });
    __builtin_memcpy(&raw, some, sizeof raw);
  }
  return widen<S, N>(raw);
}

template <class S, class V, class Offset>
INLINE void scatter(S* p, V x, u32 live, Offset offset) {
  BitsOf<S> raw[lanes<V>];
  const auto narrowed = narrow<S>(x);
  __builtin_memcpy(raw, &narrowed, sizeof raw);
  if (live == kAllLanes<lanes<V>>) {
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes<V>; ++lane) p[offset(lane)] = S(raw[lane]);
  } else {
    for_lanes(live, [&](int lane) { p[offset(lane)] = S(raw[lane]); });
  }
}

template <int N, class S>
INLINE Raw<S, N> load_raw(const S* p) {
  Raw<S, N> raw;
  __builtin_memcpy(&raw, p, sizeof raw);
  return raw;
}

template <int N, class S>
INLINE auto load(const S* p) {
  if constexpr (AVX2 && N == 8 && same<S, bf16>) {
    // The load unit does the broadcast, which leaves one shuffle in place of two operations.
    Vec<f32, N> x;
    asm("vbroadcasti128 %1, %0\n vpshufb %2, %0, %0"
        : "=&x"(x)
        : "m"(*reinterpret_cast<const char(*)[16]>(p)),
          "x"(iota<u32, N>() * 0x02020000 + 0x01008080));
    return x;
  } else if constexpr (AVX2 && N == 8 && (same<S, i8> || same<S, u8>)) {
    // Eight bytes are no whole register, so GCC would extend them one by one.
    Vec<i32, N> x;
    const auto& bytes = *reinterpret_cast<const char(*)[8]>(p);
    if constexpr (same<S, i8>)
      asm("vpmovsxbd %1, %0" : "=v"(x) : "m"(bytes));
    else
      asm("vpmovzxbd %1, %0" : "=v"(x) : "m"(bytes));
    return x;
  } else {
    return widen<S, N>(load_raw<N>(p));
  }
}

template <class S, class V>
INLINE void store(S* p, V x) {
  const auto raw = narrow<S>(x);
  __builtin_memcpy(p, &raw, sizeof raw);
}

/// `live` as AVX2 wants it: in the sign bit of each lane of R.
template <class R>
INLINE auto sign_mask(u32 live) {
  using M = decltype(R{} < R{});
  return all<M>(live) << (8 * int(sizeof(Lane<R>)) - 1 - iota<Lane<M>, lanes<R>>());
}

#define MASKED_MOVE(operands, ...)            \
  if constexpr (sizeof(S) == 1)               \
    asm("vmovdqu8 " operands : __VA_ARGS__);  \
  else if constexpr (sizeof(S) == 2)          \
    asm("vmovdqu16 " operands : __VA_ARGS__); \
  else if constexpr (sizeof(S) == 4)          \
    asm("vmovdqu32 " operands : __VA_ARGS__); \
  else                                        \
    asm("vmovdqu64 " operands : __VA_ARGS__)

template <int N, class S>
INLINE auto load(const S* p, u32 live) {
  using V = Raw<S, N>;
  using Bytes = char[sizeof(V)];
  V raw;
  if constexpr (AVX512 && native<V>) {
    MASKED_MOVE("%1, %0%{%2%}%{z%}", "=v"(raw)
                : "m"(*reinterpret_cast<const Bytes*>(p)), "Yk"(u16(live)));
  } else if constexpr (native<V> && sizeof(S) >= 4) {
    FOR_EITHER_WIDTH("vmaskmov", "%1, %2, %0", "=x"(raw)
                     : "m"(*reinterpret_cast<const Bytes*>(p)), "x"(sign_mask<V>(live)));
  } else {
    return gather<N>(p, live, [](int lane) { return lane; });
  }
  return widen<S, N>(raw);
}

template <class S, class X>
INLINE void store(S* p, X x, u32 live) {
  using V = Raw<S, lanes<X>>;
  using Bytes = char[sizeof(V)];
  if constexpr (AVX512 && native<V>) {
    MASKED_MOVE("%1, %0%{%2%}", "+m"(*reinterpret_cast<Bytes*>(p))
                : "v"(narrow<S>(x)), "Yk"(u16(live)));
  } else if (live == kAllLanes<lanes<X>>) {
    store(p, x);
  } else {
    scatter(p, x, live, [](int lane) { return lane; });
  }
}

template <int N, class S>
INLINE auto load_strided(const S* p, i64 stride, u32 live) {
  if (stride == 1) return load<N>(p, live);
  if (stride == 0 && live == kAllLanes<N> && !same<S, b8>) return splat<N>(read(p));
  return gather<N>(p, live, [&](int lane) { return lane * stride; });
}

template <class S, class V>
INLINE void store_strided(S* p, V x, i64 stride, u32 live) {
  if (stride == 1) return store(p, x, live);
  scatter(p, x, live, [&](int lane) { return lane * stride; });
}

// Reversed slices and short strides are common enough to get shuffles rather than a lane at a time.

template <int N, int kStride, class S>
INLINE auto load_every(const S* p, u32 live) {
  if (live != kAllLanes<N>) return gather<N>(p, live, [](int lane) { return lane * kStride; });
  const auto lane = lane_numbers<Vec<Value<S>, N>>();
  auto found = load<N>(kStride < 0 ? p + 1 - N : p);
  if constexpr (kStride < 0) return shuffle(found, found, N - 1 - lane);
  // The last load ends at the last element.
  auto places = lane * kStride;
#pragma GCC unroll 4
  for (int i = 1; i < kStride; ++i) {
    const int start = lesser(i * N, (N - 1) * (kStride - 1));
    const auto wanted = lane * kStride - start;
    const auto is_new = (wanted >= 0) & (wanted < N);
    found = shuffle(found, load<N>(p + start), is_new ? wanted + N : places % N);
    places = lane;
  }
  return found;
}

template <int kStride, class S, class V>
INLINE void store_every(S* p, V x, u32 live) {
  constexpr int N = lanes<V>;
  const auto lane = lane_numbers<V>();
  if (live == kAllLanes<N> && kStride < 0) {
    store(p + 1 - N, shuffle(x, x, N - 1 - lane));
  } else if (live == kAllLanes<N> && AVX512) {
    for (int half = 0; half < 2; ++half)
      store(p + half * N, shuffle(x, x, lane / 2 + half * N / 2), kAllLanes<N> / 3);
  } else {
    scatter(p, x, live, [](int i) { return i * kStride; });
  }
}

/// The first or the second of each of N pairs.
template <int N, int kWhich, class S>
INLINE auto load_of_pairs(const S* p) {
  return shuffle(load<N>(p), load<N>(p + N), 2 * lane_numbers<Vec<Value<S>, N>>() + kWhich);
}

template <class S, class V>
INLINE void store_pairs(S* p, V first, V second) {
  constexpr int N = lanes<V>;
  const auto low = (lane_numbers<V>() >> 1) + (lane_numbers<V>() & 1) * N;
  store(p, shuffle(first, second, low));
  store(p + N, shuffle(first, second, low + N / 2));
}

template <class S>
INLINE void add_to(S* p, Value<S> x) {
  write(p, read(p) + x);
}

template <class S>
__attribute__((noinline)) void fill(S* p, i64 count, Value<S> x) {
  constexpr int N = VECTOR_BYTES / sizeof x;
  for (i64 i = 0; i < count; i += N) store(p + i, splat<N>(x), first_lanes<N>(count - i));
}
