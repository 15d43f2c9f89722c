// The matrix product. Panels of b, each a few vectors wide, are packed once into a block that fits
// the second-level cache. A group of rows of a then passes each panel in turn, and each small block
// of c is summed in registers. Every element is summed in the same order whatever m and n are.

template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride;

  INLINE T* at(i64 row, i64 column) const {
    return data + row * row_stride + column * column_stride;
  }
  INLINE Matrix from(i64 row, i64 column) const {
    return {at(row, column), row_stride, column_stride};
  }
  INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

/// Brings a part of a matrix into the second-level cache, a line at a time.
class Prefetcher {
 public:
  Prefetcher() = default;

  template <class S>
  INLINE Prefetcher(Matrix<S> part, i64 rows, i64 columns) {
    const bool by_rows = part.column_stride == 1;
    run_ = reinterpret_cast<const char*>(part.data);
    stride_ = (by_rows ? part.row_stride : part.column_stride) * sizeof(S);
    bytes_ = (by_rows ? columns : rows) * sizeof(S) + (reinterpret_cast<u64>(run_) | stride_) % 64;
    runs_ = rows <= 0 || columns <= 0 ? 0 : by_rows ? rows : columns;
  }

  INLINE void fetch_two_lines() {
    if (runs_ <= 0) return;
    __builtin_prefetch(run_ + done_, 0, 2);
    __builtin_prefetch(run_ + done_ + 64, 0, 2);
    if ((done_ += 128) >= bytes_) done_ = 0, run_ += stride_, --runs_;
  }

 private:
  const char* run_ = nullptr;
  i64 stride_ = 0, bytes_ = 0, runs_ = 0, done_ = 0;
};

/// What does not depend on the types of the operands.
template <class T>
struct Panels {
  static constexpr int N = VECTOR_BYTES / sizeof(T);
  static constexpr int kRows = 6;
  static constexpr int kWidest = AVX512 ? 4 : 2;     // vectors in a row of a panel
  static constexpr int kDepth = AVX512 ? 128 : 256;  // a panel fits the first-level cache
  static constexpr int kLine = 64 / sizeof(T);

  using V = Vec<T, N>;

  static INLINE void add_product(V& sum, V x, V y) {
    if constexpr (native<V>) {
      FOR_EITHER_WIDTH("vfmadd231", "%2, %1, %0", "+v"(sum) : "v"(x), "v"(y));
    } else {
      sum += x * y;
    }
  }

  /// Copies `depth` rows of a matrix into a panel `width` vectors wide, padded with zeros.
  template <class S>
  static __attribute__((noinline)) Matrix<T> pack(T* to, int width, Matrix<S> b, i64 depth,
                                                  i64 columns) {
    V* panel = reinterpret_cast<V*>(to);
    if (b.row_stride == 1 && b.column_stride != 1) {
      for (int v = 0; v < width; ++v) {
        for (i64 p = 0; p < depth; p += N) {
          for (int i = 0; i < N; ++i) __builtin_prefetch(b.at(p, (v + 1) * N + i));
          load_transposed(panel + p * width + v, width, b.at(p, v * N), b.column_stride,
                          columns - v * N, depth - p);
        }
      }
    } else if (b.column_stride == 1 && columns >= width * N) {
      for (const S* row = b.data; depth > 0; --depth, row += b.row_stride) {
        for (int v = 0; v < width; ++v) {
          __builtin_prefetch(row + 16 * b.row_stride + v * N);
          *panel++ = convert<T>(load<N>(row + v * N));
        }
      }
    } else {
      for (i64 p = 0; p < depth; ++p) {
        for (int v = 0; v < width; ++v) {
          __builtin_prefetch(b.at(p + 16, v * N));
          panel[p * width + v] = convert<T>(
              load_strided<N>(b.at(p, v * N), b.column_stride, first_lanes<N>(columns - v * N)));
        }
      }
    }
    return {to, width * N, 1};
  }

  /// c = a b, or c += a b, where b is one panel. The `next` parts of a and b are fetched meanwhile.
  template <int kWidth>
  static __attribute__((noinline)) void multiply(Matrix<T> c, Matrix<T> a, Matrix<T> b, i64 m,
                                                 i64 n, i64 depth, bool adds,
                                                 Prefetcher (&next)[2]) {
    for (i64 row = 0; row < m; row += kRows) {
      // Rows past the end repeat the last one, and are not stored.
      const T* from[kRows];
      V sums[kRows][kWidth];
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        from[i] = a.at(row + i < m ? row + i : m - 1, 0);
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) sums[i][v] = V{};
      }
      const T* line = b.data;
      for (i64 done = 0, offset = 0; done < depth; done += kLine) {
        next[0].fetch_two_lines();
        next[1].fetch_two_lines();
        for (i64 left = lesser<i64>(depth - done, kLine); left > 0; --left) {
          V y[kWidth];
#pragma GCC unroll 4
          for (int v = 0; v < kWidth; ++v) y[v] = load<N>(line + v * N);
#pragma GCC unroll 8
          for (int i = 0; i < kRows; ++i) {
            const V x = splat<N>(from[i][offset]);
#pragma GCC unroll 4
            for (int v = 0; v < kWidth; ++v) add_product(sums[i][v], x, y[v]);
          }
          offset += a.column_stride;
          line += b.row_stride;
        }
      }
      if (row + kRows <= m && n >= kWidth * N) {
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kWidth; ++i) {
          T* to = c.at(row + i / kWidth, 0) + i % kWidth * N;
          const V sum = sums[i / kWidth][i % kWidth];
          store(to, adds ? sum + load<N>(to) : sum);
        }
        continue;
      }
      V block[kRows * kWidth];
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kWidth; ++i) block[i] = sums[i / kWidth][i % kWidth];
      store_block<kWidth>(c.at(row, 0), c.row_stride, block, lesser<i64>(m - row, kRows), n, adds);
    }
  }

  /// For a block at an edge. Inlined, its masks would take registers from the sums, which on AVX2
  /// halves the speed.
  template <int kWidth>
  static __attribute__((noinline)) void store_block(T* to, i64 stride, const V* block, i64 rows,
                                                    i64 columns, bool adds) {
    for (; rows > 0; --rows, to += stride, block += kWidth) {
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) {
        T* at = to + v * N;
        const u32 live = first_lanes<N>(columns - v * N);
        if (live == kAllLanes<N>)
          store(at, adds ? block[v] + load<N>(at) : block[v]);
        else
          store(at, adds ? block[v] + load<N>(at, live) : block[v], live);
      }
    }
  }
};

