// Sums and maxima over the paths of a lattice, a diagonal at a time. They are float64 throughout: a
// long sample's log-probability is in the thousands, and its gradient needs six digits after that.

#include "ops/transducer/kernels.h"
#include "ops/transducer/lattice.h"

namespace tilewright::ops::transducer {
namespace {

/// The log-probabilities of the paths through each blank arc, and through each label arc.
using PathScores = std::array<Tile, 2>;

constexpr int kColumnsPerStep = 256;
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

Tile best_of_arcs(const Tile& x) { return x.rank() == 1 ? x : max(x, 0); }

Tile largest(const PathScores& terms) {
  return maximum(best_of_arcs(terms[0]), best_of_arcs(terms[1]));
}

Tile log_sum(const PathScores& terms) {
  if (terms[0].rank() == 1 && terms[1].rank() == 1) return logaddexp(terms[0], terms[1]);
  const Tile best = largest(terms);
  const Tile shift = where(best == kImpossible, 0, best);
  return shift + log(sum_of_arcs(exp(terms[0] - shift)) + sum_of_arcs(exp(terms[1] - shift)));
}

/// One sample's weighted arcs.
struct WeightedLattice {
  Lattice lattice;
  Topology topology;
  Tensor weights;

  /// `beyond` plus the weight of each arc that leaves the cells `u` of a diagonal.
  Tile through(const Arcs& arcs, const Tile& diagonal, const Span& u, const Tile& beyond) const {
    const Tile weight = load(weights, lattice.at(arcs, diagonal, u));
    return where(lattice.admits(arcs, diagonal, u), beyond + weight, kImpossible);
  }

  /// The paths from the start to the cells `u` of a diagonal, by their last arc.
  PathScores arrivals(const Tensor& alpha, const Tile& diagonal, const Span& u) const {
    const auto arrive = [&](const Arcs& arcs) {
      const Tile source = diagonal - arcs.diagonals();
      const Span from = u - arcs.labels;
      return through(arcs, source, from, load(alpha, lattice.at(source, from)));
    };
    return {arrive(topology[0]), arrive(topology[1])};
  }

  /// The paths from the cells `u` of a diagonal to the end, by their first arc.
  PathScores departures(const Tensor& beta, const Tile& diagonal, const Span& u) const {
    const auto depart = [&](const Arcs& arcs) {
      const Indices target = lattice.at(diagonal + arcs.diagonals(), u + arcs.labels);
      return through(arcs, diagonal, u, load(beta, target));
    };
    return {depart(topology[0]), depart(topology[1])};
  }

  /// Fills `alpha`, and returns its value at the end, or NaN for an invalid sample.
  Tile from_start(const Tensor& alpha, Tile (*combine)(const PathScores&)) const {
    store(alpha, lattice.at(0, Span(0, 1)), 0);
    range(1, lattice.last_diagonal() + 1, 1, [&](Tile diagonal) {
      steps({lattice.columns(diagonal), kColumnsPerStep}, [&](Span u) {
        store(alpha, lattice.at(diagonal, u), combine(arrivals(alpha, diagonal, u)));
      });
    });
    return where(lattice.frames > 0, load(alpha, lattice.end()), kNotANumber);
  }

  /// Fills `beta` and `posteriors`, where all paths together have the log-probability `total`.
  void from_end(const Tensor& alpha, const Tile& total, const Tensor& beta,
                const Tensor& posteriors) const {
    store(beta, lattice.end(), 0);
    range(lattice.last_diagonal() - 1, -1, -1, [&](Tile diagonal) {
      steps({lattice.columns(diagonal), kColumnsPerStep}, [&](Span u) {
        const Tile before = load(alpha, lattice.at(diagonal, u)) - total;
        const PathScores after = departures(beta, diagonal, u);
        for (size_t kind = 0; kind < after.size(); ++kind) {
          store(posteriors, lattice.at(topology[kind], diagonal, u),
                probability((before + after[kind]).to(posteriors.dtype())));
        }
        store(beta, lattice.at(diagonal, u), log_sum(after));
      });
    });
  }

  /// Walks the best path backwards. A tie goes to the blank, so labels come as early as they can.
  void trace_back(const Tensor& best, const Tensor& frames) const {
    Variable t(lattice.frames);
    Variable u(lattice.labels);
    const auto step_back = [&] {
      const PathScores terms = arrivals(best, t.get() + u.get(), Span(0, 1) + u.get());
      const auto frames_of_best = [&](int kind) {
        const Arcs& arcs = topology[kind];
        return arcs.several() ? arcs.frames(argmax(terms[kind])) : arcs.frames;
      };
      const Tile emits = max(terms[1]) > max(terms[0]);
      t += -where(emits, frames_of_best(1), frames_of_best(0));
      u += where(emits, -1, 0);
      store(frames, {lattice.sample, u.get()}, t.get(), emits);
    };
    repeat_while([&] { return u.get() > 0; }, step_back);
  }
};

void for_each_sample(const Tensor& weights, const Tensor& sizes, const MaybeTensor& durations,
                     const MaybeTensor& big_blanks,
                     const std::function<void(const WeightedLattice&)>& body) {
  grid(weights.shape(0), [&](Tile sample) {
    body({Lattice(sizes, sample, weights), topology_of(durations, big_blanks), weights});
  });
}

}  // namespace

const Kernel& forbid_arcs() {
  static const Kernel kernel("transducer_forbid_arcs", {"weights"}, [](Tensor weights) {
    grid(weights.shape(0), weights.shape(1), [&](Tile sample, Tile arc) {
      tiles(weights.shape(2), [&](Span rows) { weights(sample, arc, rows, all) = kImpossible; });
    });
  });
  return kernel;
}

const Kernel& sweep_forward() {
  static const Kernel kernel(
      "transducer_sweep_forward",
      {"weights", "sizes", "durations", "big_blanks", "fastemit_lambda", "alpha", "costs"},
      [](Tensor weights, Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks,
         Tile fastemit_lambda, Tensor alpha, Tensor costs) {
        for_each_sample(weights, sizes, durations, big_blanks, [&](const WeightedLattice& paths) {
          const Tile log_likelihood = paths.from_start(alpha, log_sum);
          costs(paths.lattice.sample) = -(1 + fastemit_lambda) * log_likelihood;
        });
      });
  return kernel;
}

const Kernel& sweep_backward() {
  static const Kernel kernel(
      "transducer_sweep_backward",
      {"weights", "sizes", "durations", "big_blanks", "alpha", "grad_costs", "beta", "posteriors",
       "scales"},
      [](Tensor weights, Tensor sizes, MaybeTensor durations, MaybeTensor big_blanks, Tensor alpha,
         MaybeTensor grad_costs, Tensor beta, Tensor posteriors, Tensor scales) {
        for_each_sample(weights, sizes, durations, big_blanks, [&](const WeightedLattice& paths) {
          const Tile total = load(alpha, paths.lattice.end());
          const Tile wanted = grad_costs ? load(*grad_costs, {paths.lattice.sample}) : 1;
          const Tile scale = where(total == kImpossible, 0, wanted);
          scales(paths.lattice.sample) = scale;
          when(scale != 0, [&] { paths.from_end(alpha, total, beta, posteriors); });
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
        for_each_sample(weights, sizes, durations, big_blanks, [&](const WeightedLattice& paths) {
          const Tile best = paths.from_start(alpha, largest);
          scores(paths.lattice.sample) = best;
          frames(paths.lattice.sample, all) = -1;
          when(best > kImpossible, [&] { paths.trace_back(alpha, frames); });
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
