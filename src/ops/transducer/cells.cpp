#include "ops/transducer/cells.h"

#include <map>

namespace tilewright::ops::transducer {
namespace {

/// A value for each cell, as a column beside the cells' rows of logits.
Tile beside(const Tile& x) { return x.rank() == 0 ? x : x(all, new_axis); }

}  // namespace

Indices Rows::at(const Index& row, const Index& column) const {
  Indices index = outer;
  index.insert(index.end(), {row, column});
  return index;
}

Cells::Cells(Layer layer, Lattice lattice, Tile t, Span u, Rows logits)
    : layer_(std::move(layer)),
      lattice_(std::move(lattice)),
      t_(std::move(t)),
      u_(std::move(u)),
      logits_(std::move(logits)),
      arcs_(arcs_of(layer_.durations, layer_.big_blanks)) {}

std::vector<Cells::Head> Cells::heads() const {
  const Tile classes = logits_.tensor.shape(-1);
  const Tile tokens = layer_.durations ? classes - specialize(layer_.durations->shape(0)) : classes;
  Use label = {layer_.labels(lattice_.sample, u_), {}};
  std::map<int, std::vector<int>> by_blank;
  std::map<int, std::vector<int>> by_duration;
  for (int i = 0; i < std::ssize(arcs_); ++i) {
    (arcs_[i].labels > 0 ? label.arcs : by_blank[arcs_[i].below_blank]).push_back(i);
    by_duration[arcs_[i].duration].push_back(i);
  }
  std::vector<Head> heads = {{Span(0, tokens), {label}}};
  for (const auto& [below, arcs] : by_blank) heads[0].uses.push_back({layer_.blank - below, arcs});
  if (!layer_.durations) return heads;
  heads.push_back({Span(tokens, classes), {}});
  for (const auto& [place, arcs] : by_duration) heads[1].uses.push_back({tokens + place, arcs});
  return heads;
}

Tile Cells::logits_at(const Index& row, const Index& classes) const {
  const Tile x = load(logits_.tensor, logits_.at(row, classes));
  return layer_.bias ? x + load(*layer_.bias, {classes}) : x.to(arithmetic_type(x.dtype()));
}

void Cells::score(const Tile& sigma, const Tensor& weights) const {
  std::vector<Tile> weight(arcs_.size(), -sigma);
  size_t normalisers = 0;
  for (const Head& head : heads()) {
    // Kept apart, since their sum would lose digits beside a large peak.
    Tile peak = 0;
    Tile log_sum = 0;
    if (layer_.normalisers) {
      const Tile x = logits_at(logits_.rows, head.classes);
      peak = max(x, 1);
      const Tile total = sum(exp(x - beside(peak)), 1);
      store(*layer_.normalisers, normaliser(normalisers++), peak);
      store(*layer_.normalisers, normaliser(normalisers++), total);
      log_sum = log(total);
    }
    for (const Use& use : head.uses) {
      const Tile log_probability = logits_at(logits_.rows.index(), use.choice) - peak - log_sum;
      for (const int arc : use.arcs) weight[arc] = weight[arc] + log_probability;
    }
  }
  lattice_.store_arcs(weights, weight, t_, u_);
}

void Cells::differentiate(const Tensor& flows, const Tile& fastemit_lambda, const Tile& bound,
                          const Tile& scale, const Rows& out) const {
  const std::vector<Tile> flow = lattice_.load_arcs(flows, arcs_.size(), t_, u_);
  const std::vector<Head> all_heads = heads();
  for (size_t h = 0; h < all_heads.size(); ++h) {
    const Head& head = all_heads[h];
    const bool of_tokens = h == 0;  // FastEmit and clamping leave the durations alone
    const bool clamped = of_tokens && specialize(bound > 0);
    const Tile classes = head.classes.index().to(DType::Int32)(new_axis, all);
    Tile occupancy = 0;
    Tile chosen = zeros({}, flows.dtype());
    for (const Use& use : head.uses) {
      Tile used = 0;
      for (const int arc : use.arcs) used = used + flow[arc];
      if (of_tokens && arcs_[use.arcs[0]].labels > 0) used = used * (1 + fastemit_lambda);
      if (!clamped) used = used * scale;
      occupancy = occupancy + used;
      // The label comes first, as its class means nothing in the last column and may be a blank's.
      chosen = where(classes == beside(use.choice.to(DType::Int32)), beside(used), chosen);
    }
    Tile expected = 0;
    if (layer_.normalisers) {
      const Tile peak = load(*layer_.normalisers, normaliser(2 * h));
      const Tile total = load(*layer_.normalisers, normaliser(2 * h + 1));
      expected =
          exp(logits_at(logits_.rows, head.classes) - beside(peak)) * beside(occupancy / total);
    }
    const Tile slope = expected - chosen;
    store(out.tensor, out.at(out.rows, head.classes),
          clamped ? clamp(slope, -bound, bound) * scale : slope);
  }
}

}  // namespace tilewright::ops::transducer
