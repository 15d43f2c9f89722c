// Queries against a list of sources. A token is finished before the next begins, so each of its
// vectors comes from memory once, and from the cache for every later use.

#include <limits>

#include "norm.h"
#include "operands.h"
#include "tilewright/attn_res.h"

namespace tilewright::ops {
namespace {

using namespace depth;

/// A softmax-weighted sum that takes its terms one at a time.
class RunningMix {
 public:
  RunningMix(int64_t width, DType real)
      : peak_(full({}, -std::numeric_limits<double>::infinity(), real)),
        mass_(zeros({}, real)),
        sum_(zeros({width}, real)) {}

  void add(const Tile& score, const Tile& source) {
    // One of the old terms and the new one keeps its scale, so one exponential serves.
    const Tile rises = score > peak_;
    const Tile ratio = exp(-abs(score - peak_));
    const Tile old_share = where(rises, ratio, 1);
    const Tile new_share = where(rises, 1, ratio);
    peak_ = maximum(peak_, score);
    mass_ = mass_ * old_share + new_share;
    sum_ = sum_ * old_share + source * new_share;
  }

  Tile mix() const { return sum_ * (1 / mass_); }
  Tile log_sum() const { return peak_ + log(mass_); }

  /// Not exp(score - log_sum), in which a large peak would round the mass away.
  Tile weight_of(const Tile& score) const { return exp(score - peak_) / mass_; }

