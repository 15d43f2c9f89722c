#pragma once

// The allocations and launches of the transducer losses, for C++ and for PyTorch. kernels.h
// describes the tensors, and ops/executor.h the `Executor`.

#include <array>

#include "ops/transducer/kernels.h"
#include "support/text.h"

namespace tilewright::ops::transducer {

/// What forward saves for backward: sizes, labels, normalisers, weights and alpha. The sizes may be
/// symbolic, since torch.compile calls this too. `widest` is the size of a window, or else the
/// columns. `durations` and `big_blanks` are counts.
template <class Executor, class Size = typename Executor::Size>
auto allocate_lattice(Executor& executor, const std::array<Size, 3>& cells, const Size& widest,
                      DType real, int64_t durations, int64_t big_blanks, bool fused_log_softmax) {
  const auto& [samples, frames, columns] = cells;
  const int64_t arcs = durations > 0 ? 2 * durations : 2 + big_blanks;
  const int64_t softmaxes = fused_log_softmax ? 1 + (durations > 0) : 0;
  return std::array{executor.empty(DType::Int32, {samples, 2}),
                    executor.empty(DType::Int32, {samples, columns}),
                    executor.empty(real, {samples, 2 * softmaxes, frames, widest}),
                    executor.empty(real, {samples, arcs, frames + 1, columns + 2}),
                    executor.empty(DType::Float64, {samples, frames + 1, columns + 2})};
}

/// Launches a kernel that checks samples. `caller` is the public function that its error names.
void launch_check(auto& executor, const std::string& caller, const Kernel& kernel,
                  const auto&... arguments) {
  try {
    executor.launch(kernel, arguments...);
  } catch (const ArgumentError& error) {
    // The lines after the first describe the kernel's launch, which means nothing to the user. On
    // a GPU the error comes from an earlier call, so it must not be blamed on this one.
    const std::string_view text = error.what();
    if (executor.on_gpu() || !text.starts_with("sample ")) throw;
    throw ArgumentError(cat(text.substr(0, text.find('\n')), "\nin a call of ", caller));
  }
}

/// Runs the kernels on one batch of lattices.
template <class Executor>
class LatticeDriver {
 public:
  using Array = typename Executor::Array;
  using MaybeArray = std::optional<Array>;
  using Position = BlockPosition<Array, int64_t>;
  using Transcripts = std::array<Array, 3>;  ///< targets, logit_lengths and target_lengths
  using Runs = std::pair<Array, Array>;      ///< firsts and offsets
  using Backward = std::pair<Array, Array>;  ///< posteriors and scales

  /// `saved` is from `allocate_lattice`. Logits past the first `classes` are ignored. `caller` is
  /// the public function that a sample's error names. Samples describes the last two.
  LatticeDriver(Executor executor, std::string caller, TransducerOptions options, int64_t classes,
                const std::array<Array, 5>& saved, MaybeArray ranges = {}, MaybeArray boundary = {})
      : executor(std::move(executor)),
        classes(classes),
        widest(this->executor.size(saved[2], 3)),
        caller_(std::move(caller)),
        options_(std::move(options)),
        blank_(checked_blank(options_, classes)),
        sizes_(saved[0]),
        labels_(saved[1]),
        normalisers_(options_.fused_log_softmax ? MaybeArray(saved[2]) : std::nullopt),
        weights_(saved[3]),
        alpha_(saved[4]),
        frames_(this->executor.size(saved[2], 2)),
        durations_(table(options_.durations)),
        big_blanks_(table(options_.big_blank_durations)),
        ranges_(std::move(ranges)),
        boundary_(std::move(boundary)) {}

  /// The whole forward pass from (B, T, S, classes) logits. The results are `finish`'s.
  void forward(const Array& logits, const Transcripts& transcripts, const Array& scores,
               const MaybeArray& frames) {
    with_samples(transcripts, [&] {
      executor.launch(score(), executor.narrow(logits, 3, classes), sizes_, labels_, durations_,
                      big_blanks_, ranges_, blank_, options_.sigma, options_.delay_penalty,
                      normalisers_, weights_);
      finish(scores, frames);
    });
  }

  /// Checks and loads the samples for the launches of `body`, without waiting for a GPU.
  void with_samples(const Transcripts& transcripts, const auto& body) {
    // A GPU reports a bad sample at some later launch, which it cancels. So the check goes last.
    if (!executor.on_gpu()) check_samples(transcripts, false);
    load(transcripts);
    body();
    if (executor.on_gpu()) check_samples(transcripts, false);
  }

