// The simple loss. The softmax of am[t] + lm[u] is a product of two rows' exponentials, so the sums
// of all cells are one matrix product, and so is each gradient.

#include "ops/transducer/lattice.h"
#include "ops/transducer/pruned_kernels.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int kRowsPerTile = 64;

constexpr int kRowMax = 0;
constexpr int kRowLogSum = 1;

/// Wider tiles would not fit a GPU's registers.
int classes_per_tile(DType real) { return real == DType::Float64 ? 64 : 128; }

/// Whether the terms that `probability` drops could matter to a cell's sum. That happens where `am`
/// and `lm` disagree strongly, and such a cell is computed from its logits instead.
Tile underflows(const Tile& log_total) {
  return log_total < (log_total.dtype() == DType::Float64 ? -500 : -40);
}

/// One sample's `am` or `lm`.
struct Projection {
  Tensor logits;
  Tensor normalisers;
  MaybeTensor prior;  ///< Added to the logits when they stand alone.
  Tile sample;

  /// Logits less their row's largest. The two indices broadcast together.
  Tile shifted(const Tile& row, const Tile& classes) const {
    return logits(sample, row, classes).to(normalisers.dtype()) - normalisers(sample, kRowMax, row);
  }
  Tile shifted(const Span& rows, const Span& classes) const {
    return logits(sample, rows, classes).to(normalisers.dtype()) -
           normalisers(sample, kRowMax, rows, new_axis);
  }

  /// Log-probabilities without the other projection.
  Tile alone(const Tile& row, const Tile& classes) const {
    return with_prior(shifted(row, classes), classes) - normalisers(sample, kRowLogSum, row);
  }
  Tile alone(const Span& rows, const Span& classes) const {
    return with_prior(shifted(rows, classes), classes) -
           normalisers(sample, kRowLogSum, rows, new_axis);
  }

  Tile with_prior(const Tile& x, const Index& classes) const {
    return prior ? x + load(*prior, {classes}) : x;
  }
};

std::pair<Projection, Projection> am_and_lm(const SimpleJoint<>& joint, const Tile& sample) {
  return {{joint.am, joint.am_rows, joint.unigram, sample}, {joint.lm, joint.lm_rows, {}, sample}};
}

Tile joint_scale(const SimpleJoint<>& joint) {
  return 1 - joint.lm_only_scale - joint.am_only_scale;
}

/// The log-sums of the cells `u` by `t`.
Tile log_totals_of(const Projection& am, const Projection& lm, const Span& u, const Span& t) {
  const DType real = am.normalisers.dtype();
  const Tiling classes = {am.logits.shape(2), classes_per_tile(real)};
  Variable totals(zeros({u, t}, real));
  steps(classes, [&](Span k) {
    totals += dot(probability(lm.shifted(u, k)), probability(am.shifted(t, k)).T());
  });
  Variable log_totals(log(totals.get()));
  when(max(underflows(log_totals.get())), [&] {
    range(u.size(), [&](Tile i) {
      when(max(underflows(log_totals(i, all))), [&] {
        Variable exact(full({t}, kImpossible, DType::Float64));
        steps(classes, [&](Span k) {
          const Tile x = am.shifted(t, k) + lm.shifted(u.start() + i, k.index());
          exact = logaddexp(exact.get(), logsumexp(x, 1));
        });
        log_totals(i, all) = exact.get();
      });
    });
  });
  return log_totals.get();
}

void write_simple_weights(const SimpleJoint<>& joint, const Tile& delay_penalty,
                          const Tensor& log_totals, const Tensor& weights) {
  const Tiling columns = {joint.lm.shape(1), kRowsPerTile};
  const Tiling frames = {joint.am.shape(1), kRowsPerTile};
  grid(joint.am.shape(0), [&](Tile sample) {
    tiles(columns, frames, [&](Span across, Span down) {
      const Lattice lattice(joint.sizes, sample, weights);
      const Span us = head(across, lattice.width(down.start()) - across.start());
      const Span ts = head(down, lattice.frames - down.start());
      const auto sides = am_and_lm(joint, sample);
      const Projection& am = sides.first;
      const Projection& lm = sides.second;
      const Tile log_total = log_totals_of(am, lm, us, ts);
      log_totals(sample, us, ts) = log_total;

      const Tile u = column(us.index());
      const Tile t = ts.index();
      const auto weight = [&](const Tile& k) {
        // A scale of 0 must also remove a log-probability of -inf.
        const auto term = [](const Tile& scale, const Tile& x) {
          return where(scale == 0, 0, scale * x);
        };
        const Tile both = am.shifted(t, k) + lm.shifted(u, k) - log_total;
        return term(joint_scale(joint), both) + term(joint.lm_only_scale, lm.alone(u, k)) +
               term(joint.am_only_scale, am.alone(t, k));
      };
      const auto [blanks, labels] = topology_of({}, {});
      const Tile gain =
          (delay_penalty * lattice.earliness(t.to(DType::Float64))).to(weights.dtype());
      store(weights, lattice.leaving(blanks, t, u), weight(joint.blank));
      store(weights, lattice.leaving(labels, t, u), weight(joint.labels(sample, u)) + gain);
    });
  });
}

