// A product whose result stays in registers. Each warp has a rectangle of it, in the layout of the
// tensor cores: a lane holds two adjacent elements of every eighth row, every eight columns.
//
// Both operands have an *outer* axis, which is the result's rows or columns, and the *depth*.

/// Where an element lies in a matrix of shared memory whose rows have `kWidth` elements. The
/// 16-byte units of each row are permuted, so that eight rows of one column fall in different
/// banks.
template <class S, int kWidth>
struct Swizzle {
  static constexpr int kUnit = 16 / sizeof(S);
  static constexpr int kUnits = kWidth / kUnit;
  static constexpr int kGroup =
      kUnits % 8 == 0 ? 8 : kUnits & -kUnits;  // of units that are permuted
  static constexpr int kPeriod = kGroup * kUnit;

  static INLINE u32 flip(u32 row) { return row / (8 / kGroup) % kGroup * kUnit; }
  static INLINE u32 of(u32 offset) { return offset ^ flip(offset / kWidth); }
};

template <class S, int kHeight, int kWidth, bool kSwizzled>
struct SharedOperand {
  using Element = S;
  using Order = Swizzle<S, kWidth>;

  S* data;

  /// The address `down` rows, a multiple of 8, and `across` columns from a place. Given apart,
  /// those become the constant of an instruction.
  INLINE S* at(u32 row, u32 column, int down = 0, int across = 0) const {
    if constexpr (!kSwizzled) return data + (row * kWidth + column) + (down * kWidth + across);
    const int near = across % Order::kPeriod;
    return data + (row * kWidth + ((column + near) ^ Order::flip(row))) +
           (down * kWidth + across - near);
  }

  /// Sixteen by sixteen elements, as the left or the right operand of two `mma`s side by side.
  template <bool kLeft, bool kDepthIsRow>
  INLINE void load_fragment(u32 (&x)[4], u32 first, int outer, int depth, int) const {
    const u32 lane = device::thread() % kWarp;
    const u32 half_of_outer = first + (kLeft ? lane / 8 % 2 : lane / 16) * 8;
    const u32 half_of_depth = (kLeft ? lane / 16 : lane / 8 % 2) * 8;
    device::load_matrices<!kDepthIsRow>(
        x, kDepthIsRow ? at(half_of_outer + lane % 8, half_of_depth, outer, depth)
                       : at(half_of_depth + lane % 8, half_of_outer, depth, outer));
  }

  /// Four terms from `depth` on, for `kCount` neighbours along the outer axis.
  template <int kCount, bool kDepthIsRow>
  INLINE void load_terms(f32 (*x)[4], u32 first, int outer, u32 depth) const {
    if constexpr (kDepthIsRow) {
      UNROLLED for (int i = 0; i < kCount; ++i)
          device::load<16, false>(x[i], at(first + i, depth, outer));
    } else {
      UNROLLED for (int k = 0; k < 4; ++k) {
        f32 neighbours[kCount];
        device::load<4 * kCount, false>(neighbours, at(depth + k, first, 0, outer));
        UNROLLED for (int i = 0; i < kCount; ++i) x[i][k] = neighbours[i];
      }
    }
  }

  template <int kThreads, bool kDepthIsRow>
  INLINE void clear_beyond(int depth) const {
    ROLLED for (int i = device::thread(); i < kHeight * kWidth; i += kThreads) {
      if ((kDepthIsRow ? i % kWidth : i / kWidth) >= depth) *at(i / kWidth, i % kWidth) = S{};
    }
  }
};

/// A left operand that is in registers already, as float32 in the layout of a result.
template <class S, int kDepth>
struct HeldOperand {
  const f32* values;

  template <bool, bool>
  INLINE void load_fragment(u32 (&x)[4], u32, int outer, int depth, int end) const {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const int column = depth + i / 2 * 8;
      const f32* pair = values + ((outer / 8 + i % 2) * (kDepth / 8) + column / 8) * 2;
      const int left = end - column - device::thread() % 4 * 2;
      x[i] = device::to_pair<same<S, bf16>>(pair[0], pair[1]);
      if (end < kDepth) x[i] &= left > 1 ? ~0U : left > 0 ? 0xFFFF : 0;
    }
  }

  template <int, bool>
  INLINE void clear_beyond(int) const {}
};

/// The last two say whether an operand's depth runs along the rows of its buffer.
template <int kThreads, int kWarpsDown, int kWarpsAcross, int kRows, int kColumns, int kDepth,
          bool kLeftByDepth, bool kRightByDepth>
