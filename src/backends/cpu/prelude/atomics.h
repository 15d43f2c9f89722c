// Atomic sums.

template <class S>
INLINE void atomic_add_to(S* p, Value<S> x) {
  if constexpr (!is_real<Value<S>>) {
    __atomic_fetch_add(p, S(x), __ATOMIC_RELAXED);
  } else {
    S old, sum;
    __atomic_load(p, &old, __ATOMIC_RELAXED);
    do {
      write(&sum, read(&old) + x);
    } while (!__atomic_compare_exchange(p, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  }
}

/// Adds to neighbouring elements. An x86 processor can exchange 16 aligned bytes at once.
template <class S, class V>
__attribute__((noinline)) void atomic_add_to(S* p, V x, u32 live) {
  Value<S> terms[lanes<V>];
  store(terms, x);
#if AVX2
  constexpr int M = 16 / sizeof(S);
  if constexpr (M <= lanes<V>) {
    for (int i = -reinterpret_cast<u64>(p) % 16 / sizeof(S); i + M <= lanes<V>; i += M) {
      if ((live >> i & kAllLanes<M>) != kAllLanes<M>) continue;
      live &= ~(kAllLanes<M> << i);
      using Halves = Vec<u64, 2>;
      Halves* place = reinterpret_cast<Halves*>(p + i);
      u64 low = (*place)[0], high = (*place)[1];
      for (bool done = false; !done;) {
        const auto old = widen<S, M>(as<Raw<S, M>>(Halves{low, high}));
        const Halves sum = as<Halves>(narrow<S>(old + load<M>(terms + i)));
        asm volatile("lock cmpxchg16b %1"
                     : "=@ccz"(done), "+m"(*place), "+a"(low), "+d"(high)
                     : "b"(sum[0]), "c"(sum[1]));
      }
    }
  }
#endif
  for_lanes(live, [&](int lane) { atomic_add_to(p + lane, terms[lane]); });
}
