// Calls into the runtime.

using abi::Worker;

/// A list's tensor. Its index is checked elsewhere, perhaps only after the compiler has used it.
INLINE const abi::View& member(const abi::Argument& list, i64 index) {
  return list.tensors[u64(index) < u64(list.value) ? index : 0];
}

/// This thread's memory for one buffer, or null if there is none to be had.
template <class S, class... Extents>
INLINE S* scratch(Worker* worker, int slot, Extents... extents) {
  i64 bytes = sizeof(S);
  if ((__builtin_mul_overflow(bytes, extents, &bytes) | ... | false)) bytes = __INT64_MAX__;
  if (bytes >= worker->scratch[slot].bytes && !worker->grow(worker, slot, bytes)) return nullptr;
  return static_cast<S*>(worker->scratch[slot].data);
}

/// Stores that go round the cache, for the rows of one nest. Where they cannot, they are ordinary.
class Streams {
 public:
  /// In short rows, too many lines would be shared with ordinary stores.
  INLINE Streams(const Worker* worker, i64 row = 256) : veto_(!worker->streams || row < 256) {}

  template <class S, class V>
  INLINE void put(S* p, V x) const {
    using R = Raw<S, lanes<V>>;
    const R raw = narrow<S>(x);
    if constexpr (native<R>) {
      if (takes<R>(p)) {
        asm("vmovntdq %1, %0" : "=m"(*reinterpret_cast<R*>(p)) : "v"(raw));
        return;
      }
    }
    __builtin_memcpy(p, &raw, sizeof raw);
  }

  /// Fetches the line that `put` will write, if it needs it.
  template <int N, class S>
  INLINE void prepare(const S* p) const {
    if (!takes<Raw<S, N>>(p)) __builtin_prefetch(p);
  }

  /// Other threads see streamed stores only after this.
  static INLINE void finish(const Worker* worker) {
#if AVX2
    if (worker->streams) asm volatile("sfence" ::: "memory");
#endif
  }

 private:
  template <class R>
  INLINE bool takes(const void* p) const {
    return native<R> && (reinterpret_cast<u64>(p) | veto_) % sizeof(R) == 0;
  }

  u64 veto_;
};

template <class Body>
INLINE bool parallel(Worker* worker, i64 count, f64 work, const Body& body) {
  const abi::LoopBody run = [](const void* closure, Worker* own, i64 begin, i64 end) {
    const Body copy = *static_cast<const Body*>(closure);  // no store can alias a copy
    copy(own, begin, end);
    Streams::finish(own);
  };
  return worker->parallel(worker, count, work, run, &body);
}

/// Lets a long loop be interrupted, at the price of a subtraction an iteration.
INLINE bool may_go_on(Worker* worker, int& fuel, int used) {
  if (__builtin_expect((fuel -= used) > 0, true)) return true;
  fuel = 1024;
  return worker->poll(worker);
}

template <class T>
INLINE i64 bits_for_report(T x) {
  if constexpr (is_real<T>)
    return as<i64>(f64(x));
  else
    return x;
}

template <class... T>
INLINE void report(Worker* worker, int site, T... values) {
  const i64 bits[] = {bits_for_report(values)..., 0};
  worker->report(worker, site, bits);
}