class TiledProduct {
  static constexpr int kHeight = kRows / kWarpsDown;  // of a warp's rectangle
  static constexpr int kWidth = kColumns / kWarpsAcross;
  static constexpr int kDown = kHeight / 8;  // of a lane's elements
  static constexpr int kAcross = kWidth / 4;
  using Sums = f32[kDown * kAcross];

 public:
  /// Beyond the result's true extents the operands hold anything, and so will `c`.
  template <class Left, class Right>
  static INLINE void run(Sums& c, Left a, Right b, int depth, bool adds) {
    if (depth < kDepth) clear_beyond(a, b, depth);
    UNROLLED for (f32& sum : c) sum = adds ? sum : 0;
    if (!is_active()) return;
    if constexpr (same<typename Right::Element, f32>) {
      multiply_singles(c, a, b, depth);
    } else {
      multiply_halves(c, a, b, depth);
    }
  }

  template <class Left, class Right>
  static INLINE void run(Matrix<f32> c, i64 m, i64 n, Left a, Right b, int depth, bool adds) {
    Sums sums = {};
    run(sums, a, b, depth, false);
    UNROLLED for (int i = 0; i < kDown * kAcross; ++i) {
      const int row = top() + lane() / 4 + i / kAcross * 8;
      const int column = left() + lane() % 4 * 2 + i % kAcross / 2 * 8 + i % 2;
      if (is_active() && row < m && column < n) c.put(row, column, sums[i], adds);
    }
  }

 private:
  static INLINE u32 lane() { return u32(device::thread()) % kWarp; }
  static INLINE u32 warp() { return u32(device::thread()) / kWarp; }
  static INLINE u32 top() { return warp() / kWarpsAcross % kWarpsDown * kHeight; }
  static INLINE u32 left() { return warp() % kWarpsAcross * kWidth; }
  static INLINE bool is_active() {
    return kWarpsDown * kWarpsAcross * kWarp == kThreads || warp() < kWarpsDown * kWarpsAcross;
  }

  /// Only the last step of a loop is short, so the others need not test their loads.
  template <class Left, class Right>
  static COLD void clear_beyond(Left a, Right b, int depth) {
    device::barrier();
    a.template clear_beyond<kThreads, kLeftByDepth>(depth);
    b.template clear_beyond<kThreads, kRightByDepth>(depth);
    device::barrier();
  }

  template <class Left, class Right>
  static INLINE void multiply_halves(Sums& c, Left a, Right b, int depth) {
    UNROLLED for (int k = 0; k < kDepth; k += 16) {
      u32 rows[kHeight / 16][4];
      UNROLLED for (int i = 0; i < kHeight / 16; ++i)
          a.template load_fragment<true, kLeftByDepth>(rows[i], top(), 16 * i, k, depth);
      UNROLLED for (int j = 0; j < kWidth / 16; ++j) {
        u32 columns[4];
        b.template load_fragment<false, kRightByDepth>(columns, left(), 16 * j, k, depth);
        UNROLLED for (int i = 0; i < kDown; ++i) {
          f32* upper = c + i / 2 * 2 * kAcross + 4 * j + i % 2 * 2;
          f32* lower = upper + kAcross;
          f32 sums[] = {upper[0], upper[1], lower[0], lower[1]};
          device::mma<same<typename Right::Element, bf16>>(
              sums, rows[i / 2], {columns[i % 2 * 2], columns[i % 2 * 2 + 1]});
          upper[0] = sums[0], upper[1] = sums[1], lower[0] = sums[2], lower[1] = sums[3];
        }
      }
    }
  }

  /// The terms are summed apart, since `c` may be too large by now to notice each of them.
  template <class Left, class Right>
  static INLINE void multiply_singles(Sums& c, Left a, Right b, int depth) {
    Sums sums = {};
    ROLLED for (int k = 0; k < depth; k += 4) {
      f32 rows[kDown][4];
      UNROLLED for (int i = 0; i < kDown; ++i)
          a.template load_terms<1, kLeftByDepth>(rows + i, top() + lane() / 4, 8 * i, k);
      UNROLLED for (int j = 0; j < kAcross; j += 2) {
        f32 columns[2][4];
        b.template load_terms<2, kRightByDepth>(columns, left() + lane() % 4 * 2, 4 * j, k);
        UNROLLED for (int n = 0; n < 8 * kDown; ++n) {
          const int term = n / (2 * kDown);
          f32& sum = sums[n / 2 % kDown * kAcross + j + n % 2];
          sum = ::fmaf(rows[n / 2 % kDown][term], columns[n % 2][term], sum);
        }
      }
    }
    UNROLLED for (int i = 0; i < kDown * kAcross; ++i) c[i] = add(c[i], sums[i]);
  }
};
