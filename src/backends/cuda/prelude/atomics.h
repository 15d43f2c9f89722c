// Atomic sums. The hardware's narrowest atomic has 4 bytes: PTX has none for one byte, and its
// assembler turns one of two bytes into a loop on the word around it.

template <class S>
using BitsOf =
    typename Choice<sizeof(S) == 1, u8, typename Choice<sizeof(S) == 2, u16, u32>::Type>::Type;

/// The word around a narrower element must be ours, as it is in a buffer.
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
    using Bits = BitsOf<S>;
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

/// For a tensor of narrow elements that lie from `first` to `last`. Where a word reaches past
/// either, threads take turns with a plain load and store.
template <class S>
INLINE void atomic_add_to(S* to, Value<S> x, const S* first, const S* last, abi::Mailbox* mailbox) {
  const u64 word = reinterpret_cast<u64>(to) & ~u64{3};
  const bool inside =
      word >= reinterpret_cast<u64>(first) && word + 4 <= reinterpret_cast<u64>(last + 1);
  if (inside) return atomic_add_to(to, x);
  volatile BitsOf<S>* bits = reinterpret_cast<BitsOf<S>*>(to);
  device::exclusively(&mailbox->lock, [&] {
    S element = as<S>(BitsOf<S>{*bits});
    add_to(&element, x);
    *bits = as<BitsOf<S>>(element);
  });
}
