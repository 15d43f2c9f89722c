// What the passes promise about the form of a kernel. Nothing here is compiled.

#include "passes/passes.h"

#include "ir/builder/builder.h"
#include "ir/launch_values.h"
#include "ir/printer.h"
#include "passes/assumptions.h"
#include "support.h"

namespace tilewright::passes {
namespace {

using ir::Node;
using ir::Op;
using Sizes = std::vector<int64_t>;

/// A kernel of two float32 matrices, made safe.
class Subject {
 public:
  explicit Subject(const std::function<void(Tensor, Tensor)>& body) {
    {
      const ir::Builder builder(*graph_, graph_->body);
      body(detail::parameter<Tensor>(0), detail::parameter<Tensor>(1));
    }
    preconditions_ = make_safe(*graph_);
  }

  Subject& lower(Processor processor = Processor::Cpu) {
    const Layout layout = {{{.memory = 0}, {.memory = 1}}};
    Assumptions general(layout);
    passes::lower(*graph_, layout, processor == Processor::Gpu ? &general : nullptr);
    return *this;
  }

  int count(const std::function<bool(const Node*)>& wanted) const {
    int found = 0;
    ir::walk(graph_->body, [&](const Node* node) { found += wanted(node); });
    return found;
  }
  int count(Op op) const {
    return count([&](const Node* node) { return node->op == op; });
  }

  /// Nests or buffers that span a whole tile, rather than one value a row.
  int tiles(Op op) const {
    return count([&](const Node* node) {
      const auto is_long = [](const Node* extent) { return !ir::is_constant(extent, 1); };
      return node->op == op && std::count_if(node->shape.begin(), node->shape.end(), is_long) == 2;
    });
  }

  bool launches(const Sizes& x, const Sizes& y) const {
    const Argument arguments[] = {TensorView{.shape = {x[0], x[1]}, .rank = 2},
                                  TensorView{.shape = {y[0], y[1]}, .rank = 2}};
    return std::all_of(preconditions_.begin(), preconditions_.end(), [&](const auto& condition) {
      return ir::launch_value(condition.holds, arguments).integer;
    });
  }

  bool may_run_in_place() const {
    return iterations_own_their_parts(*graph_, [](int64_t) { return true; });
  }

  std::string text() const { return ir::to_text(*graph_); }

