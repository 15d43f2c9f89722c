// Tilewright without Python: kernels, a transducer loss and a pipeline schedule.

#include <tilewright/tilewright.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>

using namespace tilewright;

namespace {

TensorView view_of(std::vector<float>& data, const std::vector<int64_t>& shape) {
  return TensorView::dense(data.data(), DType::Float32, shape);
}

TensorView view_of(const std::vector<int64_t>& data, const std::vector<int64_t>& shape) {
  return TensorView::dense(data.data(), DType::Int64, shape);
}

bool define_and_check_kernels() {
  const Kernel softmax("softmax", {"x", "y"}, [](Tensor x, Tensor y) {
    tiles(x.shape(0), [&](Span rows) {
      Tile v = x(rows, all);
      Tile e = exp(v - max(v, -1, keepdims));
      y(rows, all) = e / sum(e, -1, keepdims);
    });
  });

  const Kernel matmul("matmul", {"a", "b", "c"}, [](Tensor a, Tensor b, Tensor c) {
    tiles({c.shape(0), 64}, {c.shape(1), 64}, [&](Span i, Span j) {
      Variable total(zeros({i, j}));
      steps({a.shape(1), 128}, [&](Span k) { total += dot(a(i, k), b(k, j)); });
      c(i, j) = total;
    });
  });

  // Each row of a softmax sums to 1.
  constexpr int64_t kRows = 100;
  constexpr int64_t kColumns = 777;
  std::vector<float> scores(kRows * kColumns);
  std::vector<float> ones(kColumns, 1);
  std::vector<float> sums(kRows);
  std::iota(scores.begin(), scores.end(), 0.0F);
  const TensorView x = view_of(scores, {kRows, kColumns});
  softmax(x, x);
  const CheckReport report =
      matmul.check({x, view_of(ones, {kColumns, 1}), view_of(sums, {kRows, 1})});
  std::cout << report.summary() << "\n";
  return std::all_of(sums.begin(), sums.end(), [](float sum) { return std::abs(sum - 1) < 1e-6; });
}

bool compute_a_transducer_loss() {
  // 3 frames, 2 labels and 5 equally likely classes: each of the 6 paths takes 5 steps.
  std::vector<float> logits(size_t{3} * 3 * 5);
  std::vector<float> gradient(logits.size());
  std::vector<float> cost(1);
  const std::vector<int64_t> labels = {1, 2};
  const std::vector<int64_t> frames = {3};
  const std::vector<int64_t> label_count = {2};
  ops::transducer_loss({view_of(logits, {1, 3, 3, 5}), view_of(labels, {1, 2}),
                        view_of(frames, {1}), view_of(label_count, {1})},
                       view_of(cost, {1}), view_of(gradient, {1, 3, 3, 5}));
  std::cout << "RNN-T cost " << cost[0] << "\n";
  return std::abs(cost[0] - (5 * std::log(5) - std::log(6))) < 1e-5;
}

bool search_for_a_schedule() {
  const pipeline::Costs costs = {.forward = 1.0, .backward_input = 1.0, .backward_weight = 1.0};
  const pipeline::Report found = simulate(pipeline::search(4, 8, costs, {.memory = 4.0}), costs);
  const pipeline::Report usual = simulate(pipeline::build("1f1b", 4, 8), costs);
  std::cout << found.timeline() << "\na step takes " << found.makespan << ", where 1f1b takes "
            << usual.makespan << "\n";
  return found.makespan < usual.makespan;
}

}  // namespace

int main() {
  try {
    return define_and_check_kernels() && compute_a_transducer_loss() && search_for_a_schedule() ? 0
                                                                                                : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
