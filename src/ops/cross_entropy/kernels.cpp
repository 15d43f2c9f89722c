// With q the smoothed and weighted one-hot target, L the logsumexp of the logits z, p their
// softmax, and D and n the divisors, a row's loss and its gradient are
//
//   sum(q (L - z)) / D + z_loss L^2 / n        (sum(q) / D + 2 z_loss L / n) p - q / D

#include "ops/cross_entropy/kernels.h"

#include <limits>

#include "tilewright/control.h"
#include "tilewright/operations.h"

namespace tilewright::ops::cross_entropy {
namespace {

using MaybeTensor = std::optional<Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kRowsInStep = 1024;

// The rows of `partials`: a chunk's largest logit m, and its sums of exp(z - m), w (m - z) and w.
// The last two serve label smoothing.
constexpr int kLargest = 0;
constexpr int kExponentials = 1;
constexpr int kShortfall = 2;
constexpr int kWeights = 3;

// The rows of `terms`, after the row's largest logit: the factors on exp(z - largest), on the
// target's class, and on each class's weight.
constexpr int kOnSoftmax = 1;
constexpr int kOnTarget = 2;
constexpr int kOnWeights = 3;

Tile by_row(const Tile& values) { return values(all, new_axis); }

Tile weights_of(const Targets<>& targets, const Index& classes, DType real) {
  return targets.class_weights ? load(*targets.class_weights, {classes}).to(real) : 1;
}

Tile batch_rows(const KeptRows<>& kept, const Span& i) { return kept.rows(i + kept.first_row); }

/// Logits, and their derivatives with respect to the products.
struct Capped {
  Tile value;
  Tile slope;
};

Capped logits_at(const Logits<>& in, const Index& rows, const Index& classes) {
  const DType real = arithmetic_type(in.products.dtype());
  const Tile products = load(in.products, {rows, classes}).to(real);
  const Tile linear = in.bias ? products + load(*in.bias, {classes}).to(real) : products;
  if (!specialize(in.softcap > 0)) return {linear * in.scale, in.scale};
  const Tile unit = tanh(linear * (in.scale / in.softcap));
  return {unit * in.softcap, (1 - unit * unit) * in.scale};
}

void write_kept_rows(const Targets<>& targets, const Tile& classes, const Tile& ignore_index,
                     const Tile& is_mean, const Tensor& rows, const Tensor& summary,
                     const Tensor& divisors) {
  const Tile batch = rows.shape(0);
  Variable count(zeros({}, DType::Int64));
  Variable first_bad(full({}, batch, DType::Int64));
  Variable weight(zeros({}, DType::Float64));
  steps({batch, kRowsInStep}, [&](Span i) {
    const Tile target = targets.target(i).to(DType::Int64);
    const Tile is_class = (target >= 0) & (target < classes);
    const Tile is_wanted = target != ignore_index;
    const Tile is_kept = is_class & is_wanted;
    store(rows, {count.get() + cumsum(is_kept, 0) - 1}, i.index(), is_kept);
    count += sum(is_kept);
    first_bad = minimum(first_bad, min(where(is_wanted & !is_class, i.index(), batch)));
    const auto& weights = targets.class_weights;
    weight += sum((weights ? load(*weights, {target}, is_kept) : is_kept).to(DType::Float64));
  });
  summary(0) = count.get();
  summary(1) = first_bad.get();
  summary(2) = load(targets.target, {first_bad.get()}, first_bad.get() < batch);
  divisors(0) = where(is_mean != 0, weight, 1);
  divisors(1) = where(is_mean != 0, count, 1);
}

void write_block_input(const KeptRows<>& kept, const Tensor& input, const Tensor& block) {
  tiles(block.shape(0), [&](Span i) { block(i, all) = input(batch_rows(kept, i), all); });
}

void add_block_gradient(const KeptRows<>& kept, const Tensor& block, const Tensor& gradient) {
  tiles(block.shape(0), [&](Span i) { gradient(batch_rows(kept, i), all) += block(i, all); });
}

/// A parallel loop over a block. Splitting the classes lets it read memory in order, whichever axis
/// of the products is contiguous.
void for_each_chunk(const Logits<>& in, const Chunking& chunking,
                    const std::function<void(Span, Span)>& body) {
  tiles({in.products.shape(0), chunking.tile_rows}, {in.products.shape(1), chunking.chunk}, body);
}

void write_losses(const KeptRows<>& kept, const Targets<>& targets, const Logits<>& in,
                  const Objective<>& objective, const Chunking& chunking,
                  const MaybeTensor& upstream, const Tensor& partials, const Tensor& terms,
                  const Tensor& losses) {
  const DType real = terms.dtype();
  const bool is_smoothed = specialize(objective.smoothing > 0);
  for_each_chunk(in, chunking, [&](Span i, Span j) {
    const Tile chunk = floor_divide(j.start(), chunking.chunk);
    const Tile z = logits_at(in, i, j).value;
    const Tile largest = max(z, 1);
    const Tile shift = by_row(where(largest == -kInfinity, 0, largest));
    partials(kLargest, chunk, i) = largest;
    partials(kExponentials, chunk, i) = sum(exp(z - shift), 1);
    if (!is_smoothed) return;
    const Tile weights = weights_of(targets, j, real) * full({j}, 1, real);
    partials(kShortfall, chunk, i) = sum(weights * (shift - z), 1);
    partials(kWeights, chunk, i) = sum(weights);
  });

  tiles({in.products.shape(0), 16}, [&](Span i) {
    const Tile largest = max(partials(kLargest, all, i), 0);
    const Tile gaps = largest - partials(kLargest, all, i);
    const Tile exponentials = sum(partials(kExponentials, all, i) * exp(-gaps), 0);
    // Kept apart from `largest`, since their sum would lose digits when that is large.
    const Tile log_sum = log(exponentials);

    const Tile rows = batch_rows(kept, i);
    const Tile target = targets.target(rows).to(DType::Int64);
    const Tile share = (1 / objective.divisors(0)).to(real);
    const Tile on_target = weights_of(targets, target, real) * (share * (1 - objective.smoothing));
    const Tile on_weights = share * (objective.smoothing / in.products.shape(1));
    Tile loss = on_target * (largest - logits_at(in, i.index(), target).value + log_sum);
    Tile on_softmax = on_target;
    if (is_smoothed) {
      const Tile weights = partials(kWeights, all, i);
      loss = loss + on_weights * sum(partials(kShortfall, all, i) + weights * (gaps + log_sum), 0);
      on_softmax = on_softmax + on_weights * sum(weights, 0);
    }
    if (specialize(objective.z_loss > 0)) {
      const Tile half_slope =
          (objective.z_loss / objective.divisors(1)).to(real) * (largest + log_sum);
      loss = loss + half_slope * (largest + log_sum);
      on_softmax = on_softmax + 2 * half_slope;
    }
    losses(rows) = loss;

    const Tile factor = upstream ? (*upstream)(rows).to(real) : 1;
    terms(kLargest, i) = largest;
    terms(kOnSoftmax, i) = factor * on_softmax / exponentials;
    terms(kOnTarget, i) = factor * on_target;
    terms(kOnWeights, i) = factor * on_weights;
  });
}

void write_logit_gradient(const KeptRows<>& kept, const Targets<>& targets, const Logits<>& in,
                          const Objective<>& objective, const Chunking& chunking,
                          const Tensor& terms) {
  for_each_chunk(in, chunking, [&](Span i, Span j) {
    const auto term = [&](int row) { return by_row(terms(row, i)); };
    const Capped z = logits_at(in, i, j);
    const Tile target = by_row(targets.target(batch_rows(kept, i)).to(DType::Int32));
    Tile wanted = where(j.index().to(DType::Int32) == target, term(kOnTarget), 0);
    if (specialize(objective.smoothing > 0))
      wanted = wanted + term(kOnWeights) * weights_of(targets, j, terms.dtype());
    in.products(i, j) = (term(kOnSoftmax) * exp(z.value - term(kLargest)) - wanted) * z.slope;
  });
}

void write_total(const Tensor& losses, const Tile& start, const Tensor& loss) {
  Variable total(full({}, start, DType::Float64));
  steps({losses.shape(0), kRowsInStep},
        [&](Span i) { total += sum(losses(i).to(DType::Float64)); });
  store(loss, {}, total);
}

}  // namespace

const Kernel& select_rows() {
  static const Kernel kernel =
      make_kernel("cross_entropy_select_rows", write_kept_rows,
                  {"classes", "ignore_index", "is_mean", "rows", "summary", "divisors"});
  return kernel;
}

const Kernel& clear() {
  static const Kernel kernel("cross_entropy_clear", {"losses"}, [](Tensor losses) {
    tiles(losses.shape(0), [&](Span i) { losses(i) = 0; });
  });
  return kernel;
}

const Kernel& gather_rows() {
  static const Kernel kernel =
      make_kernel("cross_entropy_gather_rows", write_block_input, {"input", "block"});
  return kernel;
}

const Kernel& score() {
  static const Kernel kernel =
      make_kernel("cross_entropy_score", write_losses, {"upstream", "partials", "terms", "losses"});
  return kernel;
}

const Kernel& differentiate() {
  static const Kernel kernel =
      make_kernel("cross_entropy_differentiate", write_logit_gradient, {"terms"});
  return kernel;
}

const Kernel& scatter_rows() {
  static const Kernel kernel =
      make_kernel("cross_entropy_scatter_rows", add_block_gradient, {"block", "gradient"});
  return kernel;
}

const Kernel& total() {
  static const Kernel kernel =
      make_kernel("cross_entropy_total", write_total, {"losses", "start", "loss"});
  return kernel;
}

}  // namespace tilewright::ops::cross_entropy
