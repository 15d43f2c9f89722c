// A function of one 16-bit float has few enough results to keep them all.

/// `f` of 0, 1, 2, ... Given all the lanes at once, a compiler keeps them out of memory.
template <class V, int... kLanes, class F>
INLINE V vector_of(F f) {
  if constexpr (sizeof...(kLanes) == lanes<V>)
    return V{f(kLanes)...};
  else
    return vector_of<V, kLanes..., sizeof...(kLanes)>(f);
}

/// For each From, a To. It must be static, so that it starts as zeros.
template <class From, class To, int N>
class Table {
 public:
  /// The first caller fills it. Others do not wait for that, but compute the same results.
  template <class F>
  INLINE bool is_ready(F f) {
    return __atomic_load_n(&filled_, __ATOMIC_ACQUIRE) || fill(f);
  }

  /// The results for the N elements from `p`.
  INLINE Raw<To, N> at(const From* p) const {
    return vector_of<Raw<To, N>>([&](int lane) __attribute__((always_inline)) {
      u32 pair;  // since loads are the limit
      __builtin_memcpy(&pair, p + (lane & ~1), sizeof pair);
      return results_[lane % 2 == (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) ? pair >> 16
                                                                              : u16(pair)];
    });
  }

 private:
  template <class F>
  __attribute__((noinline)) bool fill(F f) {
    if (__atomic_exchange_n(&claimed_, true, __ATOMIC_RELAXED)) return false;
    for (int first = 0; first < kSize; first += N) {
      const Raw<To, N> raw = narrow<To>(f(widen<From, N>(u16(first) + iota<u16, N>())));
      __builtin_memcpy(results_ + first, &raw, sizeof raw);
    }
    __atomic_store_n(&filled_, true, __ATOMIC_RELEASE);
    return true;
  }

  static constexpr int kSize = 1 << 16;

  BitsOf<To> results_[kSize];
  bool claimed_;
  bool filled_;
};
