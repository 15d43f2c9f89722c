// Wide accesses. A mask is a bool for a whole pack, or a number whose bit i selects element i.

/// Neighbouring elements that one thread moves together.
template <class S, int N>
struct Pack {
  static constexpr int kAccess = N * sizeof(S) < 16 ? N * sizeof(S) : 16;  // bytes
  static constexpr int kStep = kAccess / sizeof(S);
  static constexpr u32 kAll = (1 << N) - 1;

  S at[N];

  /// A bfloat16 is taken from its word, which is one instruction for either half.
  INLINE Value<S> operator[](int i) const {
    if constexpr (!same<S, bf16>) {
      return read(at + i);
    } else {
      u32 pair;
      memcpy(&pair, at + i / 2 * 2, sizeof pair);
      return as<f32>(i % 2 ? pair & 0xFFFF0000 : pair << 16);
    }
  }

  static INLINE Pack of(const Value<S> (&x)[N]) {
    Pack pack;
    if constexpr ((same<S, f16> || same<S, bf16>)&&!kKeepNanBits) {
      u32 pairs[N / 2];
      UNROLLED for (int i = 0; i < N; i += 2) pairs[i / 2] =
          device::to_pair<same<S, bf16>>(x[i], x[i + 1]);
      memcpy(&pack, pairs, sizeof pack);
    } else {
      UNROLLED for (int i = 0; i < N; ++i) write(pack.at + i, x[i]);
    }
    return pack;
  }

  template <bool kConstant, class Mask>
  INLINE void load(const S* from, Mask mask) {
    if (bits(mask) == kAll) {
      UNROLLED for (int i = 0; i < N; i += kStep)
          device::load<kAccess, kConstant>(at + i, from + i);
    } else {
      UNROLLED for (int i = 0; i < N; ++i) at[i] = bits(mask) >> i & 1 ? from[i] : S{};
    }
  }

  template <class Mask>
  INLINE void store(S* to, Mask mask) const {
    if (bits(mask) == kAll) {
      UNROLLED for (int i = 0; i < N; i += kStep) device::store<kAccess>(to + i, at + i);
    } else {
      UNROLLED for (int i = 0; i < N; ++i) {
        if (bits(mask) >> i & 1) to[i] = at[i];
      }
    }
  }

  /// From global to shared memory. Only a pack that is read whole, or not at all, goes
  /// asynchronously.
  template <class ToMask, class FromMask>
  static INLINE void copy(S* to, ToMask to_mask, const S* from, FromMask from_mask) {
    if constexpr (kAccess >= 4) {
      if (bits(to_mask) == kAll && (same<FromMask, bool> || bits(from_mask) == kAll)) {
        UNROLLED for (int i = 0; i < N; i += kStep)
            device::copy_async<kAccess>(to + i, from + i, from_mask);
        return;
      }
    }
    Pack pack;
    pack.template load<false>(from, from_mask);
    pack.store(to, to_mask);
  }

  static INLINE u32 bits(bool all) { return all ? kAll : 0; }
  static INLINE u32 bits(u32 mask) { return mask; }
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