  /// The whole backward pass, which writes the logits' `gradient`.
  void backward(const Array& logits, const Array& grad_costs, const Array& gradient) {
    const auto [posteriors, scales] = begin_backward(grad_costs);
    executor.launch(transducer::gradient(), executor.narrow(logits, 3, classes), sizes_, labels_,
                    durations_, big_blanks_, ranges_, blank_, normalisers_, posteriors, scales,
                    options_.fastemit_lambda, options_.clamp,
                    executor.narrow(gradient, 3, classes));
  }

  // For logits that come in blocks, forward is `begin_blocks`, `forward_block` for each block, and
  // `finish`. Backward is `begin_backward`, and `backward_block` for each block.

  /// Checks the samples, and returns the runs of all cells that need logits.
  Runs begin_blocks(const Transcripts& transcripts) {
    check_samples(transcripts, true);
    load(transcripts);
    return runs(weights_, {}, 0);
  }

  void forward_block(const Position& position, const Array& logits, const Array& bias) {
    executor.launch(score_block(), position, block_of(logits, bias), options_.sigma,
                    options_.delay_penalty, normalisers_, weights_);
  }

  /// Writes the costs to `scores` or, given `frames`, the best paths and their log-probabilities.
  void finish(const Array& scores, const MaybeArray& frames) {
    if (frames) return sweep(align(), alpha_, *frames, scores);
    sweep(sweep_forward(), options_.fastemit_lambda, alpha_, scores);
  }

  Backward begin_backward(const MaybeArray& grad_costs) {
    const Array posteriors = executor.empty_like(weights_);
    const Array scales = executor.empty(executor.dtype(weights_), {executor.size(weights_, 0)});
    sweep(sweep_backward(), alpha_, grad_costs, executor.empty_like(alpha_), posteriors, scales);
    return {posteriors, scales};
  }

  /// Overwrites a block of logits with their gradient.
  void backward_block(const Position& position, const Array& logits, const Array& bias,
                      const Backward& backward) {
    executor.launch(gradient_block(), position, block_of(logits, bias), normalisers_,
                    backward.first, backward.second, options_.fastemit_lambda, options_.clamp);
  }

  /// With `scales`, a run omits the cells at its ends whose posterior is under `skip_below`.
  Runs runs(const Array& posteriors, const MaybeArray& scales, double skip_below) {
    const Array firsts = executor.empty(DType::Int64, {executor.size(sizes_, 0) * frames_});
    const Array lengths = executor.empty_like(firsts);
    executor.launch(choose_runs(), sizes_, durations_, big_blanks_, ranges_, posteriors, scales,
                    skip_below, firsts, lengths);
    return {firsts, executor.prefix_sums(lengths)};
  }

  Executor executor;
  const int64_t classes;
  const int64_t widest;  ///< The most cells of a frame that need logits.

 private:
  void load(const Transcripts& transcripts) {
    executor.launch(load_samples(), samples_of(transcripts), sizes_, labels_);
    if (ranges_) executor.launch(forbid_arcs(), weights_);
  }

  MaybeArray table(const std::vector<int64_t>& values) {
    return values.empty() ? MaybeArray() : executor.from_values(values);
  }

  Samples<Array, int64_t> samples_of(const Transcripts& transcripts) const {
    const int64_t columns = executor.size(labels_, 1);
    const int64_t tokens = classes - std::ssize(options_.durations);
    const int64_t big_blanks = std::ssize(options_.big_blank_durations);
    const auto& [targets, logit_lengths, target_lengths] = transcripts;
    return {targets, logit_lengths, target_lengths, ranges_, boundary_,
            frames_, columns,       tokens,         blank_,  big_blanks};
  }

  BlockLogits<Array, int64_t> block_of(const Array& logits, const Array& bias) const {
    return {executor.narrow(logits, 1, classes),
            bias,
            sizes_,
            labels_,
            durations_,
            big_blanks_,
            ranges_,
            blank_};
  }

  void sweep(const Kernel& kernel, const auto&... arguments) {
    executor.launch(kernel, weights_, sizes_, durations_, big_blanks_, arguments...);
  }

  void check_samples(const Transcripts& transcripts, bool joint) {
    launch_check(executor, caller_, refuse_bad_samples(), samples_of(transcripts), joint);
  }

  std::string caller_;
  TransducerOptions options_;
  int64_t blank_;
  Array sizes_, labels_;
  MaybeArray normalisers_;
  Array weights_, alpha_;
  int64_t frames_;
  MaybeArray durations_, big_blanks_, ranges_, boundary_;
};

}  // namespace tilewright::ops::transducer
