// The joint's kernels, which run before and after its matrix products.

#include <numbers>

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

  /// A parallel loop over the block, for a batch padded to `frames`, with runs of up to `widest`.
  void for_each_run(const Tile& frames, const Tile& widest,
                    const std::function<void(const CellRun&)>& body) const {
    grid(stop_frame - first_frame, [&](Tile i) {
      tiles({widest, cells_per_tile(matrix.shape(1))}, [&](Span part) {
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
        const auto column_in = [&](const Span& span) {
          const RunRows runs = rows_of(span, span + 1);
          const Tile rows = u + runs.shift;
          return std::pair(rows, (rows >= runs.start) & (rows < runs.stop));
        };
        // Short runs meet a column in few frames. `head` lets a shape bound each tile's size.
        const Span searched = head(sample_frames, frames);
        const auto [rows, present] = column_in(trimmed(searched, !column_in(searched).second));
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
  switch (activation) {
    case JointActivation::Relu: return {maximum(x, 0), where(x <= 0, 0, 1.0)};
    case JointActivation::Tanh: {
      const Tile y = tanh(x);
      return {y, 1 - y * y};
    }
    case JointActivation::Sigmoid: {
      const Tile y = sigmoid(x);
      return {y, y * (1 - y)};
    }
    case JointActivation::Gelu: {
      constexpr double kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
      const Tile gate = 0.5 + 0.5 * erf(x * (std::numbers::sqrt2 / 2));
      return {x * gate, gate + x * (kPeak * exp(-0.5 * x * x))};
    }
    case JointActivation::Silu: {
      const Tile gate = sigmoid(x);
      return {x * gate, gate + x * (gate * (1 - gate))};
    }
    case JointActivation::LeakyRelu: {
      const Tile slope = where(x > 0, 1, full({}, 0.01, x.dtype()));
      return {x * slope, slope};
    }
  }
  throw ArgumentError("activation is not a JointActivation");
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

void write_hidden(const BlockPosition<>& position, const HiddenLayer<>& layer, const Tile& widest,
                  const Tensor& out) {
  const CellMatrix block = {position, out};
  block.for_each_run(layer.encoder.shape(1), widest, [&](const CellRun& run) {
    out(run.rows, all) = hidden_at(layer, run, arithmetic_type(out.dtype())).value;
  });
}

void add_state_gradients(const BlockPosition<>& position, const HiddenLayer<>& layer,
                         const Tile& widest, const Tensor& grad_hidden, const Tensor& grad_encoder,
                         const Tensor& grad_predictor) {
  const CellMatrix block = {position, grad_hidden};
  block.for_each_run(layer.encoder.shape(1), widest, [&](const CellRun& run) {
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
  const Cells::Layer layer = {in.labels, in.durations, in.big_blanks, in.ranges,
                              in.blank,  normalisers,  in.bias};
  block.for_each_run(normalisers.shape(2), normalisers.shape(3), [&](const CellRun& run) {
    const Lattice lattice(in.sizes, run.sample, stored);
    body(Cells(layer, lattice, run.t, run.u, {in.logits, {}, run.rows}), run);
  });
}

void write_block_weights(const BlockPosition<>& position, const BlockLogits<>& in,
                         const Tile& sigma, const Tile& delay_penalty, const Tensor& normalisers,
                         const Tensor& weights) {
  for_each_cells(position, in, normalisers, weights, [&](const Cells& cells, const CellRun&) {
    cells.score(sigma, delay_penalty, weights);
  });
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
      {"sizes", "durations", "big_blanks", "ranges", "posteriors", "scales", "skip_below", "firsts",
       "lengths"},
      [](Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks, MaybeTensor ranges,
         Tensor posteriors, MaybeTensor scales, Tile skip_below, Tensor firsts, Tensor lengths) {
        const Tile frames = posteriors.shape(2) - 1;
        grid(posteriors.shape(0), [&](Tile sample) {
          grid(frames, [&](Tile t) {
            const Lattice lattice(sizes, sample, posteriors);
            const Tile widest = ranges ? ranges->shape(2) : posteriors.shape(3);
            const Tile first = lattice.window_start(ranges, t);
            const Tile width =
                scales ? where((*scales)(sample) == 0, 0, lattice.width(t)) : lattice.width(t);
            Span u = head(Span(0, widest), width - first) + first;
            if (scales) {
              const Topology topology = topology_of(durations, big_blanks);
              u = trimmed(u,
                          lattice.occupancy(posteriors, topology, t, u) < skip_below);  // keeps NaN
            }
            firsts(sample * frames + t) = u.start();
            lengths(sample * frames + t) = u.size();
          });
        });
      });
  return kernel;
}

const Kernel& activate() {
  static const Kernel kernel = make_kernel("joint_activate", write_hidden, {"widest", "hidden"});
  return kernel;
}

const Kernel& score_block() {
  static const Kernel kernel = make_kernel("joint_score", write_block_weights,
                                           {"sigma", "delay_penalty", "normalisers", "weights"});
  return kernel;
}

const Kernel& gradient_block() {
  static const Kernel kernel =
      make_kernel("joint_gradient", write_block_gradient,
                  {"normalisers", "posteriors", "scales", "fastemit_lambda", "clamp"});
  return kernel;
}

const Kernel& activate_backward() {
  static const Kernel kernel =
      make_kernel("joint_activate_backward", add_state_gradients,
                  {"widest", "grad_hidden", "grad_encoder", "grad_predictor"});
  return kernel;
}

}  // namespace tilewright::ops::transducer
