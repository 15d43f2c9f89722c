// Kernels written, compiled and run as a user of tilewright.h would.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support.h"

namespace tilewright {
namespace {

using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

/// Small integers, whose sums and products float32 holds exactly.
Floats pattern(int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * 7 % 11 - 5);
  return values;
}

std::string at_line(int line) { return "builder_test.cpp:" + std::to_string(line) + ": "; }

TEST(Builder, SoftmaxOfAnyShape) {
  const Kernel softmax("softmax", {"x", "y"}, [](Tensor x, Tensor y) {
    tiles(x.shape(0), [&](Span rows) {
      const Tile v = x(rows, all);
      const Tile e = exp(v - max(v, -1, keepdims));
      y(rows, all) = e / sum(e, -1, keepdims);
    });
  });
  for (const auto& [rows, width] : {std::pair{0, 5}, {1, 1}, {3, 17}, {131, 1001}}) {
    Floats x = pattern(int64_t{rows} * width), y(x.size());
    softmax(view_of(x, {rows, width}), view_of(y, {rows, width}));
    for (int start = 0; start < rows * width; start += width) {
      double total = 0;
      for (int i = start; i < start + width; ++i) total += std::exp(double{x[i]});
      for (int i = start; i < start + width; ++i)
        ASSERT_NEAR(y[i] * total / std::exp(double{x[i]}), 1, 1e-6);
    }
  }
}

// Each of these would compile, and quietly do something else than it says.
static_assert(!std::is_assignable_v<decltype(std::declval<Tile>()(0)), Tile>);
static_assert(!std::is_constructible_v<Variable, const Variable&>);
static_assert(!std::is_constructible_v<bool, Tile>);

TEST(Builder, OnlyAVariableIsAssignedFromALoopOrABranch) {
  const Kernel differences("differences", {"x"}, [](Tensor x) {
    Tile previous = 0;
    range(x.shape(0), [&](Tile i) {
      const Tile now = x(i);
      x(i) = now - previous;
      previous = now;
    });
  });
  const Kernel sign("sign", {"x"}, [](Tensor x) {
    Tile result = 1;
    when(x(0) < 0, [&] { result = -1; });
    x(0) = result;
  });
  Floats x = {3, 4};
  for (const Kernel& kernel : {differences, sign}) {
    try {
      kernel(view_of(x, {2}));
      ADD_FAILURE();
    } catch (const KernelError& error) {
      EXPECT_NE(std::string(error.what()).find("as a Variable"), std::string::npos);
    }
  }
  EXPECT_EQ(x, (Floats{3, 4}));
}

TEST(Builder, AVariableCarriesAMatrixProduct) {
  const Kernel matmul("matmul", {"a", "b", "c"}, [](Tensor a, Tensor b, Tensor c) {
    tiles({c.shape(0), 32}, [&](Span i) {
      tiles({c.shape(1), 32}, [&](Span j) {
        Variable total(zeros({i, j}));
        steps({a.shape(1), 16}, [&](Span k) { total += dot(a(i, k), b(k, j)); });
        c(i, j) = total;
      });
    });
  });
  constexpr int64_t m = 35, k = 37, n = 67;
  Floats a = pattern(m * k), b = pattern(k * n), c(m * n), expected(m * n);
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; ++j) {
      for (int p = 0; p < k; ++p) expected[i * n + j] += a[i * k + p] * b[p * n + j];
    }
  }
  matmul(view_of(a, {m, k}), view_of(b, {k, n}), view_of(c, {m, n}));
  EXPECT_EQ(c, expected);
}

TEST(Builder, LoopsAndBranchesOnData) {
  const Kernel collatz("collatz", {"starts", "lengths"}, [](Tensor starts, Tensor lengths) {
    grid(starts.shape(0), [&](Tile i) {
      Variable n(starts(i));
      Variable length(0);
      when(n.get() < 1, continue_loop);
      repeat_while([&] { return n.get() != 1; },
                   [&] {
                     when(length.get() == 100, break_loop);
                     when(
                         n.get() % 2 == 0, [&] { n = floor_divide(n, 2); },
                         [&] { n = 3 * n.get() + 1; });
                     length += 1;
                   });
      lengths(i) = length;
    });
  });
  Integers starts = {1, 2, 3, 0, 7, 27}, lengths(6, -1);
  collatz(view_of(starts), view_of(lengths));
  EXPECT_EQ(lengths, (Integers{0, 1, 7, -1, 16, 100}));
}

