// The joint's kernels, which run before and after its matrix products.

#include "ops/transducer/cells.h"
#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {
namespace {

/// Consecutive cells of one frame, and their rows in a block.
struct CellRun {
  Tile sample;
  Tile t;
  Span u;
  Span rows;
};

/// A block of rows, each of which belongs to one cell.
struct CellMatrix : BlockPosition<> {
  Tensor matrix;

  /// The rows of this block that hold the run of one frame, or of each of several frames.
  struct RunRows {
    Tile start;  ///< The first row.
    Tile stop;
    Tile shift;  ///< A cell's row minus its column.
  };

  RunRows rows_of(const Index& frame, const Index& next) const {
    const Tile row = load(offsets, {frame}) - first_row;
    const Tile stop = minimum(load(offsets, {next}) - first_row, matrix.shape(0));
    return {maximum(row, 0), stop, row - load(firsts, {frame})};
  }

  /// A parallel loop over the block, for a batch padded to `frames` by `columns` cells.
  void for_each_run(const Tile& frames, const Tile& columns,
                    const std::function<void(const CellRun&)>& body) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      tiles({columns, cells_per_tile(matrix.shape(1))}, [&](Span part) {
        const Tile frame = first_frame + i;
        const RunRows run = rows_of(frame, frame + 1);
        const Span rows = head(part, run.stop - run.start - part.start()) + run.start;
        body({floor_divide(frame, frames), frame % frames, rows - run.shift, rows});
      });
    });
  }

  /// Adds each row of the block to its frame's row of `sums`, which is (B, T, width).
  void add_by_frame(const Tensor& sums) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      const Tile frame = first_frame + i;
      const RunRows run = rows_of(frame, frame + 1);
      const Indices to = {floor_divide(frame, sums.shape(1)), frame % sums.shape(1)};
      store(sums, to, load(sums, to) + sum(matrix(Span(run.start, run.stop), all), 0));
    });
  }

  /// Adds each row of the block to its column's row of `sums`, which is (B, U + 1, width).
  void add_by_column(const Tensor& sums, const Tile& frames) const {
    const Tile first_sample = floor_divide(first_frame, frames);
    grid(cdiv(stop_frame, frames) - first_sample, [&](Tile i) {
      grid(sums.shape(1), [&](Tile u) {
        const Tile sample = first_sample + i;
        const Span sample_frames(maximum(sample * frames, first_frame),
                                 minimum((sample + 1) * frames, stop_frame));
        const Span within = head(sample_frames, frames);  // so that a shape bounds the tile's size
        const RunRows runs = rows_of(within, within + 1);
        const Tile rows = u + runs.shift;
        const Tile present = (rows >= runs.start) & (rows < runs.stop);
        sums(sample, u) = sums(sample, u) + sum(load(matrix, {rows, all}, column(present)), 0);
      });
    });
  }
};

/// Hidden values and their derivatives. The compiler drops whichever a kernel does not use.
struct Activated {
  Tile value;
  Tile slope;
};

Activated activated(const Tile& x, JointActivation activation) {
  if (activation == JointActivation::Relu) return {maximum(x, 0), where(x <= 0, 0, 1.0)};
  const Tile y = activation == JointActivation::Tanh ? tanh(x) : sigmoid(x);
  return {y, activation == JointActivation::Tanh ? 1 - y * y : y * (1 - y)};
}

Activated hidden_at(const HiddenLayer<>& layer, const CellRun& run, DType dtype) {
  const auto& [encoder, predictor, activation, dropout, seed] = layer;
  const Tile x =
      encoder(run.sample, run.t, all).to(dtype) + predictor(run.sample, run.u, all).to(dtype);
  const Activated active = activated(x, activation);
  if (!specialize(dropout > 0)) return active;
  const Tile cell = (run.sample * encoder.shape(1) + run.t) * predictor.shape(1) + run.u.index();
  const Tile index = column(cell) * encoder.shape(2) + arange(encoder.shape(2));
  const Tile gain = where(random(seed, index) < dropout, 0, (1 / (1 - dropout)).to(dtype));
  return {active.value * gain, active.slope * gain};
}

void write_hidden(const BlockPosition<>& position, const HiddenLayer<>& layer, const Tensor& out) {
  const CellMatrix block = {position, out};
  block.for_each_run(layer.encoder.shape(1), layer.predictor.shape(1), [&](const CellRun& run) {
    out(run.rows, all) = hidden_at(layer, run, arithmetic_type(out.dtype())).value;
  });
}

