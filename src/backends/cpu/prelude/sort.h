// Stable sorting of signed integers. Only the order is found; the keys may be overwritten.

template <class Key>
class Sorter {
 public:
  /// `memory` holds `kWordsPerKey * length` words.
  Sorter(i64* memory, i64 length)
      : length_(length),
        positions_(memory),
        order_(memory + length),
        spare_order_(memory + 2 * length),
        spare_keys_(reinterpret_cast<Key*>(memory + 3 * length)),
        minima_(reinterpret_cast<Key*>(memory + 4 * length)) {}

  static constexpr int kWordsPerKey = 5;

  /// Writes the positions of the `count` least keys to `result`.
  void sort_row(Key* keys, i64* result, i64 count) const {
    // Twice as many groups as results leave few candidates to spare.
    const i64 groups = (2 * count + N - 1) / N * N;
    if (2 * groups > length_) {
      const i64* order = order_of(keys, length_);
      for (i64 i = 0; i < count; ++i) result[i] = order[i];
      return;
    }
    const i64* order = order_of(keys, keep_up_to(bound(keys, groups, count), keys));
    for (i64 i = 0; i < count; ++i) result[i] = positions_[order[i]];
  }

 private:
  static constexpr int N = VECTOR_BYTES / sizeof(Key);
  static constexpr int kMostCounted = 16 * N;
  static constexpr int kDigits = 256;
  using V = Vec<Key, N>;

  /// A key that at least `count` keys do not exceed: that many groups have a minimum as low.
  Key bound(const Key* keys, i64 groups, i64 count) const {
    for (i64 i = 0; i < groups; i += N) store(minima_ + i, load<N>(keys + i));
    for (i64 start = groups; start + groups <= length_; start += groups) {
      for (i64 i = 0; i < groups; i += N)
        store(minima_ + i, lesser(load<N>(minima_ + i), load<N>(keys + start + i)));
    }
    Key* copy = minima_ + groups;
    for (i64 i = 0; i < groups; i += N) store(copy + i, load<N>(minima_ + i));
    return minima_[order_of(copy, groups)[count - 1]];
  }

  /// Moves the keys up to `limit` to the front, notes where they were, and counts them.
  i64 keep_up_to(Key limit, Key* keys) const {
    i64 kept = 0;
    for (i64 start = 0; start < length_; start += 64) {
      u64 chosen = 0;
      for (i64 i = start; i < start + 64 && i < length_; i += N) {
        const u32 live = first_lanes<N>(length_ - i);
        const V some = live == kAllLanes<N> ? load<N>(keys + i) : load<N>(keys + i, live);
        chosen |= u64(bits_of(convert<i32>(some <= limit)) & live) << (i - start);
      }
      for (; chosen != 0; chosen &= chosen - 1) {
        positions_[kept] = start + __builtin_ctzll(chosen);
        keys[kept] = keys[positions_[kept]];
        ++kept;
      }
    }
    return kept;
  }

  __attribute__((noinline)) const i64* order_of(Key* keys, i64 count) const {
    return count <= kMostCounted ? order_by_counting(keys, count) : order_by_digits(keys, count);
  }

  /// A key's place is the number of keys that go before it. That is quadratic, but has no branch to
  /// mispredict.
  const i64* order_by_counting(const Key* keys, i64 count) const {
    for (i64 first = 0; first < count; first += N) {
      const i64 end = min<i64>(first + N, count);
      const V own = load<N>(keys + first, first_lanes<N>(count - first));
      V places = {};
      for (i64 i = 0; i < first; ++i) places = keys[i] <= own ? places + 1 : places;
      for (i64 i = first; i < end; ++i)
        places -= iota<Key, N>() > Key(i - first) ? keys[i] <= own : keys[i] < own;
      for (i64 i = end; i < count; ++i) places = keys[i] < own ? places + 1 : places;
      for (i64 i = first; i < end; ++i) order_[places[i - first]] = i;
    }
    return order_;
  }

  static INLINE int digit(Key key, int place) {
    return (key >> 8 * place & (kDigits - 1)) ^ (place == sizeof(Key) - 1 ? kDigits / 2 : 0);
  }

  /// A radix sort from the lowest byte up, which skips the bytes that all keys share.
  const i64* order_by_digits(Key* keys, i64 count) const {
    i64 tallies[sizeof(Key)][kDigits] = {};
    i64 *order = order_, *next_order = spare_order_;
    Key* next_keys = spare_keys_;
    for (i64 i = 0; i < count; ++i) {
      const Key key = keys[i];
      order[i] = i;
#pragma GCC unroll 8
      for (int place = 0; place < int(sizeof(Key)); ++place) ++tallies[place][digit(key, place)];
    }
    for (int place = 0; place < int(sizeof(Key)); ++place) {
      i64* starts = tallies[place];
      if (starts[digit(keys[0], place)] == count) continue;
      for (i64 i = 0, total = 0; i < kDigits; ++i) total += exchange(starts[i], total);
      for (i64 i = 0; i < count; ++i) {
        const Key key = keys[i];
        const i64 to = starts[digit(key, place)]++;
        next_keys[to] = key;
        next_order[to] = order[i];
      }
      keys = exchange(next_keys, keys);
      order = exchange(next_order, order);
    }
    return order;
  }

  template <class T>
  static INLINE T exchange(T& place, T value) {
    const T old = place;
    place = value;
    return old;
  }

  i64 length_;
  i64* positions_;
  i64* order_;
  i64* spare_order_;
  Key* spare_keys_;
  Key* minima_;
};

/// Returns false if there is no memory to be had.
template <class Key>
__attribute__((noinline)) bool sort_rows(Worker* worker, int slot, Key* keys, i64 rows, i64 length,
                                         i64* result, i64 count) {
  if (rows == 0 || count == 0) return true;
  i64* memory = scratch<i64>(worker, slot, length, Sorter<Key>::kWordsPerKey);
  if (!memory) return false;
  const Sorter<Key> sorter(memory, length);
  for (i64 row = 0; row < rows; ++row)
    sorter.sort_row(keys + row * length, result + row * count, count);
  return true;
}