/// The counts of the classes `k`, summed over all cells that share each of some `rows` of `own`.
struct ClassCounts {
  Projection own, other;
  bool by_frames;  ///< Whether `own` is am.
  Span rows, k;
  Tiling others;
  Tensor log_totals, px, py, labels;

  /// A value of the cells `rows` by `with`, from a tensor that has a row for each column.
  Tile of_cells(const Tensor& tensor, const Span& with) const {
    const Span& u = by_frames ? with : rows;
    const Tile exists = column(u.index()) < tensor.shape(1);  // px lacks the last column
    const Tile x = load(tensor, {own.sample, u, by_frames ? rows : with}, exists);
    return by_frames ? x.T() : x;
  }
  Tile occupancy(const Span& with) const { return of_cells(px, with) + of_cells(py, with); }

  /// Each row's total of `px` or of `py`.
  Tile total(const Tensor& posteriors) const {
    Variable result(zeros({rows}, py.dtype()));
    steps(others, [&](Span with) { result += sum(of_cells(posteriors, with), 1); });
    return column(result.get());
  }

  /// How often the path emits each class as a label.
  Tile emitted_labels() const {
    const auto one_hot = [&](const Span& u) {
      return (labels(own.sample, u, new_axis) == k.index().to(DType::Int32)).to(py.dtype());
    };
    if (!by_frames) return one_hot(rows) * total(px);
    Variable result(zeros({rows, k}, py.dtype()));
    steps(others, [&](Span with) { result += dot(of_cells(px, with), one_hot(with)); });
    return result.get();
  }

  /// The counts that the softmax of am + lm expects, in the cells that do not underflow.
  Tile expected() const {
    Variable result(zeros({rows, k}, py.dtype()));
    steps(others, [&](Span with) {
      const Tile log_total = of_cells(log_totals, with);
      result += dot(where(underflows(log_total), 0, occupancy(with) * exp(-log_total)),
                    probability(other.shifted(with, k)));
    });
    return result.get() * probability(own.shifted(rows, k));
  }

  /// Calls `add` with the expected counts of the other cells, a row of `other` at a time.
  void for_each_underflow(const std::function<void(const Tile&)>& add) const {
    steps(others, [&](Span with) {
      when(max(underflows(of_cells(log_totals, with))), [&] {
        range(with.start(), with.stop(), 1, [&](Tile row) {
          const Span line = Span(0, 1) + row;
          const Tile log_total = of_cells(log_totals, line);
          const Tile weight = where(underflows(log_total), occupancy(line), 0);
          when(max(weight) > 0, [&] {
            add(weight * probability(own.shifted(rows, k) + other.shifted(line, k) - log_total));
          });
        });
      });
    });
  }
};

// As in Cells::differentiate, each of the three softmaxes gives a logit its expected count less its
// emitted count. The terms meet in `gradient`, since a GPU has registers for only one at a time.
void write_simple_gradient(const SimpleJoint<>& joint, const Tensor& log_totals, const Tensor& px,
                           const Tensor& py, const Tensor& grad_costs, const bool& of_am,
                           const Tensor& gradient, const MaybeTensor& grad_unigram) {
  if (grad_unigram) (*grad_unigram)(all) = 0;
  const Tiling parts = {gradient.shape(1), kRowsPerTile};
  const Tiling classes = {gradient.shape(2), classes_per_tile(py.dtype())};
  grid(gradient.shape(0), [&](Tile sample) {
    tiles(parts, classes, [&](Span part, Span k) {
      const auto [am, lm] = am_and_lm(joint, sample);
      const Projection& own = of_am ? am : lm;
      const Projection& other = of_am ? lm : am;
      const Tile scale = grad_costs(sample);
      const Tile frames = where(scale == 0, 0, joint.sizes(sample, 0).to(DType::Int64));
      const Tile columns = where(frames == 0, 0, joint.sizes(sample, 1).to(DType::Int64) + 1);
      const Span rows = head(part, (of_am ? frames : columns) - part.start());
      const Span with = head(Span(0, other.logits.shape(1)), of_am ? columns : frames);
      const ClassCounts counts = {own,        other, of_am, rows,        k, {with, kRowsPerTile},
                                  log_totals, px,    py,    joint.labels};

      const Tile blanks = counts.total(py);
      const Tile occupancy = blanks + counts.total(px);
      const Tile emitted = counts.emitted_labels() + where(k.index() == joint.blank, blanks, 0);
      const Tile of_both = joint_scale(joint) * scale;
      Tile slope = -of_both * emitted;
      if (!of_am || grad_unigram) {
        const Tile alone = (of_am ? joint.am_only_scale : joint.lm_only_scale) * scale *
                           (occupancy * probability(own.alone(rows, k)) - emitted);
        if (grad_unigram) accumulate(*grad_unigram, {k}, sum(alone, 0));
        slope = slope + alone;
      }
      gradient(sample, rows, k) = slope;
      gradient(sample, Span(rows.stop(), part.stop()), k) = 0;
      const auto add = [&](const Tile& expected) {
        gradient(sample, rows, k) += of_both * expected;
      };
      add(counts.expected());
      counts.for_each_underflow(add);
    });
  });
}

