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

template <class S>
INLINE void atomic_add_to(S* to, Value<S> x) {
  if constexpr (same<S, f64>) {
    device::atomic_add(to, x);
  } else if constexpr (same<S, i32> || same<S, i64>) {
    device::atomic_add(reinterpret_cast<Unsigned<S>*>(to), Unsigned<S>(x));
  } else {
    if constexpr (same<S, f32>) {
      // The instruction flushes subnormals, which a term of this size can neither notice nor leave.
      if (fabs(x) >= 0x1p-100f) return device::atomic_add(to, x);
    }
    const int place = reinterpret_cast<u64>(to) % 4;
    u32* word = reinterpret_cast<u32*>(reinterpret_cast<char*>(to) - place);
    using Bits =
        typename Choice<sizeof(S) == 1, u8, typename Choice<sizeof(S) == 2, u16, u32>::Type>::Type;
    for (u32 seen = 0;;) {
      S element = as<S>(Bits(seen >> 8 * place));
      add_to(&element, x);
      const u32 others = seen & ~(u32{Bits(~0U)} << 8 * place);
      const u32 found =
          device::compare_and_swap(word, seen, others | u32{as<Bits>(element)} << 8 * place);
      if (found == seen) return;
      seen = found;
    }
  }
}
