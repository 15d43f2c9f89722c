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
template <class T, class Combine>
INLINE T fold_across(T x, int among, Combine combine) {
  const int thread = device::thread();
  UNROLLED for (int bit = 1; bit < kWarp; bit *= 2) {
    if (!(among & bit)) continue;
    const T other = shuffle_xor(x, bit);
    x = thread & bit ? combine(other, x) : combine(x, other);
  }
  const int warps = among & -kWarp;
  if (warps == 0) return x;
  T* exchange = reinterpret_cast<T*>(device::shared_memory());
  device::barrier();
  exchange[thread] = x;
  device::barrier();
  const T* group = exchange + (thread & ~warps);
  x = group[0];
  UNROLLED for (int warp = kWarp; warp < abi::kThreads; warp += kWarp) {
    if ((warp & ~warps) == 0) x = combine(x, group[warp]);
  }
  return x;
}

template <class S>
INLINE void fill(S* to, i64 count, Value<S> x) {
  ROLLED for (i64 i = device::thread(); i < count; i += abi::kThreads) write(to + i, x);
}
