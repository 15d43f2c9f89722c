// The kernels that mix a list of sources for one or more queries. Each token is finished before the
// next begins, so each of its vectors comes from memory once, and from the cache afterwards.

#include <limits>

#include "norm.h"
#include "ops/parameter_structs.h"
#include "tilewright/attn_res.h"

namespace tilewright::ops {
namespace {

using namespace residuals;

/// Two lists of sources, seen as one. A list has a single element type, but under autocast the
/// sources have two.
class Sources {
 public:
  Sources(const TensorList& first, const std::optional<TensorList>& second) : lists_{first} {
    if (second) lists_.push_back(*second);
  }

  Tile count() const {
    return lists_.size() == 1 ? lists_[0].size() : lists_[0].size() + lists_[1].size();
  }

  void expect_rows(const std::string& prefix, const Tokens& tokens, const Sources& model) const {
    expect_together("others and dothers", lists_.size() > 1, model.lists_.size() > 1);
    for (size_t i = 0; i < lists_.size(); ++i)
      tokens.expect_rows(prefix + (i == 0 ? "sources" : "others"), lists_[i],
                         model.lists_[i].size());
  }

  /// A source's index among all sources, its list, and its index in that list.
  struct Position {
    Tile number;
    size_t list;
    Tile member;
  };

  Tensor operator[](const Position& place) const { return lists_[place.list][place.member]; }

  /// Runs `body` on each source's vector for one token, in order, after the first `skipped`.
  void for_each(const Token& token, const std::function<void(const Position&, Tile)>& body,
                int skipped = 0) const {
    for (size_t list = 0; list < lists_.size(); ++list) {
      range(list == 0 ? skipped : 0, lists_[list].size(), 1, [&](const Tile& member) {
        const Position place = {list == 0 ? member : lists_[0].size() + member, list, member};
        body(place, load((*this)[place], token.row()));
      });
    }
  }

  /// One token's weighted sum of the sources. `weights` has an entry for each source.
  Tile mix(const Token& token, const Tile& weights) const {
    Variable total(weights(0) * load(lists_[0][0], token.row()));
    for_each(
        token, [&](const Position& i, const Tile& source) { total += weights(i.number) * source; },
        1);
    return total;
  }

 private:
  std::vector<TensorList> lists_;
};

/// The rows of an (s, d) tensor. One query is the common case, and gets code without a loop.
class Queries {
 public:
  Queries(const Tensor& rows, const Tokens& tokens, bool normed)
      : rows_(rows), columns_(tokens.columns()), single_(specialize(rows.shape(0) == 1)) {
    expect_shape("queries", rows, {count(), tokens.width()});
    if (normed && !single_) throw ArgumentError("a gain needs exactly one query");
  }

  bool single() const { return single_; }
  Tile count() const { return single_ ? Tile(1) : rows_.shape(0); }
  Tile operator[](const Tile& number) const { return rows_(number, columns_); }
  void for_each(const std::function<void(Tile)>& body) const {
    single_ ? body(0) : range(count(), body);
  }

 private:
  Tensor rows_;
  Span columns_;
  bool single_;
};

/// A softmax-weighted sum that takes its terms one at a time.
class RunningMix {
 public:
  RunningMix(int64_t width, DType real)
      : max_(full({}, -std::numeric_limits<double>::infinity(), real)),
        denominator_(zeros({}, real)),
        sum_(zeros({width}, real)) {}

  void add(const Tile& score, const Tile& source) {
    // Either the old terms or the new term keeps its scale, so one exponential is enough.
    const Tile is_new_max = score > max_;
    const Tile ratio = exp(-abs(score - max_));
    const Tile old_share = where(is_new_max, ratio, 1);
    const Tile new_share = where(is_new_max, 1, ratio);
    max_ = maximum(max_, score);
    denominator_ = denominator_ * old_share + new_share;
    sum_ = sum_ * old_share + source * new_share;
  }