/// A parallel loop over all rows of `logits`, padding included.
void for_each_rows(const Tensor& logits, const std::function<void(Tile, Span)>& body) {
  grid(logits.shape(0), [&](Tile sample) {
    tiles({logits.shape(1), cells_per_tile(logits.shape(2))},
          [&](Span rows) { body(sample, rows); });
  });
}

}  // namespace

const Kernel& normalise_rows() {
  static const Kernel kernel("simple_normalise_rows", {"logits", "prior", "normalisers"},
                             [](Tensor logits, MaybeTensor prior, Tensor normalisers) {
                               for_each_rows(logits, [&](const Tile& sample, const Span& rows) {
                                 const Tile x = logits(sample, rows, all).to(normalisers.dtype());
                                 const Tile largest = max(x, 1);
                                 const Tile shifted = x - column(largest);
                                 normalisers(sample, kRowMax, rows) = largest;
                                 normalisers(sample, kRowLogSum, rows) =
                                     logsumexp(prior ? shifted + (*prior)(all) : shifted, 1);
                               });
                             });
  return kernel;
}

const Kernel& sum_unigram() {
  static const Kernel kernel("simple_sum_unigram", {"lm", "lm_rows", "unigram"},
                             [](Tensor lm, Tensor lm_rows, Tensor unigram) {
                               tiles({lm.shape(2), classes_per_tile(unigram.dtype())}, [&](Span k) {
                                 Variable total(full({k}, kImpossible, DType::Float64));
                                 range(lm.shape(0), [&](Tile sample) {
                                   steps({lm.shape(1), kRowsPerTile}, [&](Span u) {
                                     const Projection side = {lm, lm_rows, {}, sample};
                                     total = logaddexp(total.get(), logsumexp(side.alone(u, k), 0));
                                   });
                                 });
                                 unigram(k) = total.get();
                               });
                             });
  return kernel;
}

const Kernel& score_simple() {
  static const Kernel kernel =
      make_kernel("simple_score", write_simple_weights, {"delay_penalty", "log_totals", "weights"});
  return kernel;
}

const Kernel& copy_occupancies() {
  static const Kernel kernel(
      "simple_copy_occupancies", {"sizes", "posteriors", "scales", "px", "py"},
      [](Tensor sizes, Tensor posteriors, Tensor scales, Tensor px, Tensor py) {
        grid(py.shape(0), py.shape(1), [&](Tile sample, Tile u) {
          const Lattice lattice(sizes, sample, posteriors);
          const auto copy = [&](const Arcs& arcs, const Tensor& to) {
            const Tile exists = (scales(sample) != 0) & (u + arcs.labels <= lattice.labels);
            const Tile t = arange(to.shape(2));
            const Tile wanted = exists & (t < lattice.frames);
            to(sample, u, all) = load(posteriors, lattice.leaving(arcs, t, u), wanted);
          };
          const Topology topology = topology_of({}, {});
          copy(topology[0], py);
          when(u < px.shape(1), [&] { copy(topology[1], px); });
        });
      });
  return kernel;
}

const Kernel& gradient_simple() {
  static const Kernel kernel =
      make_kernel("simple_gradient", write_simple_gradient,
                  {"log_totals", "px", "py", "grad_costs", "of_am", "gradient", "grad_unigram"});
  return kernel;
}

const Kernel& gradient_unigram() {
  static const Kernel kernel(
      "simple_gradient_unigram", {"lm", "lm_rows", "unigram", "grad_unigram", "grad_lm"},
      [](Tensor lm, Tensor lm_rows, Tensor unigram, Tensor grad_unigram, Tensor grad_lm) {
        for_each_rows(lm, [&](const Tile& sample, const Span& u) {
          const Span k(0, lm.shape(2));
          const Tile x = Projection{lm, lm_rows, {}, sample}.alone(u, k);
          const Tile share = where(x == kImpossible, 0, probability(x - unigram(k)));
          const Tile pull = share * grad_unigram(k);
          grad_lm(sample, u, k) += pull - probability(x) * sum(pull, 1, keepdims);
        });
      });
  return kernel;
}

}  // namespace tilewright::ops::transducer
