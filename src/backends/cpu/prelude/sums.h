// A long sum would soon be too large to notice its terms, so it is taken in blocks, which are added
// up in float64.

/// Adds the sums of one block to their totals, and clears them for the next.
template <class T>
__attribute__((noinline)) void end_block(f64* totals, T* sums, i64 count) {
  constexpr int N = VECTOR_BYTES / sizeof(f64);
  i64 i = 0;
  for (; i + N <= count; i += N) {
    store(totals + i, load<N>(totals + i) + convert<f64>(load<N>(sums + i)));
    store(sums + i, Vec<T, N>{});
  }
  for (; i < count; ++i) totals[i] += sums[i], sums[i] = 0;
}

/// Replaces the sums of the last block by the whole sums.
template <class T>
__attribute__((noinline)) void end_sums(const f64* totals, T* sums, i64 count) {
  for (i64 i = 0; i < count; ++i) sums[i] = T(totals[i] + sums[i]);
}