void add_state_gradients(const BlockPosition<>& position, const HiddenLayer<>& layer,
                         const Tensor& grad_hidden, const Tensor& grad_encoder,
                         const Tensor& grad_predictor) {
  const CellMatrix block = {position, grad_hidden};
  block.for_each_run(layer.encoder.shape(1), layer.predictor.shape(1), [&](const CellRun& run) {
    const Tile slope = hidden_at(layer, run, grad_encoder.dtype()).slope;
    grad_hidden(run.rows, all) = grad_hidden(run.rows, all) * slope;
  });
  block.add_by_frame(grad_encoder);
  block.add_by_column(grad_predictor, layer.encoder.shape(1));
}

/// A parallel loop over a block of logits. `stored` is any tensor that is stored by diagonals.
void for_each_cells(const BlockPosition<>& position, const BlockLogits<>& in,
                    const Tensor& normalisers, const Tensor& stored,
                    const std::function<void(const Cells&, const CellRun&)>& body) {
  const CellMatrix block = {position, in.logits};
  const Cells::Layer layer = {in.labels, in.durations, {}, in.blank, normalisers, in.bias};
  block.for_each_run(normalisers.shape(2), normalisers.shape(3), [&](const CellRun& run) {
    const Lattice lattice(in.sizes, run.sample, stored);
    body(Cells(layer, lattice, run.t, run.u, {in.logits, {}, run.rows}), run);
  });
}

void write_block_weights(const BlockPosition<>& position, const BlockLogits<>& in,
                         const Tile& sigma, const Tensor& normalisers, const Tensor& weights) {
  for_each_cells(position, in, normalisers, weights,
                 [&](const Cells& cells, const CellRun&) { cells.score(sigma, weights); });
}

void write_block_gradient(const BlockPosition<>& position, const BlockLogits<>& in,
                          const Tensor& normalisers, const Tensor& posteriors, const Tensor& scales,
                          const Tile& fastemit_lambda, const Tile& bound) {
  for_each_cells(position, in, normalisers, posteriors,
                 [&](const Cells& cells, const CellRun& run) {
                   cells.differentiate(posteriors, fastemit_lambda, bound, scales(run.sample),
                                       {in.logits, {}, run.rows});
                 });
}

}  // namespace

const Kernel& choose_runs() {
  static const Kernel kernel(
      "joint_choose_runs",
      {"sizes", "durations", "posteriors", "scales", "skip_below", "firsts", "lengths"},
      [](Tensor sizes, MaybeTensor durations, Tensor posteriors, MaybeTensor scales,
         Tile skip_below, Tensor firsts, Tensor lengths) {
        const Tile frames = posteriors.shape(2) - 1;
        grid(posteriors.shape(0), [&](Tile sample) {
          grid(frames, [&](Tile t) {
            const Lattice lattice(sizes, sample, posteriors);
            Tile first = 0;
            Tile stop = lattice.width(t);
            if (scales) {
              const Span u =
                  head(Span(0, posteriors.shape(3)), where((*scales)(sample) == 0, 0, stop));
              Tile occupancy = 0;
              for (const Arcs& arcs : topology_of(durations, {}))
                occupancy = occupancy + sum_of_arcs(load(posteriors, lattice.in_frame(arcs, t, u)));
              const Tile negligible = occupancy < skip_below;  // false for a NaN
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
  static const Kernel kernel = make_kernel("joint_activate", write_hidden, {"hidden"});
  return kernel;
}

const Kernel& score_block() {
  static const Kernel kernel =
      make_kernel("joint_score", write_block_weights, {"sigma", "normalisers", "weights"});
  return kernel;
}

const Kernel& gradient_block() {
  static const Kernel kernel =
      make_kernel("joint_gradient", write_block_gradient,
                  {"normalisers", "posteriors", "scales", "fastemit_lambda", "clamp"});
  return kernel;
}

const Kernel& activate_backward() {
  static const Kernel kernel = make_kernel("joint_activate_backward", add_state_gradients,
                                           {"grad_hidden", "grad_encoder", "grad_predictor"});
  return kernel;
}

}  // namespace tilewright::ops::transducer
