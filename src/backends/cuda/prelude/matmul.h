// c = a b, or c += a b, by a whole block, for matrices of any size.

constexpr int kDepthPerBlock = 256;  // terms that are added one after another

template <class S>
struct Matrix {
  S* data;
  i64 row_stride;
  i64 column_stride;

  INLINE S* at(i64 row, i64 column) const {
    return data + row * row_stride + column * column_stride;
  }
  INLINE void put(i64 row, i64 column, S x, bool adds) const {
    *at(row, column) = adds ? add(*at(row, column), x) : x;
  }
  INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

/// Elements `column` and `column + 1` of a row, with zeros beyond the matrix.
template <class S>
INLINE u32 pair_of(Matrix<S> matrix, i64 row, i64 rows, i64 column, i64 columns) {
  if (row >= rows || column >= columns) return 0;
  const u32 high = column + 1 < columns ? matrix.at(row, column + 1)->bits : 0;
  return matrix.at(row, column)->bits | high << 16;
}

/// On tensor cores. A warp takes 16 x 32 results at a time.
template <class S>
INLINE void multiply_halves(Matrix<f32> c, Matrix<S> a, Matrix<S> b, i64 m, i64 n, i64 k,
                            bool adds) {
  constexpr int kAcross = 4;
  const int group = device::thread() % kWarp / 4;
  const int pair = device::thread() % 4 * 2;
  const i64 blocks_across = (n + 8 * kAcross - 1) / (8 * kAcross);
  const i64 blocks = (m + 15) / 16 * blocks_across;
  ROLLED for (i64 block = device::thread() / kWarp; block < blocks;
              block += abi::kThreads / kWarp) {
    const i64 top = block / blocks_across * 16 + group;
    const i64 left = block % blocks_across * 8 * kAcross;
    f32 sums[kAcross][4] = {};
    f32 totals[kAcross][4] = {};
    ROLLED for (i64 depth = 0; depth < k; depth += 16) {
      u32 rows[4];
      UNROLLED for (int i = 0; i < 4; ++i) rows[i] =
          pair_of(a, top + i % 2 * 8, m, depth + pair + i / 2 * 8, k);
      UNROLLED for (int j = 0; j < kAcross; ++j) {
        const i64 column = left + 8 * j + group;
        const u32 columns[] = {pair_of(b.transposed(), column, n, depth + pair, k),
                               pair_of(b.transposed(), column, n, depth + pair + 8, k)};
        device::mma<same<S, bf16>>(sums[j], rows, columns);
      }
      if ((depth + 16) % kDepthPerBlock != 0) continue;
      UNROLLED for (int i = 0; i < 4 * kAcross; ++i)
          end_block(totals[i / 4][i % 4], sums[i / 4][i % 4]);
    }
    UNROLLED for (int i = 0; i < 4 * kAcross; ++i) {
      const i64 row = top + i / 2 % 2 * 8;
      const i64 column = left + i / 4 * 8 + pair + i % 2;
      if (row < m && column < n)
        c.put(row, column, add(totals[i / 4][i % 4], sums[i / 4][i % 4]), adds);
    }
  }
}

INLINE f32 multiply_add(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }

template <class T>
INLINE T multiply_add(T a, T b, T c) {
  return add(mul(a, b), c);
}

/// The threads form a square, and each keeps 4 x 4 results that lie a side of it apart.
template <class T>
INLINE void multiply(Matrix<T> c, Matrix<T> a, Matrix<T> b, i64 m, i64 n, i64 k, bool adds) {
  constexpr int kSide = 16;
  constexpr int kEach = 4;
  static_assert(kSide * kSide == abi::kThreads);
  ROLLED for (i64 top = device::thread() / kSide; top < m; top += kSide * kEach) {
    ROLLED for (i64 left = device::thread() % kSide; left < n; left += kSide * kEach) {
      T sums[kEach][kEach] = {};
      T totals[kEach][kEach] = {};
      for (i64 depth = 0; depth < k; ++depth) {
        T row[kEach];
        UNROLLED for (int j = 0; j < kEach; ++j) row[j] =
            *b.at(depth, min(left + j * kSide, n - 1));
        UNROLLED for (int i = 0; i < kEach; ++i) {
          const T factor = *a.at(min(top + i * kSide, m - 1), depth);
          UNROLLED for (int j = 0; j < kEach; ++j) sums[i][j] =
              multiply_add(factor, row[j], sums[i][j]);
        }
        if ((depth + 1) % kDepthPerBlock != 0) continue;
        UNROLLED for (int i = 0; i < kEach * kEach; ++i)
            end_block(totals[i / kEach][i % kEach], sums[i / kEach][i % kEach]);
      }
      UNROLLED for (int i = 0; i < kEach * kEach; ++i) {
        const i64 row = top + i / kEach * kSide;
        const i64 column = left + i % kEach * kSide;
        if (row < m && column < n)
          c.put(row, column, add(totals[i / kEach][i % kEach], sums[i / kEach][i % kEach]), adds);
      }
    }
  }
}
