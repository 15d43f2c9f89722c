// Reading a matrix whose other axis is the contiguous one.

/// Interleaving the first half of the rows with the second, log2(N) times, transposes them.
template <class V, int N>
INLINE void transpose(V (&rows)[N]) {
  const auto low = (lane_numbers<V>() >> 1) + (lane_numbers<V>() & 1) * N;
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    V old[N];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) old[i] = rows[i];
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i)
      rows[i] = shuffle(old[i / 2], old[i / 2 + N / 2], low + i % 2 * (N / 2));
  }
}

/// Vector i of the result holds element i of each of the rows that start at `from`, and is written
/// to `to[i * step]`. What lies beyond `rows` and `columns` is not read, and counts as zero.
template <class V, class S>
__attribute__((noinline)) void load_transposed(V* to, i64 step, const S* from, i64 stride, i64 rows,
                                               i64 columns) {
  constexpr int N = lanes<V>;
  V square[N];
  if (rows >= N && columns >= N) {
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) square[i] = convert<Lane<V>>(load<N>(from + i * stride));
  } else {
    V some[N];
    for (int i = 0; i < N; ++i)
      some[i] =
          convert<Lane<V>>(load<N>(from + i * stride, i < rows ? first_lanes<N>(columns) : 0));
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) square[i] = some[i];
  }
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) to[i * step] = square[i];
}

/// For a nest, which takes the square below this one next.
template <class V, class S>
INLINE void load_square(V* to, const S* from, i64 stride, i64 rows, i64 columns) {
  for (int i = 0; i < lanes<V>; ++i) __builtin_prefetch(from + (2 * lanes<V> + i) * stride);
  load_transposed(to, 1, from, stride, rows, columns);
}
