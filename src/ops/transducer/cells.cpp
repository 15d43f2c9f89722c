#include "ops/transducer/cells.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int kTokens = 0;
constexpr int kDurations = 1;

// The two parts of a normaliser. A single logsumexp would lose digits when the maximum is large.
constexpr int kMax = 0;
constexpr int kSum = 1;

}  // namespace

Indices CellRows::at(const Index& row, const Index& classes) const {
  Indices index = outer;
  index.insert(index.end(), {row, classes});
  return index;
}

Cells::Cells(Layer layer, Lattice lattice, const Tile& t, Span u, CellRows logits)
    : layer_(std::move(layer)),
      lattice_(std::move(lattice)),
      t_(t),
      u_(std::move(u)),
      in_window_(u_ - lattice_.window_start(layer_.ranges, t)),
      logits_(std::move(logits)),
      topology_(topology_of(layer_.durations, layer_.big_blanks)) {}

std::vector<Span> Cells::heads() const {
  const Tile classes = logits_.tensor.shape(-1);
  if (!layer_.durations) return {Span(0, classes)};
  const Span durations(0, layer_.durations->shape(0));
  const Tile tokens = classes - durations.size();
  return {Span(0, tokens), durations + tokens};
}

Tile Cells::blank_tokens() const {
  return layer_.big_blanks ? layer_.blank - column(topology_[0].slots) : layer_.blank;
}

Tile Cells::logits_at(const Index& row, const Index& classes) const {
  const Tile x = load(logits_.tensor, logits_.at(row, classes));
  return layer_.bias ? x + load(*layer_.bias, {classes}) : x.to(arithmetic_type(x.dtype()));
}

void Cells::score(const Tile& sigma, const Tile& delay_penalty, const Tensor& weights) const {
  // Stores a head's normalisers, and returns a function from its classes to log-probabilities.
  const auto log_softmax = [&](int head) {
    Tile largest = 0;
    Tile log_sum = 0;
    if (layer_.normalisers) {
      const Tile x = logits_at(logits_.rows, heads()[head]);
      largest = max(x, 1);
      const Tile total = sum(exp(x - column(largest)), 1);
      store(*layer_.normalisers, normaliser(head, kMax), largest);
      store(*layer_.normalisers, normaliser(head, kSum), total);
      log_sum = log(total);
    }
    return [this, largest, log_sum](const Tile& classes) {
      return logits_at(logits_.rows.index(), classes) - largest - log_sum;
    };
  };
  const auto token = log_softmax(kTokens);
  const Tile duration =
      layer_.durations ? log_softmax(kDurations)(column(heads()[kDurations].index())) : 0;
  const Tile blank = token(blank_tokens());
  const Tile gain = delay_penalty * lattice_.earliness(t_.to(blank.dtype()));
  const Tile label = token(layer_.labels(lattice_.sample, u_)) + gain;
  store(weights, lattice_.in_frame(topology_[0], t_, u_), blank + duration - sigma);
  store(weights, lattice_.in_frame(topology_[1], t_, u_), label + duration - sigma);
}

Tile Cells::expected(int head, const Index& row, const Index& classes,
                     const Tile& occupancy) const {
  if (!layer_.normalisers) return 0;
  const Tile largest = load(*layer_.normalisers, normaliser(head, kMax));
  const Tile total = load(*layer_.normalisers, normaliser(head, kSum));
  const Tile x = logits_at(row, classes);
  const bool by_rows = std::holds_alternative<Span>(row);  // or else the cells are the last axis
  const auto for_each_cell = [&](const Tile& value) { return by_rows ? column(value) : value; };
  return exp(x - for_each_cell(largest)) * for_each_cell(occupancy / total);
}

// A logit's gradient is its softmax probability times the cell's occupancy, minus the posteriors of
// the arcs that emit its class.
void Cells::differentiate(const Tensor& posteriors, const Tile& fastemit_lambda, const Tile& bound,
                          const Tile& scale, const CellRows& out) const {
  const Tile blanks = load(posteriors, lattice_.in_frame(topology_[0], t_, u_));
  const Tile labels = load(posteriors, lattice_.in_frame(topology_[1], t_, u_));

  // Scaling a cell's posteriors is cheaper than scaling all its classes, but clamping must come
  // first.
  const bool clamped = specialize(bound > 0);
  const Tile early_scale = clamped ? 1 : scale;
  const Tile blank = sum_of_arcs(blanks) * early_scale;
  const Tile label = sum_of_arcs(labels) * ((1 + fastemit_lambda) * early_scale);
  const auto finished = [&](const Tile& slope) {
    return clamped ? clamp(slope, -bound, bound) * scale : slope;
  };
  // All classes are written as if no arc emitted them, and then the few that one does are written
  // again. Those are computed first, since `out` may be the logits.
  const Tile occupancy = blank + label;
  const auto of_emitted = [&](const Tile& token, const Tile& posterior) {
    return finished(expected(kTokens, logits_.rows.index(), token, occupancy) - posterior);
  };
  const Tile label_token = layer_.labels(lattice_.sample, u_);
  const Tile of_label = of_emitted(label_token, label);
  const Tile of_blank =
      of_emitted(blank_tokens(), layer_.big_blanks ? blanks * early_scale : blank);
  const Span tokens = heads()[kTokens];
  store(out.tensor, out.at(out.rows, tokens),
        finished(expected(kTokens, logits_.rows, tokens, occupancy)));
  // The label goes first: the last column's placeholder label may equal a blank, which must win.
  store(out.tensor, out.at(out.rows.index(), label_token), of_label);
  store(out.tensor, out.at(out.rows.index(), blank_tokens()), of_blank);

  if (!layer_.durations) return;
  const Tile by_duration = (blanks + labels) * scale;  // without FastEmit or clamping
  store(out.tensor, out.at(out.rows, heads()[kDurations]),
        expected(kDurations, logits_.rows, heads()[kDurations], sum(by_duration, 0)) -
            by_duration.T());
}

}  // namespace tilewright::ops::transducer
