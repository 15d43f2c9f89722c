// Sums and maxima over the paths of a lattice, a diagonal at a time. They are float64 throughout: a
// long sample's log-probability is in the thousands, and its gradient needs six digits after that.

#include <algorithm>

#include "ops/transducer/kernels.h"
#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {
namespace {

using Terms = std::vector<Tile>;  // one for each arc

constexpr int kColumnsPerStep = 256;
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

Tile largest(const Terms& terms) {
  Tile best = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) best = maximum(best, terms[i]);
  return best;
}

Tile log_sum(const Terms& terms) {
  if (terms.size() == 2) return logaddexp(terms[0], terms[1]);
  const Tile best = largest(terms);
  const Tile shift = where(best == kImpossible, 0, best);
  Tile total = 0;
  for (const Tile& term : terms) total = total + exp(term - shift);
  return shift + log(total);
}

/// exp(x), or 0 where its products would be subnormal, which some processors are very slow at.
Tile probability(const Tile& x) {
  const double least = x.dtype() == DType::Float64 ? -600 : -70;
  return where(x < least, 0, exp(maximum(x, least)));
}

/// One sample's weighted arcs.
struct Paths {
  Lattice lattice;
  std::vector<Arc> arcs;
  Tensor weights;

  /// For each arc, the log-probability of reaching these cells by it.
  Terms arrivals(const Tensor& alpha, const Tile& diagonal, const Span& u) const {
    Terms terms;
    for (size_t i = 0; i < arcs.size(); ++i) {
      const Tile source = diagonal - arcs[i].diagonals();
      const Span from = u - arcs[i].labels;
      const Tile open = lattice.admits(arcs[i], source, from.index());
      const Tile row = lattice.row(source);
      terms.push_back(load(alpha, {lattice.sample, row, from}, open, kImpossible) +
                      load(weights, {lattice.sample, i, row, from}, open));
    }
    return terms;
  }

  /// For each arc, the log-probability of going from these cells to the end by it.
  Terms departures(const Tensor& beta, const Tile& diagonal, const Span& u) const {
    Terms terms;
    for (size_t i = 0; i < arcs.size(); ++i) {
      const Tile open = lattice.admits(arcs[i], diagonal, u.index());
      const Tile row = lattice.row(diagonal + arcs[i].diagonals());
      terms.push_back(load(beta, {lattice.sample, row, u + arcs[i].labels}, open, kImpossible) +
                      load(weights, {lattice.sample, i, lattice.row(diagonal), u}, open));
    }
    return terms;
  }

  /// Fills `alpha` and gives its value at the end, or NaN for a bad sample.
  Tile from_start(const Tensor& alpha, Tile (*combine)(const Terms&)) const {
    alpha(lattice.sample, 0, 0) = 0;
    range(1, lattice.last_diagonal() + 1, 1, [&](Tile diagonal) {
      steps({lattice.columns(diagonal), kColumnsPerStep}, [&](Span u) {
        const Tile reached = combine(arrivals(alpha, diagonal, u));
        alpha(lattice.sample, lattice.row(diagonal), u) = reached;
      });
    });
    return where(lattice.frames > 0, load(alpha, lattice.end()), kNotANumber);
  }

  /// Fills `beta` and `flows`, where all paths together have the log-probability `total`.
  void from_end(const Tensor& alpha, const Tile& total, const Tensor& beta,
                const Tensor& flows) const {
    store(beta, lattice.end(), 0);
    range(lattice.last_diagonal() - 1, -1, -1, [&](Tile diagonal) {
      steps({lattice.columns(diagonal), kColumnsPerStep}, [&](Span u) {
        const Tile row = lattice.row(diagonal);
        const Tile before = alpha(lattice.sample, row, u) - total;
        const Terms after = departures(beta, diagonal, u);
        beta(lattice.sample, row, u) = log_sum(after);
        for (size_t i = 0; i < arcs.size(); ++i)
          flows(lattice.sample, i, row, u) = probability((before + after[i]).to(flows.dtype()));
      });
    });
  }

  /// Walks the best path backwards. A tie goes to the blank, so labels come as early as they can.
  void trace_back(const Tensor& best, const Tensor& frames) const {
    Variable diagonal(lattice.last_diagonal());
    Variable u(lattice.labels);
    repeat_while([&] { return u.get() > 0; },
                 [&] {
                   const Terms terms = arrivals(best, diagonal, Span(0, 1) + u.get());
                   const Tile top = largest(terms)(0);
                   Tile diagonals = 0;
                   Tile labels = 0;
                   for (size_t i = arcs.size(); i-- > 0;) {
                     diagonals = where(terms[i](0) == top, arcs[i].diagonals(), diagonals);
                     labels = where(terms[i](0) == top, arcs[i].labels, labels);
                   }
                   diagonal += -diagonals;
                   u += -labels;
                   store(frames, {lattice.sample, u.get()}, diagonal.get() - u.get(), labels > 0);
                 });
  }
};

void for_each_sample(const Tensor& weights, const Tensor& sizes, const MaybeTensor& durations,
                     const MaybeTensor& big_blanks, const std::function<void(const Paths&)>& body) {
  grid(weights.shape(0), [&](Tile sample) {
    body({Lattice(sizes, sample, weights), arcs_of(durations, big_blanks), weights});
  });
}

}  // namespace

const Kernel& sweep_forward() {
  static const Kernel kernel(
      "transducer_sweep_forward",
      {"weights", "sizes", "durations", "big_blanks", "fastemit_lambda", "alpha", "costs"},
      [](Tensor weights, Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks,
         Tile fastemit_lambda, Tensor alpha, Tensor costs) {
        for_each_sample(weights, sizes, durations, big_blanks, [&](const Paths& paths) {
          const Tile log_likelihood = paths.from_start(alpha, log_sum);
          costs(paths.lattice.sample) = -(1 + fastemit_lambda) * log_likelihood;
        });
      });
  return kernel;
}

const Kernel& sweep_backward() {
  static const Kernel kernel(
      "transducer_sweep_backward",
      {"weights", "sizes", "durations", "big_blanks", "alpha", "grad_costs", "beta", "flows",
       "scales"},
      [](Tensor weights, Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks, Tensor alpha,
         Tensor grad_costs, Tensor beta, Tensor flows, Tensor scales) {
        for_each_sample(weights, sizes, durations, big_blanks, [&](const Paths& paths) {
          const Tile total = load(alpha, paths.lattice.end());
          const Tile scale = where(total == kImpossible, 0, grad_costs(paths.lattice.sample));
          scales(paths.lattice.sample) = scale;
          when(scale != 0, [&] { paths.from_end(alpha, total, beta, flows); });
        });
      });
  return kernel;
}

const Kernel& align() {
  static const Kernel kernel(
      "transducer_align",
      {"weights", "sizes", "durations", "big_blanks", "alpha", "frames", "scores"},
      [](Tensor weights, Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks, Tensor alpha,
         Tensor frames, Tensor scores) {
        for_each_sample(weights, sizes, durations, big_blanks, [&](const Paths& paths) {
          const Tile best = paths.from_start(alpha, largest);
          scores(paths.lattice.sample) = best;
          frames(paths.lattice.sample, all) = -1;
          when(best > kImpossible, [&] { paths.trace_back(alpha, frames); });
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
