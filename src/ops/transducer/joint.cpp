// The kernels on either side of the joint's matrix products.

#include "ops/transducer/cells.h"
#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int kCellsPerSum = 32;

/// Some cells of one frame, and their rows in a block.
struct Run {
  Tile sample;
  Tile t;
  Span u;
  Span rows;
};

/// The rows from `first_row` on, which belong to the frames from `first_frame` to `stop_frame`.
/// Frames are numbered through the whole padded batch.
struct Block {
  Tensor firsts;
  Tensor offsets;
  Tile first_row;
  Tile first_frame;
  Tile stop_frame;
  Tensor matrix;

  /// The columns of a frame that are in this block, and the number to add to one for its row.
  std::pair<Span, Tile> run_of(const Tile& frame) const {
    const Tile first = firsts(frame);
    const Tile row = offsets(frame) - first_row;
    const Span rows(maximum(row, 0), minimum(offsets(frame + 1) - first_row, matrix.shape(0)));
    return {rows + (first - row), row - first};
  }

  /// A parallel loop over the block, for a batch padded to `frames` by `columns` cells.
  void for_each_run(const Tile& frames, const Tile& columns,
                    const std::function<void(const Run&)>& body) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      tiles({columns, cells_per_tile(matrix.shape(1))}, [&](Span part) {
        const Tile frame = first_frame + i;
        const auto [run, shift] = run_of(frame);
        when(part.start() >= run.size(), continue_loop);
        const Span u = head(part, run.size() - part.start()) + run.start();
        body({floor_divide(frame, frames), frame % frames, u, u + shift});
      });
    });
  }
};

/// dropout(activation(encoder + predictor)).
struct Hidden {
  Tensor encoder;
  Tensor predictor;
  Activation activation;
  Tile dropout;
  Tile seed;

  struct Values {
    Tile value;
    Tile slope;  ///< The compiler drops whichever a kernel does not use.
  };

  Values at(const Tile& sample, const Tile& t, const Span& u, const Span& units,
            DType dtype) const {
    const Tile x =
        encoder(sample, t, new_axis, units).to(dtype) + predictor(sample, u, units).to(dtype);
    const Values active = activated(x);
    if (!specialize(dropout > 0)) return active;
    const Tile cell = (sample * encoder.shape(1) + t) * predictor.shape(1) + u.index();
    const Tile index = cell(all, new_axis) * encoder.shape(2) + units.index()(new_axis, all);
    const Tile gain = where(random(seed, index) < dropout, 0, (1 / (1 - dropout)).to(dtype));
    return {active.value * gain, active.slope * gain};
  }

  Values activated(const Tile& x) const {
    if (activation == Activation::Relu) return {maximum(x, 0), where(x <= 0, 0, 1.0)};
    const Tile y = activation == Activation::Tanh ? tanh(x) : sigmoid(x);
    return {y, activation == Activation::Tanh ? 1 - y * y : y * (1 - y)};
  }
};

}  // namespace

const Kernel& choose_runs() {
  static const Kernel kernel(
      "joint_choose_runs",
      {"sizes", "durations", "flows", "scales", "skip_below", "firsts", "lengths"},
      [](Tensor sizes, MaybeTensor durations, Tensor flows, MaybeTensor scales, Tile skip_below,
         Tensor firsts, Tensor lengths) {
        const Tile frames = flows.shape(2) - 1;
        grid(flows.shape(0), [&](Tile sample) {
          grid(frames, [&](Tile t) {
            const Lattice lattice(sizes, sample, flows);
            Tile first = 0;
            Tile stop = lattice.width(t);
            if (scales) {
              const Span u = head(Span(0, flows.shape(3)), where((*scales)(sample) == 0, 0, stop));
              Tile occupancy = 0;
              for (const Arcs& arcs : topology_of(durations, {}))
                occupancy = occupancy + sum_of_arcs(load(flows, lattice.in_frame(arcs, t, u)));
              const Tile negligible = occupancy < skip_below;  // a NaN is not
              stop = maximum(max(where(negligible, 0, u.index() + 1)), 0);
              first = minimum(min(where(negligible, stop, u.index())), stop);
            }
            firsts(sample * frames + t) = first;
            lengths(sample * frames + t) = stop - first;
          });
        });
      });
  return kernel;
}

