// The two passes over a (B, T, U + 1, classes) tensor of logits.

#include "ops/transducer/cells.h"
#include "ops/transducer/kernels.h"

namespace tilewright::ops::transducer {
namespace {

/// Calls `body` with a sample, a frame and some columns, padding included.
void for_each_tile(const Tensor& logits, const std::function<void(Tile, Tile, Span)>& body) {
  grid(logits.shape(0), [&](Tile sample) {
    grid(logits.shape(1), [&](Tile t) {
      tiles({logits.shape(2), cells_per_tile(logits.shape(3))},
            [&](Span columns) { body(sample, t, columns); });
    });
  });
}

}  // namespace

const Kernel& score() {
  static const Kernel kernel(
      "transducer_score",
      {"logits", "sizes", "labels", "durations", "big_blanks", "blank", "sigma", "normalisers",
       "weights"},
      [](Tensor logits, Tensor sizes, Tensor labels, MaybeTensor durations, MaybeTensor big_blanks,
         Tile blank, Tile sigma, MaybeTensor normalisers, Tensor weights) {
        const Cells::Layer layer = {labels, durations, big_blanks, blank, normalisers};
        for_each_tile(logits, [&](const Tile& sample, const Tile& t, const Span& columns) {
          const Lattice lattice(sizes, sample, weights);
          const Span u = head(columns, lattice.width(t) - columns.start());
          Cells(layer, lattice, t, u, {logits, {sample, t}, u}).score(sigma, weights);
        });
      });
  return kernel;
}

const Kernel& gradient() {
  static const Kernel kernel(
      "transducer_gradient",
      {"logits", "sizes", "labels", "durations", "big_blanks", "blank", "normalisers", "posteriors",
       "scales", "fastemit_lambda", "clamp", "gradient"},
      [](Tensor logits, Tensor sizes, Tensor labels, MaybeTensor durations, MaybeTensor big_blanks,
         Tile blank, MaybeTensor normalisers, Tensor posteriors, Tensor scales,
         Tile fastemit_lambda, Tile bound, Tensor out) {
        const Cells::Layer layer = {labels, durations, big_blanks, blank, normalisers};
        for_each_tile(logits, [&](const Tile& sample, const Tile& t, const Span& columns) {
          const Lattice lattice(sizes, sample, posteriors);
          const Tile scale = scales(sample);
          const Span u = head(columns, where(scale == 0, 0, lattice.width(t)) - columns.start());
          Cells(layer, lattice, t, u, {logits, {sample, t}, u})
              .differentiate(posteriors, fastemit_lambda, bound, scale, {out, {sample, t}, u});
          out(sample, t, Span(u.stop(), columns.stop()), all) = 0;
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
