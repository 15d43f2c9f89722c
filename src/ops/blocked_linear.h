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
/// With fewer than `fewest_rows`, reading a wide weight would take much of the time.
template <class Executor>
int64_t rows_per_block(const Executor& executor, std::optional<int64_t> workspace,
                       int64_t row_bytes, int64_t fewest_rows = 1024, const char* row = "cell") {
  // A CPU's blocks should stay in its cache, and a GPU's should take far longer than a launch.
  constexpr int64_t kBytesPerThread = 2 << 20;
  constexpr int64_t kBytesOnGpu = 512 << 20;
  if (!workspace) {
    const int64_t bytes = executor.on_gpu() ? kBytesOnGpu : kBytesPerThread * executor.threads();
    return std::max(bytes / row_bytes, fewest_rows);
  }
  if (*workspace >= row_bytes) return *workspace / row_bytes;
  throw ArgumentError(
      cat("workspace is ", *workspace, " bytes, but one ", row, " needs ", row_bytes));
}

struct BlockFormat {
  DType dtype;  ///< Of the products. The executor converts a weight of another type.
  int64_t rows;
  bool is_transposed = false;  ///< Whether a block's matrices are stored by columns.
};

template <class Executor>
class BlockedLinear {
 public:
  using Array = typename Executor::Array;

  /// Consecutive rows of the layer's input and output, in the type of the products.
  struct RowBlock {
    int64_t first_row;
    int64_t stop_row;
    Array input;
    Array output;
  };

  /// `weight` is (outputs, inputs). It may end in extra rows of zeros, which pad the output.
  BlockedLinear(Executor& executor, Array weight, int64_t outputs, BlockFormat format)
      : executor_(executor), weight_(std::move(weight)), outputs_(outputs), format_(format) {}

  /// With products in the type of the weight, and blocks that fit `workspace`.
  BlockedLinear(Executor& executor, const Array& weight, int64_t outputs,
                std::optional<int64_t> workspace)
      : BlockedLinear(executor, weight, outputs, BlockFormat{executor.dtype(weight), 0}) {
    const int64_t row_width = executor.size(weight_, 0) + executor.size(weight_, 1);
    format_.rows = rows_per_block(executor, workspace, row_width * size_of(format_.dtype));
  }

  /// Calls `body` with each block of `rows` rows, in order. All blocks share one allocation.
  template <class Body>
  void for_each_block(int64_t rows, const Body& body) const {
    const auto matrix = [&](int64_t width) {
      const int64_t height = std::min(format_.rows, rows);
      if (!format_.is_transposed) return executor_.empty(format_.dtype, {height, width});
      return executor_.transposed(executor_.empty(format_.dtype, {width, height}));
    };
    const Array input = matrix(executor_.size(weight_, 1));
    const Array output = matrix(executor_.size(weight_, 0));
    for (int64_t row = 0; row < rows; row += format_.rows) {
      const int64_t count = std::min(format_.rows, rows - row);
      body(RowBlock{row, row + count, executor_.narrow(input, 0, count),
                    executor_.narrow(output, 0, count)});
    }
  }

  /// Computes a block's output, without the bias, from its input.
  void forward(const RowBlock& block) const {
    write_product(block.input, executor_.transposed(weight_), block.output);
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
    write_product(block.output, weight_, block.input);
  }

 private:
  /// Sets `c`, which is a block's input or output, to `a b`. A BLAS writes its result by rows.
  void write_product(const Array& a, const Array& b, const Array& c) const {
    if (!format_.is_transposed) return executor_.multiply(a, b, c, false);
    executor_.multiply(executor_.transposed(b), executor_.transposed(a), executor_.transposed(c),
                       false);
  }

  Executor& executor_;
  Array weight_;
  int64_t outputs_;
  BlockFormat format_;
};

}  // namespace tilewright::ops
