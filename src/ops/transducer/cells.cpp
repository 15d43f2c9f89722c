#include "ops/transducer/cells.h"

namespace tilewright::ops::transducer {
namespace {

constexpr int kTokens = 0;
constexpr int kDurations = 1;

// The parts of a normaliser. They stay apart, since one number would lose digits to a large peak.
constexpr int kPeak = 0;
constexpr int kSum = 1;

}  // namespace

Indices Rows::at(const Index& row, const Index& classes) const {
  Indices index = outer;
  index.insert(index.end(), {row, classes});
  return index;
}

Cells::Cells(Layer layer, Lattice lattice, const Tile& t, Span u, Rows logits)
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
  // Normalises a head, and gives the function from its classes to their log-probabilities.
  const auto log_softmax = [&](int head) {
    Tile peak = 0;
    Tile log_sum = 0;
    if (layer_.normalisers) {
      const Tile x = logits_at(logits_.rows, heads()[head]);
      peak = max(x, 1);
      const Tile total = sum(exp(x - column(peak)), 1);
      store(*layer_.normalisers, normaliser(head, kPeak), peak);
      store(*layer_.normalisers, normaliser(head, kSum), total);
      log_sum = log(total);
    }
    return [this, peak, log_sum](const Tile& classes) {
      return logits_at(logits_.rows.index(), classes) - peak - log_sum;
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
  const Tile peak = load(*layer_.normalisers, normaliser(head, kPeak));
  const Tile total = load(*layer_.normalisers, normaliser(head, kSum));
  return exp(logits_at(logits_.rows, heads()[head]) - column(peak)) * column(occupancy / total);
}

// A logit's gradient is the flow that its softmax expects to choose it, less the flow that does.
void Cells::differentiate(const Tensor& flows, const Tile& fastemit_lambda, const Tile& bound,
                          const Tile& scale, const Rows& out) const {
  const Tile blanks = load(flows, lattice_.in_frame(topology_[0], t_, u_));
  const Tile labels = load(flows, lattice_.in_frame(topology_[1], t_, u_));

  // Unless the bound has to come first, scaling a cell's flows spares scaling all of its classes.
  const bool clamped = specialize(bound > 0);
  const Tile early = clamped ? 1 : scale;
  const Tile blank = sum_of_arcs(blanks) * early;
  const Tile label = sum_of_arcs(labels) * ((1 + fastemit_lambda) * early);
  const Span tokens = heads()[kTokens];
  Tile chosen = 0;
  const auto choose = [&](const Tile& token, const Tile& flow) {
    const Tile classes = tokens.index().to(DType::Int32);
    chosen = where(classes == column(token.to(DType::Int32)), column(flow), chosen);
  };
  choose(layer_.labels(lattice_.sample, u_), label);  // first: in the last column it may be a blank
  if (layer_.big_blanks) {
    for (int i = 0; i <= specialize(layer_.big_blanks->shape(0)); ++i)
      choose(layer_.blank - i, blanks(i) * early);
  } else {
    choose(layer_.blank, blank);
  }
  const Tile slope = expected(kTokens, blank + label) - chosen;
  store(out.tensor, out.at(out.rows, tokens),
        clamped ? clamp(slope, -bound, bound) * scale : slope);

  if (!layer_.durations) return;
  const Tile lasting = (blanks + labels) * scale;  // FastEmit and the bound leave these alone
  store(out.tensor, out.at(out.rows, heads()[kDurations]),
        expected(kDurations, sum(lasting, 0)) - lasting.T());
}

}  // namespace tilewright::ops::transducer
