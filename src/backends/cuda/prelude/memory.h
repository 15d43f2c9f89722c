// Wide accesses. In a mask, bit i selects element i of a pack.

/// Neighbouring elements that one thread moves together.
template <class S, int N>
struct Pack {
  static constexpr int kAccess = N * sizeof(S) < 16 ? N * sizeof(S) : 16;  // bytes
  static constexpr int kStep = kAccess / sizeof(S);
  static constexpr u32 kAll = (1 << N) - 1;

  S at[N];

  template <bool kConstant>
  INLINE void load(const S* from, u32 mask = kAll) {
    if (mask == kAll) {
      UNROLLED for (int i = 0; i < N; i += kStep)
          device::load<kAccess, kConstant>(at + i, from + i);
    } else {
      UNROLLED for (int i = 0; i < N; ++i) at[i] = mask >> i & 1 ? from[i] : S{};
    }
  }

  INLINE void store(S* to, u32 mask = kAll) const {
    if (mask == kAll) {
      UNROLLED for (int i = 0; i < N; i += kStep) device::store<kAccess>(to + i, at + i);
    } else {
      UNROLLED for (int i = 0; i < N; ++i) {
        if (mask >> i & 1) to[i] = at[i];
      }
    }
  }

  /// From global to shared memory. Only a whole pack goes asynchronously.
  static INLINE void copy(S* to, u32 to_mask, const S* from, u32 from_mask) {
    if constexpr (kAccess >= 4) {
      if ((to_mask & from_mask) == kAll) {
        UNROLLED for (int i = 0; i < N; i += kStep) device::copy_async<kAccess>(to + i, from + i);
        return;
      }
    }
    Pack pack;
    pack.template load<false>(from, from_mask);
    pack.store(to, to_mask);
  }
};

/// Whether packs of N may start at each of these.
template <int N, class... S>
INLINE bool aligned(const S*... rows) {
  return ((reinterpret_cast<u64>(rows) % Pack<S, N>::kAccess) | ...) == 0;
}

/// Waits for this thread's groups of copies, but for at most the `pending` latest.
template <int kMost = 7>
INLINE void wait_for_copies(i64 pending) {
  if constexpr (kMost == 0) {
    device::commit_copies();
  } else {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  device::wait_for_copies<kMost>();
}

template <class S>
INLINE void add_to(S* to, Value<S> x) {
  write(to, add(read(to), x));
}
