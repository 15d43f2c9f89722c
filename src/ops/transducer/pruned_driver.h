#pragma once

// The allocations and launches of the simple loss. pruned_kernels.h describes the tensors.

#include "ops/transducer/lattice_driver.h"
#include "ops/transducer/pruned_kernels.h"

namespace tilewright::ops::transducer {

/// What forward saves besides `px` and `py`: sizes, labels, am_rows, lm_rows, unigram and
/// log_totals. `shape` is (B, T, U + 1, V), and may be symbolic.
template <class Executor, class Size = typename Executor::Size>
auto allocate_simple(Executor& executor, const std::array<Size, 4>& shape, DType real) {
  const auto& [samples, frames, columns, classes] = shape;
  return std::array{executor.empty(DType::Int32, {samples, 2}),
                    executor.empty(DType::Int32, {samples, columns}),
                    executor.empty(real, {samples, 2, frames}),
                    executor.empty(real, {samples, 2, columns}),
                    executor.empty(real, {classes}),
                    executor.empty(real, {samples, columns, frames})};
}

/// Forward runs both sweeps, since the windows need the posteriors. So the lattice is not saved.
template <class Executor>
class SimpleDriver {
 public:
  using Driver = LatticeDriver<Executor>;
  using Array = typename Driver::Array;
  using MaybeArray = typename Driver::MaybeArray;
  using Pair = std::pair<Array, Array>;

  /// `logits` is am and lm, `occupancies` is px and py, and `saved` is from `allocate_simple`.
  SimpleDriver(Executor executor, TransducerOptions options, const Pair& logits,
               double lm_only_scale, double am_only_scale, Pair occupancies,
               const std::array<Array, 6>& saved)
      : executor_(std::move(executor)),
        options_(std::move(options)),
        classes_(executor_.size(logits.first, 2)),
        joint_{logits.first,
               logits.second,
               saved[2],
               saved[3],
               am_only_scale == 0 ? MaybeArray() : saved[4],
               lm_only_scale,
               am_only_scale,
               saved[0],
               saved[1],
               checked_blank(options_, classes_)},
        log_totals_(saved[5]),
        occupancies_(std::move(occupancies)) {}

  void forward(const std::string& caller, const typename Driver::Transcripts& transcripts,
               const Array& boundary, const Array& costs) {
    const auto size = [&](int axis) { return executor_.size(log_totals_, axis); };
    auto arrays = allocate_lattice(executor_, {size(0), size(2), size(1)}, {size(1)},
                                   executor_.dtype(log_totals_), 0, 0, false);
    arrays[0] = joint_.sizes;
    arrays[1] = joint_.labels;
    const Array& weights = arrays[3];
    Driver lattice(executor_, caller, options_, classes_, arrays, {}, boundary);
    lattice.with_samples(transcripts, [&] {
      executor_.launch(normalise_rows(), joint_.lm, MaybeArray(), joint_.lm_rows);
      if (joint_.unigram)
        executor_.launch(sum_unigram(), joint_.lm, joint_.lm_rows, joint_.unigram);
      executor_.launch(normalise_rows(), joint_.am, joint_.unigram, joint_.am_rows);
      executor_.launch(score_simple(), joint_, options_.delay_penalty, log_totals_, weights);
      lattice.finish(costs, {});
      const auto [posteriors, scales] = lattice.begin_backward({});
      executor_.launch(copy_occupancies(), joint_.sizes, posteriors, scales, occupancies_.first,
                       occupancies_.second);
    });
  }

  void backward(const Array& grad_costs, const Array& grad_am, const Array& grad_lm) {
    const auto write = [&](bool of_am, const Array& gradient, const MaybeArray& grad_unigram) {
      executor_.launch(gradient_simple(), joint_, log_totals_, occupancies_.first,
                       occupancies_.second, grad_costs, of_am, gradient, grad_unigram);
    };
    write(false, grad_lm, {});
    if (!joint_.unigram) return write(true, grad_am, {});
    const Array grad_unigram = executor_.empty_like(*joint_.unigram);
    write(true, grad_am, grad_unigram);
    executor_.launch(gradient_unigram(), joint_.lm, joint_.lm_rows, joint_.unigram, grad_unigram,
                     grad_lm);
  }

 private:
  Executor executor_;
  TransducerOptions options_;
  int64_t classes_;
  SimpleJoint<Array, int64_t, double> joint_;
  Array log_totals_;
  Pair occupancies_;
};

}  // namespace tilewright::ops::transducer