/// c = a b, or c += a b. The rows of c are contiguous, and a and b may be of narrower types.
template <class T, class A, class B>
struct Product {
  using P = Panels<T>;
  static constexpr int N = P::N;
  static constexpr int kDepth = P::kDepth;
  static constexpr int kDeepest = 8192;  // before the sums move to float64
  static constexpr int kColumns = (256 << 10) / kDepth / sizeof(T);
  static constexpr int kGroup = AVX512 ? 48 : 24;  // rows: a multiple of N and of kRows
  static constexpr int kPacked = kDepth * (kColumns + kGroup);

  Matrix<T> c;
  Matrix<A> a;
  Matrix<B> b;
  i64 m, n, k;
  bool adds;

  INLINE bool run(Worker* worker, int slot) const {
    T* packed = scratch<T>(worker, slot, kPacked + (k > kDeepest ? 2 * m * n : 0));
    if (packed) k > kDeepest ? run_deep(packed) : run_blocks(packed);
    return packed;
  }

  __attribute__((noinline)) void run_deep(T* packed) const {
    f64* totals = reinterpret_cast<f64*>(packed + kPacked);
    fill(totals, m * n, 0);
    for (i64 top = 0; top < k; top += kDeepest) {
      Product{c, a.from(0, top), b.from(top, 0), m, n, lesser<i64>(k - top, kDeepest), adds}
          .run_blocks(packed);
      for (i64 i = 0; i < m; ++i) end_block(totals + i * n, c.at(i, 0), n);
    }
    for (i64 i = 0; i < m; ++i) end_sums(totals + i * n, c.at(i, 0), n);
  }

  __attribute__((noinline)) void run_blocks(T* packed) const {
    for (i64 left = 0; left < n; left += kColumns) {
      for (i64 top = 0; top == 0 || top < k; top += kDepth) {
        const i64 next_depth = lesser<i64>(k - top - kDepth, kDepth);
        Prefetcher next[2] = {
            {}, {b.from(top + kDepth, left), next_depth, lesser<i64>(n - left, kColumns)}};
        for (i64 row = 0; row < m; row += kGroup) {
          if (row + kGroup < m)
            next[0] = {a.from(row + kGroup, top), lesser<i64>(m - row - kGroup, kGroup),
                       lesser<i64>(k - top, kDepth)};
          else
            next[0] = {a.from(0, top + kDepth), lesser<i64>(m, kGroup), next_depth};
          run_group(packed, row, left, top, next);
        }
      }
    }
  }

  INLINE void run_group(T* packed, i64 row, i64 left, i64 top, Prefetcher (&next)[2]) const {
    const i64 rows = lesser<i64>(m - row, kGroup);
    const i64 depth = lesser<i64>(k - top, kDepth);
    const Matrix<T> group = rows_of(a.from(row, top), rows, depth, packed + kDepth * kColumns);
    const i64 end = lesser<i64>(n, left + kColumns);
    for (i64 column = left, width; column < end; column += width * N) {
      for (width = P::kWidest; width > 1 && column + (width - 1) * N >= end;) width /= 2;
      // With one group, each panel is used at once, so all can have one place.
      Matrix<T> panel = {packed + (m > kGroup) * (column - left) * kDepth, width * N, 1};
      if (is_a_panel(column + width * N))
        panel = {reinterpret_cast<T*>(b.at(top, column)), b.row_stride, 1};
      else if (row == 0)
        P::pack(panel.data, width, b.from(top, column), depth, n - column);
      const auto multiply = width == 1   ? P::template multiply<1>
                            : width == 2 ? P::template multiply<2>
                                         : P::template multiply<P::kWidest>;
      multiply(c.from(row, column), group, panel, rows, n - column, depth, adds || top > 0, next);
    }
  }

  /// Whether the columns of b up to `end` are as compact and as aligned as packing would make them.
  INLINE bool is_a_panel(i64 end) const {
    return same<B, T> && b.column_stride == 1 && end <= n && b.row_stride <= P::kWidest * N &&
           (reinterpret_cast<u64>(b.data) | b.row_stride * sizeof(T)) % VECTOR_BYTES == 0;
  }

  /// Rows of a are packed only if they need converting, or if their columns lie far apart.
  static INLINE Matrix<T> rows_of(Matrix<A> a, i64 rows, i64 depth, T* packed) {
    if constexpr (same<A, T>) {
      if (abs(a.column_stride) <= 2 * kGroup) return a;
    }
    return P::pack(packed, (rows + N - 1) / N, a.transposed(), depth, rows).transposed();
  }
};
