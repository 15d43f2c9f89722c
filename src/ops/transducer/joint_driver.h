#pragma once

// The fused joint: the logits of a block of cells are computed, used and then overwritten.

#include "ops/blocked_linear.h"
#include "ops/transducer/lattice_driver.h"

namespace tilewright::ops::transducer {

template <class Executor>
class JointDriver {
 public:
  using Driver = LatticeDriver<Executor>;
  using Array = typename Driver::Array;
  using MaybeArray = typename Driver::MaybeArray;

  /// The matrix products have the type of `weight`, which may be padded as BlockedLinear allows.
  JointDriver(Driver& lattice, HiddenLayer<Array, int64_t, double> hidden, Array weight, Array bias,
              std::optional<int64_t> workspace)
      : lattice_(lattice),
        hidden_(std::move(hidden)),
        linear_(lattice.executor, std::move(weight), lattice.classes, workspace),
        bias_(std::move(bias)) {}

  /// The results are those of LatticeDriver::finish.
  void forward(const typename Driver::Transcripts& transcripts, const Array& scores,
               const MaybeArray& frames) {
    for_each_block(lattice_.begin_blocks(transcripts), [&](auto& position, auto& block) {
      lattice_.forward_block(position, block.output, bias_);
    });
    lattice_.finish(scores, frames);
  }

  /// Adds to the gradients that are given. The encoder's and the predictor's come together.
  void backward(const Array& grad_costs, double skip_below, const MaybeArray& grad_encoder,
                const MaybeArray& grad_predictor, const MaybeArray& grad_weight,
                const MaybeArray& grad_bias) {
    const auto backward = lattice_.begin_backward(grad_costs);
    const auto& [posteriors, scales] = backward;
    for_each_block(lattice_.runs(posteriors, scales, skip_below), [&](auto& position, auto& block) {
      lattice_.backward_block(position, block.output, bias_, backward);
      linear_.add_parameter_gradients(block, grad_weight, grad_bias);
      if (!grad_encoder) return;
      linear_.write_input_gradient(block);
      lattice_.executor.launch(activate_backward(), position, hidden_, lattice_.widest, block.input,
                               grad_encoder, grad_predictor);
    });
  }

 private:
  /// Computes the hidden values and the logits of each block of `runs`, and then calls `body`.
  void for_each_block(const typename Driver::Runs& runs, const auto& body) {
    const std::vector<int64_t> offsets = lattice_.executor.to_values(runs.second);
    const auto begin = offsets.begin();
    linear_.for_each_block(offsets.back(), [&](const auto& block) {
      const int64_t first = std::upper_bound(begin, offsets.end(), block.first_row) - begin - 1;
      const int64_t stop = std::lower_bound(begin, offsets.end(), block.stop_row) - begin;
      const typename Driver::Position position = {runs.first, runs.second, block.first_row, first,
                                                  stop};
      lattice_.executor.launch(activate(), position, hidden_, lattice_.widest, block.input);
      linear_.forward(block);
      body(position, block);
    });
  }

  Driver& lattice_;
  HiddenLayer<Array, int64_t, double> hidden_;
  BlockedLinear<Executor> linear_;
  Array bias_;
};

/// A block's first row, and its half-open intervals of frames and of columns. Both are numbered
/// through the whole padded batch.
using Rectangle = std::tuple<int64_t, std::pair<int64_t, int64_t>, std::pair<int64_t, int64_t>>;

/// Blocks of at most `rows` cells, for a caller that computes hidden values by broadcasting. Each
/// is whole frames of one sample, or a part of one frame. An empty batch gives one empty block.
std::vector<Rectangle> rectangular_blocks(const std::vector<int64_t>& logit_lengths,
                                          const std::vector<int64_t>& target_lengths,
                                          int64_t frames, int64_t columns, int64_t rows);

}  // namespace tilewright::ops::transducer
