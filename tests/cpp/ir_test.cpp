// The simplifier, the verifier and the printer, on graphs that are made by hand.

#include <random>

#include "ir/arith.h"
#include "ir/launch_values.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "support.h"

namespace tilewright::ir {
namespace {

using Kind = Parameter::Kind;

/// A kernel of a vector `x` and two integers.
class Ir : public ::testing::Test {
 protected:
  Node* pin(Block& block, Node node) { return graph.append(block, std::move(node)); }
  Node* load(Block& block, Node* position) {
    return pin(block, {.op = Op::Load, .dtype = DType::Float32, .args = {x, always, position}});
  }
  void store(Block& block, Node* value) {
    pin(block, {.op = Op::Store, .dtype = DType::Float32, .args = {x, always, a, value}});
  }
  Block& branch() {
    return pin(graph.body, {.op = Op::If,
                            .args = {less(a, b)},
                            .blocks = {{{}, graph.new_scope()}, {{}, graph.new_scope()}}})
        ->blocks[0];
  }
  std::string complaint() {
    return message_of<InternalError>([&] { verify(graph, "the test"); });
  }

  Graph graph{"k",
              {{"x", Kind::Tensor, DType::Float32, 1},
               {"a", Kind::Scalar, DType::Int64},
               {"b", Kind::Scalar, DType::Int64}}};
  Node* x = graph.parameter(Op::Tensor, 0);
  Node* length = extents(x)[0];
  Node* a = graph.parameter(Op::Argument, 1);
  Node* b = graph.parameter(Op::Argument, 2);
  Node* always = graph.boolean(true);
};

using Simplifier = Ir;
using Verifier = Ir;
using Printer = Ir;

/// The language's int64 arithmetic, from its definition: exact, and then wrapped.
int64_t by_definition(Op op, __int128 a, __int128 b) {
  const __int128 quotient = b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
  switch (op) {
    case Op::Add: return static_cast<int64_t>(a + b);
    case Op::Sub: return static_cast<int64_t>(a - b);
    case Op::Mul: return static_cast<int64_t>(a * b);
    case Op::FloorDiv: return static_cast<int64_t>(quotient);
    case Op::Mod: return b == 0 ? 0 : static_cast<int64_t>(a - quotient * b);
    case Op::Min: return static_cast<int64_t>(std::min(a, b));
    case Op::Max: return static_cast<int64_t>(std::max(a, b));
    case Op::And: return static_cast<int64_t>(a & b);
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    case Op::Eq: return a == b;
    default: return a != b;
  }
}

TEST_F(Simplifier, KeepsTheValueOfRandomExpressionsAndBoundsIt) {
  constexpr Op kOps[] = {Op::Add, Op::Add, Op::Sub, Op::Sub, Op::Mul, Op::FloorDiv, Op::Mod,
                         Op::Min, Op::Max, Op::And, Op::Lt,  Op::Le,  Op::Eq,       Op::Ne};
  constexpr int64_t kValues[] = {0, 1, -1, 2, -3, 7, 64, 1LL << 40, INT64_MAX, INT64_MIN};
  constexpr int64_t kLengths[] = {0, 1, 5, 64, kMaxExtent};
  std::mt19937 random(1);
  const auto pick = [&](const auto& items) { return items[random() % std::size(items)]; };

  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t n = pick(kLengths), first = pick(kValues), second = pick(kValues);
    const Argument arguments[] = {TensorView{.shape = {n}, .rank = 1}, first, second};
    std::vector<std::pair<Node*, int64_t>> known = {{length, n}, {a, first}, {b, second}};
    for (const int64_t value : {pick(kValues), pick(kValues), pick(kValues)})
      known.emplace_back(graph.integer(value), value);
    for (int step = 0; step < 20; ++step) {
      const Op op = pick(kOps);
      const auto left = pick(known), right = pick(known), third = pick(known);
      Node* node = compute(op, {left.first, right.first});
      int64_t value = by_definition(op, left.second, right.second);
      if (is_comparison(op)) {
        node = select(node, left.first, third.first);
        value = value ? left.second : third.second;
      }
      ASSERT_EQ(launch_value(node, arguments).integer, value) << describe(node);
      ASSERT_TRUE(node->range.contains({value, value})) << describe(node) << " is " << value;
      known.emplace_back(node, value);
    }
  }
}

TEST_F(Simplifier, MakesEqualSumsOneNode) {
  EXPECT_EQ(sub(add(a, length), a), length);
  EXPECT_EQ(add(mul(a, 2), b), add(a, add(b, a)));
  EXPECT_EQ(mul(add(a, 1), 3), add(mul(a, 3), 3));
  EXPECT_EQ(mul(a, b), mul(b, a));
}

TEST_F(Simplifier, SettlesComparisonsOnlyWhereNothingCanWrap) {
  EXPECT_EQ(less(length, add(length, 1)), always);
  EXPECT_EQ(max(length, int64_t{0}), length);
  EXPECT_FALSE(constant_value(less(a, add(a, 1))));
}

TEST_F(Simplifier, LeavesFloatsAlone) {
  Node* real = cast(a, DType::Float32);
  EXPECT_NE(sub(real, real)->op, Op::Const);
  EXPECT_NE(compute(Op::Eq, {real, real})->op, Op::Const);
}

TEST_F(Simplifier, FindsSlopes) {
  EXPECT_EQ(slope(add(mul(a, length), b), a), length);
  EXPECT_EQ(slope(mul(b, length), a), graph.integer(0));
  EXPECT_EQ(slope(mul(a, a), a), nullptr);
}

TEST_F(Verifier, AcceptsAValueFromAnOuterBlock) {
  Node* value = load(graph.body, a);
  store(branch(), value);
  EXPECT_NO_THROW(verify(graph, "the test"));
}

TEST_F(Verifier, RejectsAValueFromABlockThatHasEnded) {
  store(graph.body, load(branch(), a));
  EXPECT_CONTAINS(complaint(), "after the test, a 'store' uses a value that is not in scope");
}

TEST_F(Verifier, RejectsAUseBeforeItsDefinition) {
  Node* value = load(graph.body, a);
  store(graph.body, add(value, value));
  std::swap(graph.body.nodes[0], graph.body.nodes[1]);
  EXPECT_CONTAINS(complaint(), "not in scope");
}

TEST_F(Verifier, RejectsMixedTypes) {
  Node* value = load(graph.body, a);
  store(graph.body, graph.intern({.op = Op::Add, .dtype = DType::Float32, .args = {a, value}}));
  EXPECT_CONTAINS(complaint(), "mixes types");
}

TEST_F(Verifier, RejectsAStoreOfAnotherType) {
  store(graph.body, a);
  EXPECT_CONTAINS(complaint(), "writes a value of another type");
}

TEST_F(Verifier, RejectsMalformedCoordinates) {
  Node* access = load(graph.body, always);
  EXPECT_CONTAINS(complaint(), "not int64");
  access->args.pop_back();
  EXPECT_CONTAINS(complaint(), "lacks a coordinate");
}

TEST_F(Verifier, RejectsTheWrongNumberOfOperands) {
  pin(graph.body, {.op = Op::Reshape, .dtype = DType::Int64, .args = {a, b}});
  EXPECT_CONTAINS(complaint(), "has the wrong number of operands");
}

TEST_F(Verifier, RejectsYieldsThatDoNotMatchTheResults) {
  Block& then = branch();
  Node* choice = graph.body.nodes.back();
  choice->results = {graph.add({.op = Op::Result, .dtype = DType::Int64, .args = {choice}}, 0)};
  pin(then, {.op = Op::Yield, .args = {a}});
  EXPECT_CONTAINS(complaint(), "has a block that does not yield");
  Node* yield = pin(choice->blocks[1], {.op = Op::Yield, .args = {always}});
  EXPECT_CONTAINS(complaint(), "do not match the results");
  yield->args = {b};
  verify(graph, "the test");
  load(then, a);
  EXPECT_CONTAINS(complaint(), "has a block that does not yield");
}

TEST_F(Ir, OperandsAreFoundByRoleOnEitherSideOfAVariadicOne) {
  const Node store = {.op = Op::Store, .args = {x, always, a, b, length}};
  EXPECT_EQ(store.mask(), always);
  EXPECT_EQ(Nodes(store.coordinates().begin(), store.coordinates().end()), (Nodes{a, b}));
  EXPECT_EQ(store.stored(), length);
  EXPECT_TRUE(store.values().empty());
  EXPECT_CONTAINS(message_of<InternalError>([&] { store.offset(); }), "an operand that it lacks");
}

TEST_F(Verifier, RejectsStatementsOutOfPlace) {
  Block& block = branch();
  const auto complaint_about = [&](Node node) {
    block.nodes.clear();
    pin(block, std::move(node));
    return complaint();
  };
  Node* zero = graph.integer(0);
  EXPECT_CONTAINS(complaint_about({.op = Op::Break}), "is in no loop");
  EXPECT_CONTAINS(complaint_about({.op = Op::Parallel, .args = {zero, zero}, .blocks = {{}}}),
                  "is not at the top level");
  EXPECT_CONTAINS(complaint_about({.op = Op::Write, .args = {x, always, a, a}}), "side of a nest");
  block.nodes = {add(a, b)};
  EXPECT_CONTAINS(complaint(), "floats, but is in a block");
}

TEST_F(Printer, ShowsEachValueBeforeItsFirstUseAndACloneAlike) {
  Node* value = load(graph.body, add(length, -1));
  store(branch(), mul(value, value));
  const std::shared_ptr<Graph> clone = graph.clone();
  const std::string expected = R"(kernel k(x: float32[rank 1], a: int64, b: int64):
  %0: int64 = sub x.shape[0], 1
  %1: float32 = load x, True, %0
  %2: bool = lt a, b
  if %2:
    %3: float32 = mul %1, %1
    store x, True, a, %3
)";
  EXPECT_EQ(to_text(graph), expected);
  graph.body.nodes.back()->blocks[0].nodes.clear();
  EXPECT_EQ(to_text(*clone), expected);
}

TEST_F(Printer, DescribesSizesInTheAuthorsTerms) {
  EXPECT_EQ(describe(floordiv(add(length, a), b)), "(x.shape[0] + a) // b");
  EXPECT_EQ(describe(Nodes{length}), "(x.shape[0],)");
  EXPECT_EQ(describe_type(a), "a scalar of int64");
}

}  // namespace
}  // namespace tilewright::ir