 private:
  std::shared_ptr<ir::Graph> graph_ = std::make_shared<ir::Graph>(
      "k", std::vector<ir::Parameter>{{"x", ir::Parameter::Kind::Tensor, DType::Float32, 2},
                                      {"y", ir::Parameter::Kind::Tensor, DType::Float32, 2}});
  std::vector<Precondition> preconditions_;
};

/// y[rows] = f(x[rows]), in parallel.
Subject by_rows(const std::function<Tile(Tile)>& f) {
  return Subject([&](Tensor x, Tensor y) {
    tiles(x.shape(0), [&](Span rows) { y(rows, all) = f(x(rows, all)); });
  });
}

Tile softmax(const Tile& v) {
  const Tile e = exp(v - max(v, -1, keepdims));
  return e / sum(e, -1, keepdims);
}

TEST(Passes, AnElementWiseChainIsOneNestWithoutScratch) {
  Subject chain = by_rows([](Tile v) { return tanh(v * v + 1) * sigmoid(v); }).lower();
  EXPECT_EQ(chain.count(Op::Nest), 1) << chain.text();
  EXPECT_EQ(chain.count(Op::Buffer), 0);
}

TEST(Passes, SoftmaxIsThreeNestsAndOneScratchTile) {
  Subject subject = by_rows(softmax).lower();
  EXPECT_EQ(subject.tiles(Op::Nest), 3) << subject.text();
  EXPECT_EQ(subject.tiles(Op::Buffer), 1) << subject.text();
}

TEST(Passes, IndependentReductionsShareANestAndACheapTileIsNotKept) {
  Subject subject = by_rows([](Tile v) {
                      return (v - mean(v, -1, keepdims)) / max(abs(v), -1, keepdims);
                    }).lower();
  EXPECT_EQ(subject.tiles(Op::Nest), 2) << subject.text();
  EXPECT_EQ(subject.tiles(Op::Buffer), 0) << subject.text();
}

TEST(Passes, UnusedValuesLeaveNoTrace) {
  const auto wasteful = [](Tile v) {
    softmax(v);
    return v;
  };
  EXPECT_EQ(by_rows(wasteful).lower().text(), by_rows([](Tile v) { return v; }).lower().text());
}

TEST(Passes, ShapeChecksLeaveTheKernelAndReachTheLaunch) {
  const Subject subject = by_rows(softmax);
  EXPECT_EQ(subject.count(Op::Check), 0) << subject.text();
  EXPECT_TRUE(subject.launches({100, 7}, {100, 7}));
  EXPECT_TRUE(subject.launches({100, 7}, {101, 7}));
  EXPECT_FALSE(subject.launches({100, 7}, {99, 7}));
  EXPECT_FALSE(subject.launches({100, 7}, {100, 8}));
}

TEST(Passes, ALaunchIsRefusedExactlyWhenAnAccessWouldStray) {
  const Subject subject([](Tensor x, Tensor y) {
    tiles({y.shape(0), 4},
          [&](Span i) { range(y.shape(1), [&](Tile j) { y(i, j) = x(i + 2, 2 * j); }); });
  });
  EXPECT_EQ(subject.count(Op::Check), 0) << subject.text();
  for (int shapes = 0; shapes < 8 * 8 * 8 * 8; ++shapes) {
    const Sizes x = {shapes % 8, shapes / 8 % 8}, y = {shapes / 64 % 8, shapes / 512};
    const bool inside = y[0] == 0 || y[1] == 0 || (y[0] + 1 < x[0] && 2 * (y[1] - 1) < x[1]);
    ASSERT_EQ(subject.launches(x, y), inside) << x[0] << x[1] << y[0] << y[1];
  }
}

TEST(Passes, AComparisonThatALoopMakesHardestAtOneEndLeavesTheKernelWithItsLoop) {
  Subject subject([](Tensor x, Tensor y) {
    range(x.shape(0), [&](Tile i) { require(2 * i < y.shape(0), {"too short"}); });
  });
  EXPECT_EQ(subject.lower().count(Op::For), 0) << subject.text();
  EXPECT_TRUE(subject.launches({4, 1}, {7, 1}));
  EXPECT_FALSE(subject.launches({4, 1}, {6, 1}));
  EXPECT_TRUE(subject.launches({0, 1}, {0, 1}));
}

TEST(Passes, AScalarLoadDoesNotKeepTwoNestsApart) {
  Subject subject([](Tensor x, Tensor y) {
    Variable total(x(0, 0) * x(all, all));
    total += x(1, 1) * x(all, all);
    y(all, all) = total;
  });
  EXPECT_EQ(subject.lower().tiles(Op::Nest), 1) << subject.text();
  EXPECT_EQ(subject.tiles(Op::Buffer), 0);
}

TEST(Passes, AnIndexFromDataIsCheckedInTheKernel) {
  const Subject subject([](Tensor x, Tensor y) { y(0, x(0, all).to(DType::Int64)) = 1; });
  EXPECT_EQ(
      subject.count([](const Node* node) { return node->op == Op::Check && !node->is_fatal(); }),
      1);
  EXPECT_TRUE(subject.launches({1, 9}, {1, 2}));
}

TEST(Passes, OnlyAGpuClearsAndTotalsPrivateSumsInLoopsOfTheirOwn) {
  const auto column_sums = [](Tensor x, Tensor y) {
    tiles(x.shape(0), [&](Span rows) { accumulate(y, {0, all}, sum(x(rows, all), 0)); });
  };
  const auto is_private = [](const Node* node) { return ir::is_private(node->update()); };
  Subject on_gpu(column_sums);
  EXPECT_EQ(on_gpu.count(is_private), 1);
  EXPECT_EQ(on_gpu.lower(Processor::Gpu).count(is_private), 0);
  EXPECT_EQ(on_gpu.count(Op::Parallel), 3);
  Subject on_cpu(column_sums);
  EXPECT_EQ(on_cpu.lower().count(is_private), 1);
  EXPECT_EQ(on_cpu.count(Op::Parallel), 1);
}

TEST(Passes, OnlyIterationsThatKeepToTheirRowsMayRunInPlace) {
  EXPECT_TRUE(by_rows(softmax).may_run_in_place());
  EXPECT_FALSE(Subject([](Tensor x, Tensor y) {
                 tiles(y.shape(0), [&](Span i) { y(i, all) = x(i + 1, all); });
               }).may_run_in_place());
  EXPECT_FALSE(Subject([](Tensor x, Tensor y) {
                 tiles(y.shape(0), [&](Span i) { y(i, all) = x(all, i).T(); });
               }).may_run_in_place());
}

}  // namespace
}  // namespace tilewright::passes
