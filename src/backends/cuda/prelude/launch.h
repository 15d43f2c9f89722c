// Reaching the arguments, the workspace and the host.

template <int N>
struct Words {
  i64 word[N];

  template <class S>
  INLINE S* in_workspace(i64 offset) const {
    return reinterpret_cast<S*>(word[abi::kWorkspace] + offset);
  }

  INLINE const i64* table() const { return in_workspace<i64>(0); }

  /// A block's buffer: in shared memory, unless there is a `stride` from one block's to the next.
  template <class S>
  INLINE S* shared_or_spilled(i64 offset, i64 stride) const {
    return stride ? in_workspace<S>(offset + device::block() * stride)
                  : reinterpret_cast<S*>(device::shared_memory() + offset);
  }

  /// The address, extents and strides of a list's tensor. Its index is checked elsewhere, perhaps
  /// only after the compiler has used it.
  INLINE const i64* member(i64 list, int rank, i64 index) const {
    return table() + list + 1 + (u64(index) < u64(table()[list]) ? index : 0) * (1 + 2 * rank);
  }

  INLINE abi::Mailbox* mailbox() const {
    return reinterpret_cast<abi::Mailbox*>(word[abi::kMailbox]);
  }
};

template <class S>
INLINE S* in_shared(i64 offset) {
  return reinterpret_cast<S*>(device::shared_memory() + offset);
}

/// One message to the host. It is dropped if the ring has no room, or `alone` and is not empty.
template <class Ring>
class Message {
 public:
  INLINE Message(Ring& ring, i64 sender, int site, i64 values, bool alone)
      : ring_(ring), start_(ring_.reserved) {
    for (;;) {
      const i64 unread = start_ - ring_.consumed;
      if (alone && unread > 0) return;
      if (unread + Ring::kHeader + values > Ring::kCapacity) {
        ring_.lost = 1;
        return;
      }
      const i64 found = device::compare_and_swap(reinterpret_cast<u64*>(&ring.reserved),
                                                 u64(start_), u64(start_ + Ring::kHeader + values));
      if (found == start_) break;
      start_ = found;
    }
    length_ = 1;
    put(sender);
    put(site);
  }

  INLINE bool fits() const { return length_ > 0; }

  template <class T>
  INLINE void put(T x) {
    ring_.words[(start_ + length_++) % Ring::kCapacity] = is_real<T> ? as<i64>(f64(x)) : i64(x);
  }

  template <class S, class... Extents>
  INLINE void put_tile(const S* elements, Extents... extents) {
    (put(extents), ...);
    ROLLED for (i64 i = 0; i < (extents * ... * 1); ++i) put(read(elements + i));
  }

  INLINE void send() {
    device::fence_for_host();
    ring_.words[start_ % Ring::kCapacity] = length_;
  }

 private:
  volatile Ring& ring_;
  i64 start_;
  i64 length_ = 0;
};

template <class... T>
COLD void report(abi::Mailbox* mailbox, i64 sender, int site, T... values) {
  Message message(mailbox->faults, sender, site, sizeof...(values), true);
  if (!message.fits()) return;
  (message.put(values), ...);
  message.send();
}