const Kernel& activate() {
  static const Kernel kernel(
      "joint_activate",
      {"firsts", "offsets", "first_row", "first_frame", "stop_frame", "encoder", "predictor",
       "activation", "dropout", "seed", "hidden"},
      [](Tensor firsts, Tensor offsets, Tile first_row, Tile first_frame, Tile stop_frame,
         Tensor encoder, Tensor predictor, Activation activation, Tile dropout, Tile seed,
         Tensor out) {
        const Block block = {firsts, offsets, first_row, first_frame, stop_frame, out};
        const Hidden hidden = {encoder, predictor, activation, dropout, seed};
        const Span units(0, encoder.shape(2));
        block.for_each_run(encoder.shape(1), predictor.shape(1), [&](const Run& run) {
          const DType dtype = arithmetic_type(out.dtype());
          store(out, {run.rows, units}, hidden.at(run.sample, run.t, run.u, units, dtype).value);
        });
      });
  return kernel;
}

const Kernel& score_block() {
  static const Kernel kernel(
      "joint_score",
      {"firsts", "offsets", "first_row", "first_frame", "stop_frame", "logits", "bias", "sizes",
       "labels", "durations", "blank", "sigma", "normalisers", "weights"},
      [](Tensor firsts, Tensor offsets, Tile first_row, Tile first_frame, Tile stop_frame,
         Tensor logits, Tensor bias, Tensor sizes, Tensor labels, MaybeTensor durations, Tile blank,
         Tile sigma, Tensor normalisers, Tensor weights) {
        const Block block = {firsts, offsets, first_row, first_frame, stop_frame, logits};
        const Cells::Layer layer = {labels, durations, {}, blank, normalisers, bias};
        block.for_each_run(normalisers.shape(2), normalisers.shape(3), [&](const Run& run) {
          const Lattice lattice(sizes, run.sample, weights);
          Cells(layer, lattice, run.t, run.u, {logits, {}, run.rows}).score(sigma, weights);
        });
      });
  return kernel;
}

const Kernel& gradient_block() {
  static const Kernel kernel(
      "joint_gradient",
      {"firsts", "offsets", "first_row", "first_frame", "stop_frame", "logits", "bias", "sizes",
       "labels", "durations", "blank", "normalisers", "flows", "scales", "fastemit_lambda",
       "clamp"},
      [](Tensor firsts, Tensor offsets, Tile first_row, Tile first_frame, Tile stop_frame,
         Tensor logits, Tensor bias, Tensor sizes, Tensor labels, MaybeTensor durations, Tile blank,
         Tensor normalisers, Tensor flows, Tensor scales, Tile fastemit_lambda, Tile bound) {
        const Block block = {firsts, offsets, first_row, first_frame, stop_frame, logits};
        const Cells::Layer layer = {labels, durations, {}, blank, normalisers, bias};
        block.for_each_run(normalisers.shape(2), normalisers.shape(3), [&](const Run& run) {
          const Rows rows = {logits, {}, run.rows};
          Cells(layer, Lattice(sizes, run.sample, flows), run.t, run.u, rows)
              .differentiate(flows, fastemit_lambda, bound, scales(run.sample), rows);
        });
      });
  return kernel;
}

// An iteration owns some hidden units of one sample, so both sums have a fixed order.
const Kernel& activate_backward() {
  static const Kernel kernel(
      "joint_activate_backward",
      {"firsts", "offsets", "first_row", "first_frame", "stop_frame", "encoder", "predictor",
       "activation", "dropout", "seed", "grad_hidden", "units_per_tile", "grad_encoder",
       "grad_predictor"},
      [](Tensor firsts, Tensor offsets, Tile first_row, Tile first_frame, Tile stop_frame,
         Tensor encoder, Tensor predictor, Activation activation, Tile dropout, Tile seed,
         Tensor grad_hidden, Tile units_per_tile, Tensor grad_encoder, Tensor grad_predictor) {
        const Block block = {firsts, offsets, first_row, first_frame, stop_frame, grad_hidden};
        const Hidden hidden = {encoder, predictor, activation, dropout, seed};
        const Tile frames = encoder.shape(1);
        const Tile first_sample = floor_divide(first_frame, frames);
        const auto add_frame = [&](const Tile& sample, const Tile& t, const Span& units) {
          const std::pair<Span, Tile> run = block.run_of(sample * frames + t);
          steps({run.first, kCellsPerSum}, [&](Span u) {
            const Tile slope = hidden.at(sample, t, u, units, grad_encoder.dtype()).slope;
            const Tile term = grad_hidden(u + run.second, units) * slope;
            const Tile total = sum(term, 0);
            grad_predictor(sample, u, units) = grad_predictor(sample, u, units) + term;
            grad_encoder(sample, t, units) = grad_encoder(sample, t, units) + total;
          });
        };
        grid(cdiv(stop_frame, frames) - first_sample, [&](Tile i) {
          tiles({encoder.shape(2), units_per_tile}, [&](Span units) {
            const Tile sample = first_sample + i;
            range(maximum(first_frame - sample * frames, 0),
                  minimum(stop_frame - sample * frames, frames), 1,
                  [&](Tile t) { add_frame(sample, t, units); });
          });
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
