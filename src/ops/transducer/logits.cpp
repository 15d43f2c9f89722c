// The two passes over a tensor of logits: (B, T, U + 1, classes), or (B, T, S, classes) with
// windows.

#include "ops/transducer/cells.h"
#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {
namespace {

/// Calls `body` with a sample, a frame and some of its rows of logits, padding included.
void for_each_tile(const Tensor& logits, const std::function<void(Tile, Tile, Span)>& body) {
  grid(logits.shape(0), [&](Tile sample) {
    grid(logits.shape(1), [&](Tile t) {
      tiles({logits.shape(2), cells_per_tile(logits.shape(3))},
            [&](Span part) { body(sample, t, part); });
    });
  });
}

}  // namespace

const Kernel& score() {
  static const Kernel kernel(
      "transducer_score",
      {"logits", "sizes", "labels", "durations", "big_blanks", "ranges", "blank", "sigma",
       "delay_penalty", "normalisers", "weights"},
      [](Tensor logits, Tensor sizes, Tensor labels, MaybeTensor durations, MaybeTensor big_blanks,
         MaybeTensor ranges, Tile blank, Tile sigma, Tile delay_penalty, MaybeTensor normalisers,
         Tensor weights) {
        const Cells::Layer layer = {labels, durations, big_blanks, ranges, blank, normalisers};
        for_each_tile(logits, [&](const Tile& sample, const Tile& t, const Span& part) {
          const Lattice lattice(sizes, sample, weights);
          const Tile first = lattice.window_start(ranges, t);
          const Span rows = head(part, lattice.width(t) - first - part.start());
          Cells(layer, lattice, t, rows + first, {logits, {sample, t}, rows})
              .score(sigma, delay_penalty, weights);
        });
      });
  return kernel;
}

const Kernel& gradient() {
  static const Kernel kernel(
      "transducer_gradient",
      {"logits", "sizes", "labels", "durations", "big_blanks", "ranges", "blank", "normalisers",
       "posteriors", "scales", "fastemit_lambda", "clamp", "gradient"},
      [](Tensor logits, Tensor sizes, Tensor labels, MaybeTensor durations, MaybeTensor big_blanks,
         MaybeTensor ranges, Tile blank, MaybeTensor normalisers, Tensor posteriors, Tensor scales,
         Tile fastemit_lambda, Tile bound, Tensor out) {
        const Cells::Layer layer = {labels, durations, big_blanks, ranges, blank, normalisers};
        for_each_tile(logits, [&](const Tile& sample, const Tile& t, const Span& part) {
          const Lattice lattice(sizes, sample, posteriors);
          const Tile scale = scales(sample);
          const Tile first = lattice.window_start(ranges, t);
          const Span real =
              head(part, where(scale == 0, 0, lattice.width(t)) - first - part.start());
          // Far from every likely path the posteriors are exactly 0, so the logits need not be
          // read. The start stays, since a tile whose address depends on data is not prefetched.
          const Tile occupancy =
              lattice.occupancy(posteriors, topology_of(durations, big_blanks), t, real + first);
          const Span rows = head(part, trimmed(real, occupancy == 0).stop() - part.start());
          Cells(layer, lattice, t, rows + first, {logits, {sample, t}, rows})
              .differentiate(posteriors, fastemit_lambda, bound, scale, {out, {sample, t}, rows});
          out(sample, t, Span(rows.stop(), part.stop()), all) = 0;
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