TEST(Builder, APartIsASnapshotOrATarget) {
  const Kernel shuffle("shuffle", {"x"}, [](Tensor x) {
    const Tile first = x(0, all);
    x(0, all) = x(1, Slice{.step = -1});
    x(-1, ellipsis) = first;
    Variable row(first);
    row(Slice{1, 3}) = 0;
    x(1, all) = row;
  });
  Integers x(12);
  std::iota(x.begin(), x.end(), 1);
  shuffle(view_of(x, {3, 4}));
  EXPECT_EQ(x, (Integers{8, 7, 6, 5, 1, 0, 0, 4, 1, 2, 3, 4}));
}

TEST(Builder, ListsMayChangeInLengthAndShape) {
  const Kernel totals("totals", {"xs", "y"}, [](TensorList xs, Tensor y) {
    range(xs.size(), [&](Tile n) { y(n) = sum(xs[n](all)); });
  });
  Floats a = {1, 2, 3}, b = {4, 5, 6}, c(19, 2), y(3);
  totals(std::vector{view_of(a), view_of(b)}, view_of(y));
  EXPECT_EQ(y, (Floats{6, 15, 0}));
  totals(std::vector{view_of(c), view_of(a), view_of(b)}, view_of(y));
  EXPECT_EQ(y, (Floats{38, 6, 15}));
}

TEST(Builder, ConstantsSpecialiseAndScalarsDoNot) {
  enum class Sign { Plus, Minus };
  int definitions = 0;
  const Kernel affine("affine", {"y", "scale", "sign", "power", "bias"},
                      [&](Tensor y, Tile scale, Sign sign, int power, std::optional<Tensor> bias) {
                        ++definitions;
                        Tile value = sign == Sign::Plus ? 1 : -1;
                        for (int i = 0; i < power; ++i) value = value * scale;
                        y(0) = bias ? value + (*bias)(0) : value;
                      });
  Floats y(1), bias = {100};
  affine(view_of(y), 2.0, Sign::Plus, 3, std::nullopt);
  EXPECT_EQ(y[0], 8);
  affine(view_of(y), 0.5F, Sign::Plus, 3, std::nullopt);
  EXPECT_EQ(y[0], 0.125);
  EXPECT_EQ(definitions, 1);
  affine(view_of(y), 2.0, Sign::Minus, 3, std::nullopt);
  EXPECT_EQ(y[0], -8);
  affine(view_of(y), 2.0, Sign::Minus, 2, view_of(bias));
  EXPECT_EQ(y[0], 96);
  EXPECT_EQ(definitions, 3);
}

TEST(Builder, AStaticSizeSpecialisesAndABoundedOneIsChecked) {
  Integers widths;
  const Kernel fill("fill", {"y"}, [&](Tensor y) {
    widths.push_back(specialize(y.shape(1)));
    y(ellipsis) = at_most(y.shape(0), 3) * widths.back();
  });
  Integers y(8);
  for (const Integers& shape : {Integers{1, 2}, {3, 2}, {2, 4}, {2, 2}}) fill(view_of(y, shape));
  EXPECT_EQ(widths, (Integers{2, 4}));
  EXPECT_EQ(y, (Integers{4, 4, 4, 4, 8, 8, 8, 8}));
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { fill(view_of(y, {4, 2})); }), "at most 3");
}