 private:
  Variable peak_;
  Variable mass_;
  Variable sum_;
};

void mix_forward(const Tensor& rows, const std::optional<Tensor>& gain, const Tile& eps,
                 const TensorList& first, const std::optional<TensorList>& others,
                 const TensorList& mixes, const Tensor& log_sums, const Tensor& weights,
                 const Tensor& scores, const Tensor& scales) {
  const Tokens tokens(first[0]);
  const Sources sources(first, others);
  const Queries queries(rows, tokens, gain.has_value());
  const OutputNorm norm(tokens, gain, eps);
  sources.expect_rows("", tokens, sources);
  tokens.expect_rows("mixes", mixes, queries.count());
  tokens.expect("log_sums", log_sums, {queries.count()});
  tokens.expect("weights", weights, {queries.count(), sources.count()});
  tokens.expect("scores", scores, {queries.count(), sources.count()});
  tokens.expect("scales", scales, {sources.count()});
  const DType real = rows.dtype();

  // With a running softmax a source is used up at once, while even a small cache still holds it.
  const auto mix_for_one = [&](const Token& token) {
    RunningMix running(tokens.width(), real);
    sources.for_each(token, [&](const Sources::Place& i, const Tile& stored) {
      const Tile source = stored.to(real);
      const Tile scale = inverse_rms(source, eps);
      const Tile score = scale * sum(queries[0] * source);
      running.add(score, source);
      store(scales, token.at({i.number}), scale);
      store(scores, token.at({0, i.number}), score);
    });
    store(mixes[0], token.row(), norm(running.mix()));
    store(log_sums, token.at({0}), running.log_sum());
    store(weights, token.at({0}), running.weight_of(load(scores, token.at({0}))));
  };

  // Several queries go back to each source anyway, so they take all the scores first.
  const auto mix_for_several = [&](const Token& token) {
    const Variable squares(zeros({sources.count()}, real));
    const Variable products(zeros({queries.count(), sources.count()}, real));
    sources.for_each(token, [&](const Sources::Place& i, const Tile& stored) {
      const Tile source = stored.to(real);
      squares(i.number) = mean(source * source);
      queries.for_each([&](const Tile& q) { products(q, i.number) = sum(queries[q] * source); });
    });
    const Tile scale = rsqrt(squares + eps);
    const Tile score = products * scale;
    const Tile peak = max(score, 1, keepdims);
    const Tile term = exp(score - peak);
    const Tile mass = sum(term, 1, keepdims);
    const Variable weight(term / mass);
    store(scales, token.at(), scale);
    store(scores, token.at(), score);
    store(weights, token.at(), weight);
    store(log_sums, token.at({all, new_axis}), peak + log(mass));
    queries.for_each(
        [&](const Tile& q) { store(mixes[q], token.row(), sources.mix(token, weight(q))); });
  };

  tokens.for_each(queries.single() ? TokenBody(mix_for_one) : mix_for_several);
}

void mix_backward(const Tensor& rows, const std::optional<Tensor>& gain, const Tile& eps,
                  const TensorList& first, const std::optional<TensorList>& others,
                  const Tensor& weights, const Tensor& scores, const Tensor& scales,
                  const TensorList& dmixes, const Tensor& dlog_sums, const Tensor& dweights,
                  const TensorList& dfirst, const std::optional<TensorList>& dothers,
                  const Tensor& dqueries, const std::optional<Tensor>& dgain) {
  const Tokens tokens(first[0]);
  const Sources sources(first, others);
  const Sources dsources(dfirst, dothers);
  const Queries queries(rows, tokens, gain.has_value());
  const OutputNorm norm(tokens, gain, eps);
  sources.expect_rows("", tokens, sources);
  dsources.expect_rows("d", tokens, sources);
  tokens.expect_rows("dmixes", dmixes, queries.count());
  tokens.expect("dlog_sums", dlog_sums, {queries.count()});
  tokens.expect("weights", weights, {queries.count(), sources.count()});
  tokens.expect("dweights", dweights, {queries.count(), sources.count()});
  tokens.expect("scores", scores, {queries.count(), sources.count()});
  tokens.expect("scales", scales, {sources.count()});
  expect_shape("dqueries", dqueries, rows.shape());
  expect_together("gain and dgain", gain.has_value(), dgain.has_value());
  tokens.expect_vector("dgain", dgain);
  const DType real = rows.dtype();
  const Span each_query(0, queries.count());
  const Span each_source(0, sources.count());

  tokens.for_each_run([&](const Run& run) {
    const Variable run_dqueries(zeros({each_query, tokens.width()}, real));
    Variable run_dgain(zeros({tokens.width()}, real));
    run([&](const Token& token) {
      const Indices pairs = token.at({each_query, each_source});
      const Tile weight = load(weights, pairs);

      // The norm's gradient needs the mix, which is cheaper to make again than to keep.
      std::optional<Variable> before_norm;
      if (gain) {
        const Tile mix = sources.mix(token, weight(0));
        before_norm.emplace(norm.backward(mix, load(dmixes[0], token.row()), run_dgain));
      }
      const auto dmix = [&](const Tile& q) {
        return before_norm ? before_norm->get() : load(dmixes[q], token.row()).to(real);
      };

      const Variable dweight(load(dweights, pairs));
      sources.for_each(token, [&](const Sources::Place& i, const Tile& source) {
        queries.for_each([&](const Tile& q) {
          dweight(q, i.number) = sum(dmix(q) * source) + dweight(q, i.number);
        });
      });

      const Tile dscore = weight * (dweight - sum(weight * dweight, 1, keepdims) +
                                    load(dlog_sums, token.at({each_query, new_axis})));
      const Tile scale = load(scales, token.at({each_source}));
      const Variable dproduct(dscore * scale);  // of sum(query * source)
      const Variable shrink(sum(dproduct * load(scores, pairs), 0) * scale / tokens.width());

      sources.for_each(token, [&](const Sources::Place& i, const Tile& source) {
        Variable dsource(-shrink(i.number) * source);
        queries.for_each([&](const Tile& q) {
          dsource += weight(q, i.number) * dmix(q) + dproduct(q, i.number) * queries[q];
          run_dqueries(q, all) = run_dqueries(q, all) + dproduct(q, i.number) * source;
        });
        store(dsources[i], token.row(), dsource);
      });
    });
    accumulate(dqueries, {each_query, tokens.columns()}, run_dqueries);
    if (dgain) accumulate(*dgain, {tokens.columns()}, run_dgain);
  });
}

}  // namespace

const Kernel& attn_res() {
  static const Kernel kernel("attn_res",
                             {"queries", "gain", "eps", "sources", "others", "mixes", "log_sums",
                              "weights", "scores", "scales"},
                             mix_forward);
  return kernel;
}

const Kernel& attn_res_backward() {
  static const Kernel kernel(
      "attn_res_backward",
      {"queries", "gain", "eps", "sources", "others", "weights", "scores", "scales", "dmixes",
       "dlog_sums", "dweights", "dsources", "dothers", "dqueries", "dgain"},
      mix_backward);
  return kernel;
}

}  // namespace tilewright::ops
