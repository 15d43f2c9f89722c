#pragma once

// A linear layer whose output is too large to store, computed a block of rows at a time. The driver
// that uses it fills each block's input and consumes its output. `Executor` is as in executor.h.

#include <algorithm>
#include <optional>

#include "support/text.h"
#include "tilewright/dtype.h"
#include "tilewright/error.h"

namespace tilewright::ops {

/// How many rows of `row_bytes` make a block in a `workspace` of that many bytes, or by default.
template <class Executor>
int64_t rows_per_block(const Executor& executor, std::optional<int64_t> workspace,
                       int64_t row_bytes) {
  // A CPU's blocks should stay in its cache, and a GPU's should take far longer than a launch.
  constexpr int64_t kBytesPerThread = 2 << 20;
  constexpr int64_t kBytesOnGpu = 512 << 20;
  constexpr int64_t kFewestRows = 1024;  // with fewer, reading a wide weight takes most of the time
  if (!workspace) {
    const int64_t bytes = executor.on_gpu() ? kBytesOnGpu : kBytesPerThread * executor.threads();
    return std::max(bytes / row_bytes, kFewestRows);
  }
  if (*workspace >= row_bytes) return *workspace / row_bytes;
  throw ArgumentError(cat("workspace is ", *workspace, " bytes, but one cell needs ", row_bytes));
}

template <class Executor>
class BlockedLinear {
 public:
  using Array = typename Executor::Array;

  /// Consecutive rows of the layer's input and output, in the type of the weight.
  struct RowBlock {
    int64_t first_row;
    int64_t stop_row;
    Array input;
    Array output;
  };

  /// `weight` is (outputs, inputs). It may end in extra rows of zeros, which pad the output.
  BlockedLinear(Executor& executor, Array weight, int64_t outputs, std::optional<int64_t> workspace)
      : executor_(executor), weight_(std::move(weight)), outputs_(outputs) {
    const int64_t row_width = executor.size(weight_, 0) + executor.size(weight_, 1);
    block_rows_ = rows_per_block(executor, workspace, row_width * size_of(executor.dtype(weight_)));
  }

  /// Calls `body` with each block of `rows` rows, in order. All blocks share one allocation.
  template <class Body>
  void for_each_block(int64_t rows, const Body& body) const {
    const auto matrix = [&](int64_t width) {
      return executor_.empty(executor_.dtype(weight_), {std::min(block_rows_, rows), width});
    };
    const Array input = matrix(executor_.size(weight_, 1));
    const Array output = matrix(executor_.size(weight_, 0));
    for (int64_t row = 0; row < rows; row += block_rows_) {
      const int64_t count = std::min(block_rows_, rows - row);
      body(RowBlock{row, row + count, executor_.narrow(input, 0, count),
                    executor_.narrow(output, 0, count)});
    }
  }

  /// Computes a block's output, without the bias, from its input.
  void forward(const RowBlock& block) const {
    executor_.multiply(block.input, executor_.transposed(weight_), block.output, false);
  }

  /// Adds to the gradients that are given, once the block's output holds its own gradient.
  void add_parameter_gradients(const RowBlock& block, const std::optional<Array>& weight,
                               const std::optional<Array>& bias) const {
    const Array gradient = executor_.narrow(block.output, 1, outputs_);
    if (bias) executor_.add_rows(gradient, executor_.narrow(*bias, 0, outputs_));
    if (!weight) return;
    executor_.multiply(executor_.transposed(gradient), block.input,
                       executor_.narrow(*weight, 0, outputs_), true);
  }

  /// Overwrites a block's input with its gradient, once the block's output holds its own gradient.
  void write_input_gradient(const RowBlock& block) const {
    executor_.multiply(block.output, weight_, block.input, false);
  }

 private:
  Executor& executor_;
  Array weight_;
  int64_t outputs_;
  int64_t block_rows_;
};

}  // namespace tilewright::ops