TEST(Builder, MaskedLoadsAndSumsAcrossIterations) {
  const Kernel tally("tally", {"x", "picks", "counts", "total"},
                     [](Tensor x, Tensor picks, Tensor counts, Tensor total) {
                       tiles({picks.shape(0), 7}, [&](Span i) {
                         const Tile pick = picks(i);
                         atomic_add(counts, {pick}, 1, pick >= 0);
                         accumulate(total, {0}, sum(load(x, {pick}, pick >= 0, 0.5)));
                       });
                     });
  Floats x = {1, 10, 100}, total = {3};
  Integers picks, counts(3);
  for (int i = 0; i < 4000; ++i) picks.push_back(i % 4 - 1);
  tally(view_of(x), view_of(picks), view_of(counts), view_of(total));
  EXPECT_EQ(counts, Integers(3, 1000));
  EXPECT_EQ(total[0], 111'503);
}

TEST(Builder, AMistakeIsReportedAtItsLine) {
  Floats x(4);
  const auto mistake = [&](std::function<void(Tensor)> body) {
    return message_of<KernelError>([&] { Kernel("k", {"x"}, body)(view_of(x)); });
  };
  EXPECT_CONTAINS(mistake([](Tensor x) { x(0, 0) = 1; }), at_line(__LINE__) + "too many indices");
  EXPECT_CONTAINS(mistake([](Tensor x) { x(0.5) = 1; }), at_line(__LINE__) + "an index must be");
  const auto carries = [](Tensor x) {
    Variable total(0.0);
    grid(4, [&](Tile i) { total += x(i); });
  };
  EXPECT_CONTAINS(mistake(carries), at_line(__LINE__ - 2) + "a value cannot be carried");
  const auto escapes = [](Tensor x) {
    std::optional<Tile> last;
    range(4, [&](Tile i) { last.emplace(x(i)); });
    x(0) = *last;
  };
  EXPECT_CONTAINS(mistake(escapes), at_line(__LINE__ - 2) + "this value was computed inside");
  EXPECT_CONTAINS(message_of<KernelError>([] { zeros({3}); }), "only inside a kernel");
  EXPECT_CONTAINS(message_of<KernelError>([] {
                    Kernel("k", {"a", "b"}, [](Tensor) {});
                  }),
                  "1 parameters, but 2 names");
}

TEST(Builder, BadArgumentsAreNamedAndNothingIsWritten) {
  const int line = __LINE__ + 2;
  const Kernel copy("copy", {"x", "y"}, [](Tensor x, Tensor y) {
    tiles({x.shape(0), 2}, [&](Span i) { y(i) = x(i); });
  });
  Floats x(5, 1), y(5);
  const auto refusal = [&](const auto&... arguments) {
    return message_of<ArgumentError>([&] { copy(arguments...); });
  };
  const auto read_only = TensorView::dense(std::as_const(y).data(), DType::Float32, {5});
  EXPECT_CONTAINS(refusal(view_of(x), view_of(y, {4})), at_line(line) + "index 4 is out of range");
  EXPECT_EQ(refusal(view_of(x)), "copy takes 2 arguments, not 1");
  EXPECT_EQ(refusal(1.5, view_of(y)), "x is a float, but must be a tensor");
  EXPECT_CONTAINS(refusal(view_of(x), read_only), "y is read-only");
  EXPECT_CONTAINS(refusal(view_of(x, {-1}), view_of(y)), "x has an axis of length -1");
  EXPECT_CONTAINS(refusal(view_of(x, {1LL << 40, 1LL << 40}), view_of(y)), "x has more elements");
  EXPECT_EQ(y, Floats(5));
}

TEST(Builder, BadDataIsReportedAndTouchesNothingOutside) {
  const Kernel scatter("scatter", {"index", "y"}, [](Tensor index, Tensor y) {
    const Tile i = index(all);
    require(i != 13, {"position ", arange(i.shape(0)), " is unlucky"});
    y(i) = 1;
  });
  Integers index = {0, 3, -1, 2};
  Floats y(4);
  const auto failure = [&] {
    return message_of<ArgumentError>([&] { scatter(view_of(index), view_of(y, {3})); });
  };
  EXPECT_CONTAINS(failure(), "is out of range for axis 0 of y, which has size 3");
  EXPECT_EQ(y, (Floats{1, 0, 1, 0}));
  index[1] = 13;
  EXPECT_CONTAINS(failure(), "position 1 is unlucky");
}

}  // namespace
}  // namespace tilewright
