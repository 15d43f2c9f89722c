// What the threads of a block do together. Shared memory starts with a word for each of them.

constexpr int kWarp = 32;

template <class T>
INLINE T shuffle_xor(T x, int flip) {
  if constexpr (sizeof x == 8) {
    const u64 low = device::shuffle_xor(u32(as<u64>(x)), flip);
    const u64 high = device::shuffle_xor(u32(as<u64>(x) >> 32), flip);
    return as<T>(high << 32 | low);
  } else if constexpr (sizeof x == 4) {
    return as<T>(device::shuffle_xor(as<u32>(x), flip));
  } else {
    return device::shuffle_xor(x, flip);
  }
}

/// Combines the values of the threads whose numbers differ only in the bits of `among`. Each of
/// them combines in the same order, so they all get the same bits. Every thread must call it.
template <int kThreads, class T, class Combine>
INLINE T fold_across(T x, int among, Combine combine) {
  const int thread = device::thread();
  UNROLLED for (int bit = 1; bit < kWarp; bit *= 2) {
    if (!(among & bit)) continue;
    const T other = shuffle_xor(x, bit);
    // Only in float64 does the order of two operands show, in a NaN or the sign of a zero.
    x = same<T, f64> && (thread & bit) ? combine(other, x) : combine(x, other);
  }
  constexpr int kWarps = kThreads / kWarp;
  const int warps = among / kWarp;
  if (warps == 0) return x;
  // One lane's values from all warps lie side by side, so wide loads can take them.
  T* exchange = reinterpret_cast<T*>(device::shared_memory()) + (thread & ~among) % kWarp * kWarps;
  device::barrier();
  if ((thread & among) % kWarp == 0) exchange[thread / kWarp] = x;
  device::barrier();
  const T* group = exchange + (thread / kWarp & ~warps & (kWarps - 1));
  x = group[0];
  UNROLLED for (int warp = 1; warp < kWarps; ++warp) {
    if ((warp & ~warps) == 0) x = combine(x, group[warp]);
  }
  return x;
}

/// Calls `update` in each thread that has a place `to`. Those with one place go in the order of
/// their numbers. Every thread must call it.
template <int kThreads, class S, class Update>
INLINE void in_turn(S* to, Update update) {
  // Places that share a slot take turns too. This multiplier spreads strided ones (Knuth's hash).
  const u32 hash = u32(reinterpret_cast<u64>(to) / sizeof(S)) * 2654435761U >> 16;
  i32* earliest = reinterpret_cast<i32*>(device::shared_memory()) + hash % (2 * kThreads);
  const i32 rank = kThreads - device::thread();
  for (bool waits = to; device::barrier_or(waits);) {
    reinterpret_cast<i64*>(device::shared_memory())[device::thread()] = 0;
    device::barrier();
    if (waits) device::atomic_max(earliest, rank);
    device::barrier();
    if (waits && *earliest == rank) {
      update();
      waits = false;
    }
  }
}

template <int kThreads, class S>
INLINE void fill(S* to, i64 count, Value<S> x) {
  ROLLED for (i64 i = device::thread(); i < count; i += kThreads) write(to + i, x);
}
