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
      logits_(std::move(logits)),
      topology_(topology_of(layer_.durations, layer_.big_blanks)) {}

std::vector<Span> Cells::heads() const {
  const Tile classes = logits_.tensor.shape(-1);
  if (!layer_.durations) return {Span(0, classes)};
  const Span durations(0, layer_.durations->shape(0));
  const Tile tokens = classes - durations.size();
  return {Span(0, tokens), durations + tokens};
}

Tile Cells::logits_at(const Index& row, const Index& classes) const {
  const Tile x = load(logits_.tensor, logits_.at(row, classes));
  return layer_.bias ? x + load(*layer_.bias, {classes}) : x.to(arithmetic_type(x.dtype()));
}

void Cells::score(const Tile& sigma, const Tensor& weights) const {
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
  const Arcs& blanks = topology_[0];
  const Tile blank = token(layer_.big_blanks ? layer_.blank - column(blanks.slots) : layer_.blank);
  const Tile label = token(layer_.labels(lattice_.sample, u_));
  store(weights, lattice_.in_frame(blanks, t_, u_), blank + duration - sigma);
  store(weights, lattice_.in_frame(topology_[1], t_, u_), label + duration - sigma);
}

Tile Cells::expected(int head, const Tile& occupancy) const {
  if (!layer_.normalisers) return 0;
  const Tile largest = load(*layer_.normalisers, normaliser(head, kMax));
  const Tile total = load(*layer_.normalisers, normaliser(head, kSum));
  return exp(logits_at(logits_.rows, heads()[head]) - column(largest)) * column(occupancy / total);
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
  const Span tokens = heads()[kTokens];
  Tile chosen = 0;
  const auto choose = [&](const Tile& token, const Tile& posterior) {
    const Tile classes = tokens.index().to(DType::Int32);
    chosen = where(classes == column(token.to(DType::Int32)), column(posterior), chosen);
  };
  // The label goes first: the last column's placeholder label may equal a blank, which must win.
  choose(layer_.labels(lattice_.sample, u_), label);
  if (layer_.big_blanks) {
    for (int i = 0; i <= specialize(layer_.big_blanks->shape(0)); ++i)
      choose(layer_.blank - i, blanks(i) * early_scale);
  } else {
    choose(layer_.blank, blank);
  }
  const Tile slope = expected(kTokens, blank + label) - chosen;
  store(out.tensor, out.at(out.rows, tokens),
        clamped ? clamp(slope, -bound, bound) * scale : slope);

  if (!layer_.durations) return;
  const Tile by_duration = (blanks + labels) * scale;  // without FastEmit or clamping
  store(out.tensor, out.at(out.rows, heads()[kDurations]),
        expected(kDurations, sum(by_duration, 0)) - by_duration.T());
}

}  // namespace tilewright::ops::transducer
