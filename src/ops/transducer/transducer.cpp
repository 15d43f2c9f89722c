// The public functions. python/tilewright/ops/_transducer launches the same kernels for PyTorch.

#include "tilewright/transducer.h"

#include <algorithm>
#include <cstddef>
#include <memory>

#include "ops/transducer/kernels.h"
#include "support/text.h"

namespace tilewright::ops {
namespace {

using Sizes = std::vector<int64_t>;

constexpr int64_t kAnySize = -1;

Sizes shape_of(const TensorView& view) {
  return {view.shape, view.shape + std::clamp(view.rank, 0, kMaxRank)};
}

void expect(const char* name, const TensorView& view, const Sizes& shape, bool floats) {
  const Sizes given = shape_of(view);
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted == kAnySize || size == wanted;
  };
  if (std::equal(given.begin(), given.end(), shape.begin(), shape.end(), fits) &&
      (floats ? is_float(view.dtype) : is_integer(view.dtype))) {
    return;
  }
  const auto text = [](int64_t size) { return size == kAnySize ? "any" : cat(size); };
  throw ArgumentError(cat(name, " is ", name_of(view.dtype), " ", tuple_text(given),
                          ", but must be ", floats ? "floats" : "integers", " of shape (",
                          join(shape, ", ", text), ")"));
}

Argument table(const Sizes& durations) {
  if (durations.empty()) return {};
  return TensorView::dense(durations.data(), DType::Int64, {std::ssize(durations)});
}

/// A checked batch whose arcs have their weights. It owns the memory that the kernels hand on.
class Scored {
 public:
  Scored(const TransducerBatch& batch, const TransducerOptions& options)
      : durations(table(options.durations)), big_blanks(table(options.big_blank_durations)) {
    expect("logits", batch.logits, Sizes(4, kAnySize), true);
    const auto [samples, frames, columns, classes] =
        std::to_array({batch.logits.shape[0], batch.logits.shape[1], batch.logits.shape[2],
                       batch.logits.shape[3]});
    expect("targets", batch.targets, {samples, kAnySize}, false);
    expect("logit_lengths", batch.logit_lengths, {samples}, false);
    expect("target_lengths", batch.target_lengths, {samples}, false);
    blank = transducer::checked_blank(options, classes);
    const int64_t tokens = classes - std::ssize(options.durations);
    const int64_t big = std::ssize(options.big_blank_durations);
    transducer::refuse_bad_samples()(batch.targets, batch.logit_lengths, batch.target_lengths,
                                     frames, columns, tokens, blank, big, false);

    const DType real = arithmetic_type(batch.logits.dtype);
    const int64_t arcs = transducer::arc_count(classes - tokens, big);
    sizes = allocate(DType::Int32, {samples, 2});
    labels = allocate(DType::Int32, {samples, columns});
    if (options.fused_log_softmax)
      normalisers = allocate(real, {samples, tokens < classes ? 4 : 2, frames, columns});
    weights = allocate(real, {samples, arcs, frames + 1, columns + 2});
    alpha = allocate(DType::Float64, {samples, frames + 1, columns + 2});
    transducer::screen()(batch.targets, batch.logit_lengths, batch.target_lengths, frames, columns,
                         tokens, blank, big, sizes, labels);
    transducer::score()(batch.logits, sizes, labels, durations, big_blanks, blank, options.sigma,
                        normalisers, weights);
  }

  TensorView allocate(DType dtype, const Sizes& shape) {
    TensorView view = TensorView::dense(static_cast<void*>(nullptr), dtype, shape);
    view.data = memory_.emplace_back(new std::byte[view.size() * size_of(dtype)]).get();
    return view;
  }

  int64_t blank;
  Argument durations, big_blanks, normalisers;
  TensorView sizes, labels, weights, alpha;

 private:
  std::vector<std::unique_ptr<std::byte[]>> memory_;
};

}  // namespace

void transducer_loss(const TransducerBatch& batch, const TensorView& costs,
                     const std::optional<TensorView>& gradient, const TransducerOptions& options) {
  Scored scored(batch, options);
  const int64_t samples = batch.logits.shape[0];
  expect("costs", costs, {samples}, true);
  if (gradient) expect("gradient", *gradient, shape_of(batch.logits), true);
  transducer::sweep_forward()(scored.weights, scored.sizes, scored.durations, scored.big_blanks,
                              options.fastemit_lambda, scored.alpha, costs);
  if (!gradient) return;

  const std::vector<float> ones(samples, 1);
  const TensorView beta = scored.allocate(DType::Float64, shape_of(scored.alpha));
  const TensorView flows = scored.allocate(scored.weights.dtype, shape_of(scored.weights));
  const TensorView scales = scored.allocate(scored.weights.dtype, {samples});
  transducer::sweep_backward()(
      scored.weights, scored.sizes, scored.durations, scored.big_blanks, scored.alpha,
      TensorView::dense(ones.data(), DType::Float32, {samples}), beta, flows, scales);
  transducer::gradient()(batch.logits, scored.sizes, scored.labels, scored.durations,
                         scored.big_blanks, scored.blank, scored.normalisers, flows, scales,
                         options.fastemit_lambda, options.clamp, *gradient);
}

void transducer_align(const TransducerBatch& batch, const TensorView& frames,
                      const TensorView& scores, const TransducerOptions& options) {
  const Scored scored(batch, options);
  expect("frames", frames, shape_of(batch.targets), false);
  if (size_of(frames.dtype) < 4)
    throw ArgumentError(cat("frames is ", name_of(frames.dtype), ", but must be int32 or int64"));
  expect("scores", scores, {batch.logits.shape[0]}, true);
  transducer::align()(scored.weights, scored.sizes, scored.durations, scored.big_blanks,
                      scored.alpha, frames, scores);
}

}  // namespace tilewright::ops
