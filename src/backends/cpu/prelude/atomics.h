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

/// Adds to neighbouring elements. An x86 processor can exchange 16 aligned bytes at once. If
/// another thread gets between, they are added one at a time.
template <class S, class V>
__attribute__((noinline)) void atomic_add_to(S* p, V x, u32 live) {
  __builtin_prefetch(p + 4 * lanes<V>, 1);  // an atomic would wait for each line in turn
#if AVX2
  constexpr int M = 16 / sizeof(S);
  if constexpr (M <= lanes<V>) {
    // Each exchange waits for all that precedes it, so the sums are prepared first.
    using Words = Vec<u64, 2>;
    S old[lanes<V>], sums[lanes<V>];
    const auto found = narrow<S>(load<lanes<V>>(p, live));
    __builtin_memcpy(old, &found, sizeof old);
    store(sums, widen<S, lanes<V>>(found) + x);
    for (int i = -reinterpret_cast<u64>(p) % 16 / sizeof(S); i + M <= lanes<V>; i += M) {
      if ((live >> i & kAllLanes<M>) != kAllLanes<M>) continue;
      u64 expected[2], wanted[2];
      __builtin_memcpy(expected, old + i, 16);
      __builtin_memcpy(wanted, sums + i, 16);
      bool done;
      asm volatile("lock cmpxchg16b %1"
                   : "=@ccz"(done), "+m"(*reinterpret_cast<Words*>(p + i)), "+a"(expected[0]),
                     "+d"(expected[1])
                   : "b"(wanted[0]), "c"(wanted[1]));
      if (done) live &= ~(kAllLanes<M> << i);
    }
  }
#endif
  for_lanes(live, [&](int lane) { atomic_add_to(p + lane, x[lane]); });
}