  Tile mix() const { return sum_ * (1 / denominator_); }
  Tile log_sum() const { return max_ + log(denominator_); }

  /// exp(score - log_sum) would be inexact: a large maximum rounds the denominator's log away.
  Tile weight_of(const Tile& score) const { return exp(score - max_) / denominator_; }

 private:
  Variable max_;
  Variable denominator_;
  Variable sum_;
};

/// The inputs that the forward and backward kernels share.
struct MixInputs {
  Tensor queries;
  std::optional<Tensor> gain;
  Tile eps;
  TensorList sources;
  std::optional<TensorList> others;
  TILEWRIGHT_PARAMETERS(queries, gain, eps, sources, others)
};

/// The results of the forward kernel that the backward kernel reads.
struct SavedSoftmax {
  Tensor weights, scores, scales;
  TILEWRIGHT_PARAMETERS(weights, scores, scales)
};

struct MixGradients {
  TensorList dmixes;
  Tensor dlog_sums, dweights;
  TensorList dsources;
  std::optional<TensorList> dothers;
  Tensor dqueries;
  std::optional<Tensor> dgain;
  TILEWRIGHT_PARAMETERS(dmixes, dlog_sums, dweights, dsources, dothers, dqueries, dgain)
};

void mix_forward(const MixInputs& in, const TensorList& mixes, const Tensor& log_sums,
                 const SavedSoftmax& saved) {
  const Tokens tokens(in.sources[0]);
  const Sources sources(in.sources, in.others);
  const Queries queries(in.queries, tokens, in.gain.has_value());
  const OutputNorm norm(tokens, in.gain, in.eps);
  sources.expect_rows("", tokens, sources);
  tokens.expect_rows("mixes", mixes, queries.count());
  tokens.expect("log_sums", log_sums, {queries.count()});
  tokens.expect("weights", saved.weights, {queries.count(), sources.count()});
  tokens.expect("scores", saved.scores, {queries.count(), sources.count()});
  tokens.expect("scales", saved.scales, {sources.count()});
  const DType real = in.queries.dtype();

  // With an online softmax, all uses of a source are adjacent, so even a small cache holds it.
  const auto mix_for_one = [&](const Token& token) {
    RunningMix running(tokens.width(), real);
    sources.for_each(token, [&](const Sources::Position& i, const Tile& stored) {
      const Tile source = stored.to(real);
      const Tile scale = inverse_rms(source, in.eps);
      const Tile score = scale * sum(queries[0] * source);
      running.add(score, source);
      store(saved.scales, token.at({i.number}), scale);
      store(saved.scores, token.at({0, i.number}), score);
    });
    store(mixes[0], token.row(), norm(running.mix()));
    store(log_sums, token.at({0}), running.log_sum());
    store(saved.weights, token.at({0}), running.weight_of(load(saved.scores, token.at({0}))));
  };

  // Several queries read each source again anyway, so all the scores are computed first.
  const auto mix_for_several = [&](const Token& token) {
    const Variable squares(zeros({sources.count()}, real));
    const Variable products(zeros({queries.count(), sources.count()}, real));
    sources.for_each(token, [&](const Sources::Position& i, const Tile& stored) {
      const Tile source = stored.to(real);
      squares(i.number) = mean(source * source);
      queries.for_each([&](const Tile& q) { products(q, i.number) = sum(queries[q] * source); });
    });
    const Tile scale = rsqrt(squares + in.eps);
    const Tile score = products * scale;
    const Tile largest = max(score, 1, keepdims);
    const Tile term = exp(score - largest);
    const Tile denominator = sum(term, 1, keepdims);
    const Variable weight(term / denominator);
    store(saved.scales, token.at(), scale);
    store(saved.scores, token.at(), score);
    store(saved.weights, token.at(), weight);
    store(log_sums, token.at({all, new_axis}), largest + log(denominator));
    queries.for_each(
        [&](const Tile& q) { store(mixes[q], token.row(), sources.mix(token, weight(q))); });
  };

  tokens.for_each(queries.single() ? TokenBody(mix_for_one) : mix_for_several);
}

void mix_backward(const MixInputs& in, const SavedSoftmax& saved, const MixGradients& grads) {
  const Tokens tokens(in.sources[0]);
  const Sources sources(in.sources, in.others);
  const Sources dsources(grads.dsources, grads.dothers);
  const Queries queries(in.queries, tokens, in.gain.has_value());
  const OutputNorm norm(tokens, in.gain, in.eps);
  sources.expect_rows("", tokens, sources);
  dsources.expect_rows("d", tokens, sources);
  tokens.expect_rows("dmixes", grads.dmixes, queries.count());
  tokens.expect("dlog_sums", grads.dlog_sums, {queries.count()});
  tokens.expect("weights", saved.weights, {queries.count(), sources.count()});
  tokens.expect("dweights", grads.dweights, {queries.count(), sources.count()});
  tokens.expect("scores", saved.scores, {queries.count(), sources.count()});
  tokens.expect("scales", saved.scales, {sources.count()});
  expect_shape("dqueries", grads.dqueries, in.queries.shape());
  expect_together("gain and dgain", in.gain.has_value(), grads.dgain.has_value());
  tokens.expect_vector("dgain", grads.dgain);
  const DType real = in.queries.dtype();
  const Span each_query(0, queries.count());
  const Span each_source(0, sources.count());

  tokens.for_each_run([&](const TokenRun& run) {
    const Variable run_dqueries(zeros({each_query, tokens.width()}, real));
    Variable run_dgain(zeros({tokens.width()}, real));
    run([&](const Token& token) {
      const Indices pairs = token.at({each_query, each_source});
      const Tile weight = load(saved.weights, pairs);

      // The norm's gradient needs the mix, which is cheaper to recompute than to save.
      std::optional<Variable> before_norm;
      if (in.gain) {
        const Tile mix = sources.mix(token, weight(0));
        before_norm.emplace(norm.backward(mix, load(grads.dmixes[0], token.row()), run_dgain));
      }
      const auto dmix = [&](const Tile& q) {
        return before_norm ? before_norm->get() : load(grads.dmixes[q], token.row()).to(real);
      };

      const Variable dweight(load(grads.dweights, pairs));
      sources.for_each(token, [&](const Sources::Position& i, const Tile& source) {
        queries.for_each([&](const Tile& q) {
          dweight(q, i.number) = sum(dmix(q) * source) + dweight(q, i.number);
        });
      });

      const Tile dscore = weight * (dweight - sum(weight * dweight, 1, keepdims) +
                                    load(grads.dlog_sums, token.at({each_query, new_axis})));
      const Tile scale = load(saved.scales, token.at({each_source}));
      const Variable dproduct(dscore * scale);  // of sum(query * source)
      const Variable norm_term(sum(dproduct * load(saved.scores, pairs), 0) * scale /
                               tokens.width());

      sources.for_each(token, [&](const Sources::Position& i, const Tile& source) {
        Variable dsource(-norm_term(i.number) * source);
        queries.for_each([&](const Tile& q) {
          dsource += weight(q, i.number) * dmix(q) + dproduct(q, i.number) * queries[q];
          run_dqueries(q, all) = run_dqueries(q, all) + dproduct(q, i.number) * source;
        });
        store(dsources[i], token.row(), dsource);
      });
    });
    accumulate(grads.dqueries, {each_query, tokens.columns()}, run_dqueries);
    if (grads.dgain) accumulate(*grads.dgain, {tokens.columns()}, run_dgain);
  });
}

}  // namespace

const Kernel& attn_res() {
  static const Kernel kernel = make_kernel("attn_res", mix_forward, {"mixes", "log_sums"});
  return kernel;
}

const Kernel& attn_res_backward() {
  static const Kernel kernel = make_kernel("attn_res_backward", mix_backward);
  return kernel;
}

}  // namespace tilewright::ops
