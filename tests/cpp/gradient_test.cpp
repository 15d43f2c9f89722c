#include <span>

#include "support.h"

namespace tilewright {
namespace {

using Numbers = std::vector<double>;

Numbers elements_of(const Array& array) {
  const std::span values(static_cast<const double*>(array.data), array.size());
  return {values.begin(), values.end()};
}

/// The product of all elements, and each element times `scale`.
const Kernel& product_and_multiples() {
  static const Kernel kernel("product_and_multiples", {"x", "scale"}, [](Tensor x, Tile scale) {
    const Tensor total = output({1}, x.dtype(), "total");
    const Tensor multiples = output({x.shape(0)}, x.dtype(), "multiples");
    Variable product(Tile(1).to(x.dtype()));
    range(x.shape(0), [&](Tile i) { product *= x(i); });
    total(0) = product.get();
    tiles(x.shape(0), [&](Span i) { multiples(i) = scale * x(i); });
    return std::vector{total, multiples};
  });
  return kernel;
}

TEST(Gradients, AKernelReturnsNewArraysOrFillsTheCallers) {
  std::vector<double> x = {2, 3, 4};
  const std::vector<Array> results = product_and_multiples().call({view_of(x), 10.0});
  EXPECT_EQ(elements_of(results.at(0)), (Numbers{24}));
  EXPECT_EQ(elements_of(results.at(1)), (Numbers{20, 30, 40}));

  std::vector<double> total = {77};
  std::vector<double> multiples = {77, 77, 77};
  product_and_multiples()(results[1], 0.5, view_of(total), view_of(multiples));
  EXPECT_EQ(total, (Numbers{24000}));
  EXPECT_EQ(multiples, (Numbers{10, 15, 20}));
}

TEST(Gradients, FirstAndSecondDerivativesThroughAVariable) {
  std::vector<double> x = {2, 3, 4};
  std::vector<double> one = {1};
  std::vector<double> first = {1, 0, 0};
  const Kernel backward = product_and_multiples().vjp();
  EXPECT_EQ(elements_of(backward.call({view_of(x), 10.0, view_of(one), view_of(first)})[0]),
            (Numbers{22, 8, 6}));
  const std::vector<Argument> twice = {view_of(x), 10.0, view_of(one), {}, view_of(first)};
  EXPECT_EQ(elements_of(backward.vjp({"x"}).call(twice)[0]), (Numbers{0, 4, 3}));
  EXPECT_TRUE(backward.vjp({"x"}).check(twice).unwritten.empty());
}

TEST(Gradients, MistakesAreNamed) {
  std::vector<double> x = {2, 3, 4};
  const Kernel& kernel = product_and_multiples();
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { kernel(view_of(x), 1.0); }),
                  "pass memory for them");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { kernel(view_of(x), 1.0, view_of(x)); }),
                  "has 2 result(s)");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { kernel(view_of(x), 1.0, 1.0, 1.0); }),
                  "total must be of float64");
  std::vector<double> total = {0};
  std::vector<double> too_short = {0, 0};
  EXPECT_CONTAINS(message_of<ArgumentError>(
                      [&] { kernel(view_of(x), 1.0, view_of(total), view_of(too_short)); }),
                  "axis 0 of multiples has size 2, but must have 3");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] {
                    kernel.vjp().call({view_of(x), 1.0});
                  }),
                  "takes as many gradients");
  EXPECT_CONTAINS(message_of<ArgumentError>([&] { ops::gelu().vjp(); }), "returns nothing");
}

}  // namespace
}  // namespace tilewright
