#pragma once

// The fused head: the logits of a block of rows are computed, scored, overwritten with their
// gradient and multiplied back, all in one pass. `Executor` is as in ops/executor.h.

#include <limits>

#include "ops/blocked_linear.h"
#include "ops/cross_entropy/kernels.h"
#include "tilewright/cross_entropy.h"

namespace tilewright::ops::cross_entropy {

void check_options(const CrossEntropyOptions& options, int64_t classes);

/// The error for a `target` that is no class. `row` is its place in the flattened targets.
ArgumentError bad_target(int64_t row, int64_t target, int64_t classes, int64_t ignore_index);

/// As CrossEntropyBatch. The weight may be padded as BlockedLinear allows.
template <class Array>
struct Head {
  Array input, weight;
  std::optional<Array> bias;
  Targets<Array> targets;
  int64_t classes;
  DType product_type;
};

/// As CrossEntropyGradients.
template <class Array>
struct Gradients {
  std::optional<Array> input, weight, bias, upstream;
};

/// Blocks of nearly equal size, since each costs a pass over the weight.
template <class Executor, class Array>
BlockFormat block_format(const Executor& executor, const Head<Array>& head, int64_t rows,
                         std::optional<int64_t> workspace) {
  // A CPU's BLAS multiplies 256 rows at full speed only if they are its result's short, inner axis.
  const bool is_transposed = !executor.on_gpu();
  const int64_t width = executor.size(head.weight, 0) + executor.size(head.weight, 1);
  const int64_t most = rows_per_block(executor, workspace, width * size_of(head.product_type),
                                      is_transposed ? 256 : 1024, "row");
  const int64_t blocks = (rows + most - 1) / most;
  const int64_t even = (rows + blocks - 1) / blocks;
  return {head.product_type, std::min(most, (even + 15) / 16 * 16), is_transposed};
}

/// Writes `loss`, and adds to the gradients that are given. A GPU is waited for once.
template <class Executor, class Array = typename Executor::Array>
void run(Executor& executor, const Head<Array>& head, const CrossEntropyOptions& options,
         const Array& loss, const Gradients<Array>& gradients) {
  check_options(options, head.classes);
  const int64_t batch = executor.size(head.input, 0);
  const DType real = arithmetic_type(head.product_type);
  const bool is_mean = options.reduction == Reduction::Mean;
  const bool is_reduced = options.reduction != Reduction::None;

  const Array rows = executor.empty(DType::Int64, {batch});
  const Array summary = executor.empty(DType::Int64, {3});
  const Array divisors = executor.empty(DType::Float64, {2});
  executor.launch(select_rows(), head.targets, head.classes, options.ignore_index, int64_t{is_mean},
                  rows, summary, divisors);
  const std::vector<int64_t> found = executor.to_values(summary);
  const int64_t count = found[0];
  if (found[1] < batch) throw bad_target(found[1], found[2], head.classes, options.ignore_index);
  const BlockFormat format =
      block_format(executor, head, std::max<int64_t>(count, 1), options.workspace);

  const Chunking chunking = format.is_transposed ? Chunking{256, 128} : Chunking{2, 4096};
  const int64_t chunks = (head.classes + chunking.chunk - 1) / chunking.chunk;
  const Array partials = executor.empty(real, {kPartials, chunks, format.rows});
  const Array terms = executor.empty(real, {kTerms, format.rows});
  const Array losses = is_reduced ? executor.empty(real, {batch}) : loss;
  executor.launch(clear(), losses);
  const Objective<Array, double> objective = {divisors, options.label_smoothing, options.z_loss};

  const BlockedLinear<Executor> linear(executor, head.weight, head.classes, format);
  linear.for_each_block(count, [&](const auto& block) {
    const KeptRows<Array, int64_t> kept = {rows, block.first_row};
    const Logits<Array, double> logits = {executor.narrow(block.output, 1, head.classes), head.bias,
                                          options.logit_scale, options.softcap.value_or(0)};
    executor.launch(gather_rows(), kept, head.input, block.input);
    linear.forward(block);
    executor.launch(score(), kept, head.targets, logits, objective, chunking, gradients.upstream,
                    partials, terms, losses);
    if (!gradients.input && !gradients.weight && !gradients.bias) return;
    executor.launch(differentiate(), kept, head.targets, logits, objective, chunking, terms);
    linear.add_parameter_gradients(block, gradients.weight, gradients.bias);
    if (!gradients.input) return;
    linear.write_input_gradient(block);
    executor.launch(scatter_rows(), kept, block.input, gradients.input);
  });
  // The mean of no rows is NaN, as in PyTorch.
  const double start = is_mean && count == 0 ? std::numeric_limits<double>::quiet_NaN() : 0;
  if (is_reduced) executor.launch(total(), losses, start, loss);
}

}  // namespace tilewright::ops::cross_entropy
