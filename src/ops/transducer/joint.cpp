// The kernels on either side of the joint's matrix products.

#include "ops/transducer/cells.h"
#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {
namespace {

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

  /// Where the runs of one frame or of several lie in this block.
  struct Placement {
    Tile start;  ///< The first row.
    Tile stop;
    Tile shift;  ///< A cell's row less its column.
  };

  Placement place(const Index& frame, const Index& next) const {
    const Tile row = load(offsets, {frame}) - first_row;
    const Tile stop = minimum(load(offsets, {next}) - first_row, matrix.shape(0));
    return {maximum(row, 0), stop, row - load(firsts, {frame})};
  }

  /// A parallel loop over the block, for a batch padded to `frames` by `columns` cells.
  void for_each_run(const Tile& frames, const Tile& columns,
                    const std::function<void(const Run&)>& body) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      tiles({columns, cells_per_tile(matrix.shape(1))}, [&](Span part) {
        const Tile frame = first_frame + i;
        const Placement run = place(frame, frame + 1);
        const Span rows = head(part, run.stop - run.start - part.start()) + run.start;
        body({floor_divide(frame, frames), frame % frames, rows - run.shift, rows});
      });
    });
  }

  /// Adds each row to that of its frame in `sums`, which is (B, T, width).
  void add_by_frame(const Tensor& sums) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      const Tile frame = first_frame + i;
      const Placement run = place(frame, frame + 1);
      const Indices to = {floor_divide(frame, sums.shape(1)), frame % sums.shape(1)};
      store(sums, to, load(sums, to) + sum(matrix(Span(run.start, run.stop), all), 0));
    });
  }

  /// Adds each row to that of its column in `sums`, which is (B, U + 1, width).
  void add_by_column(const Tensor& sums, const Tile& frames) const {
    const Tile first_sample = floor_divide(first_frame, frames);
    grid(cdiv(stop_frame, frames) - first_sample, [&](Tile i) {
      grid(sums.shape(1), [&](Tile u) {
        const Tile sample = first_sample + i;
        const Span own(maximum(sample * frames, first_frame),
                       minimum((sample + 1) * frames, stop_frame));
        const Span within = head(own, frames);  // which bounds its size by a shape
        const Placement runs = place(within, within + 1);
        const Tile rows = u + runs.shift;
        const Tile present = (rows >= runs.start) & (rows < runs.stop);
        sums(sample, u) = sums(sample, u) + sum(load(matrix, {rows, all}, column(present)), 0);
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

  Values at(const Run& run, DType dtype) const {
    const Tile x =
        encoder(run.sample, run.t, all).to(dtype) + predictor(run.sample, run.u, all).to(dtype);
    const Values active = activated(x);
    if (!specialize(dropout > 0)) return active;
    const Tile cell = (run.sample * encoder.shape(1) + run.t) * predictor.shape(1) + run.u.index();
    const Tile index = column(cell) * encoder.shape(2) + arange(encoder.shape(2));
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
        block.for_each_run(encoder.shape(1), predictor.shape(1), [&](const Run& run) {
          out(run.rows, all) = hidden.at(run, arithmetic_type(out.dtype())).value;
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

const Kernel& activate_backward() {
  static const Kernel kernel(
      "joint_activate_backward",
      {"firsts", "offsets", "first_row", "first_frame", "stop_frame", "encoder", "predictor",
       "activation", "dropout", "seed", "grad_hidden", "grad_encoder", "grad_predictor"},
      [](Tensor firsts, Tensor offsets, Tile first_row, Tile first_frame, Tile stop_frame,
         Tensor encoder, Tensor predictor, Activation activation, Tile dropout, Tile seed,
         Tensor grad_hidden, Tensor grad_encoder, Tensor grad_predictor) {
        const Block block = {firsts, offsets, first_row, first_frame, stop_frame, grad_hidden};
        const Hidden hidden = {encoder, predictor, activation, dropout, seed};
        block.for_each_run(encoder.shape(1), predictor.shape(1), [&](const Run& run) {
          const Tile slope = hidden.at(run, grad_encoder.dtype()).slope;
          grad_hidden(run.rows, all) = grad_hidden(run.rows, all) * slope;
        });
        block.add_by_frame(grad_encoder);
        block.add_by_column(grad_predictor, encoder.shape(1));
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
