// The matrix product. A panel of b is packed to stay in the first-level cache, and each block of c
// is summed in registers while the rows of a stream past it.

template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride;

  INLINE T* at(i64 row, i64 column) const {
    return data + row * row_stride + column * column_stride;
  }
};

template <class T>
struct Product {
  static constexpr int N = VECTOR_BYTES / sizeof(T);
  static constexpr int kRows = AVX512 ? 4 : 6;
  static constexpr int kWidest = AVX512 ? 4 : 2;  // vectors in a row of the panel
  static constexpr int kDepth = 128;
  static constexpr int kDeepest = 64 * kDepth;  // before the sums move to float64
  using V = Vec<T, N>;

  Matrix<T> c, a, b;
  i64 m, n, k;

  static INLINE void add_product(V& sum, V x, V y) {
    if constexpr (native<V>) {
      FOR_EITHER_WIDTH("vfmadd231", "%2, %1, %0", "+v"(sum) : "v"(x), "v"(y));
    } else {
      sum += x * y;
    }
  }

  /// Interleaving the first half of the rows with the second, log2(N) times, transposes them.
  static INLINE void transpose(V (&rows)[N]) {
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

  /// Copies `depth` rows of b from (top, left) into a panel `width` vectors wide, padded with
  /// zeros.
  __attribute__((noinline)) void pack(V* panel, int width, i64 top, i64 left, i64 depth) const {
    i64 done = 0;
    if (b.row_stride == 1 && b.column_stride != 1 && left + width * N <= n) {
      for (; done + N <= depth; done += N) {
        for (int v = 0; v < width; ++v) {
          V square[N];
#pragma GCC unroll 16
          for (int i = 0; i < N; ++i) square[i] = load<N>(b.at(top + done, left + v * N + i));
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < N; ++i) panel[(done + i) * width + v] = square[i];
        }
      }
    }
    for (i64 p = done; p < depth; ++p) {
      for (int v = 0; v < width; ++v) {
        const i64 column = left + v * N;
        panel[p * width + v] =
            load_strided<N>(b.at(top + p, column), b.column_stride, first_lanes<N>(n - column));
      }
    }
  }

  template <int kWidth>
  __attribute__((noinline)) void multiply(const V* panel, i64 top, i64 left, i64 depth) const {
    for (i64 row = 0; row < m; row += kRows) {
      // Rows past the end repeat the last one, and are not stored.
      const T* from[kRows];
      V sums[kRows][kWidth];
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        from[i] = a.at(row + i < m ? row + i : m - 1, top);
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) sums[i][v] = V{};
      }
      const i64 step = a.column_stride;
      for (i64 p = 0, offset = 0; p < depth; ++p, offset += step) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const V x = splat<N>(from[i][offset]);
#pragma GCC unroll 4
          for (int v = 0; v < kWidth; ++v) add_product(sums[i][v], x, panel[p * kWidth + v]);
        }
      }
      V block[kRows][kWidth];
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kWidth; ++i)
        block[i / kWidth][i % kWidth] = sums[i / kWidth][i % kWidth];
      for (int i = 0; i < kRows && row + i < m; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) {
          T* to = c.at(row + i, left) + v * N;
          const u32 live = first_lanes<N>(n - left - v * N);
          store(to, top == 0 ? block[i][v] : block[i][v] + load<N>(to, live), live);
        }
      }
    }
  }

  void run_panels() const {
    V panel[kDepth * kWidest];
    for (i64 left = 0, width; left < n; left += width * N) {
      width = n - left > kWidest / 2 * N ? kWidest : kWidest / 2;
      for (i64 top = 0; top == 0 || top < k; top += kDepth) {
        const i64 depth = lesser<i64>(k - top, kDepth);
        pack(panel, width, top, left, depth);
        if (width == kWidest)
          multiply<kWidest>(panel, top, left, depth);
        else
          multiply<kWidest / 2>(panel, top, left, depth);
      }
    }
  }

  /// Takes c a square at a time, so that its totals fit on the stack.
  __attribute__((noinline)) void run_deep() const {
    constexpr int kSide = 64;
    for (i64 row = 0; row < m; row += kSide) {
      for (i64 left = 0; left < n; left += kSide) {
        f64 totals[kSide][kSide] = {};
        Product part = *this;
        part.c.data = c.at(row, left);
        part.m = lesser<i64>(m - row, kSide);
        part.n = lesser<i64>(n - left, kSide);
        for (i64 top = 0; top < k; top += kDeepest) {
          part.a.data = a.at(row, top);
          part.b.data = b.at(top, left);
          part.k = lesser<i64>(k - top, kDeepest);
          part.run_panels();
          for (i64 i = 0; i < part.m; ++i) end_block(totals[i], part.c.at(i, 0), part.n);
        }
        for (i64 i = 0; i < part.m; ++i) end_sums(totals[i], part.c.at(i, 0), part.n);
      }
    }
  }

  /// c = a b, where the rows of c are contiguous.
  INLINE void run() const { k > kDeepest ? run_deep() : run_panels(); }
};
