// Queries against a list of sources. A token is finished before the next begins, so each of its
// vectors comes from memory once, and from the cache for every later use.

#include <limits>

#include "norm.h"
#include "tilewright/attn_res.h"

namespace tilewright::ops {
namespace {

using namespace depth;

/// Two lists as one. A list has a single element type, and autocast makes sources of two.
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

  /// Where a source is, among all and in its list.
  struct Place {
    Tile number;
    size_t list;
    Tile member;
  };

  Tensor operator[](const Place& place) const { return lists_[place.list][place.member]; }

  /// Runs `body` on each source's vector for one token, in order.
  void for_each(const Token& token, const std::function<void(const Place&, Tile)>& body) const {
    for (size_t list = 0; list < lists_.size(); ++list) {
      range(lists_[list].size(), [&](const Tile& member) {
        const Place place = {list == 0 ? member : lists_[0].size() + member, list, member};
        body(place, load((*this)[place], token.row()));
      });
    }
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

void forward(const Tensor& rows, const std::optional<Tensor>& gain, const Tile& eps,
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

  tokens.for_each([&](const Token& token) {
    queries.for_each([&](const Tile& q) {
      RunningMix running(tokens.width(), rows.dtype());
      sources.for_each(token, [&](const Sources::Place& i, const Tile& stored) {
        const Tile source = stored.to(rows.dtype());
        const Tile scale = inverse_rms(source, eps);
        const Tile score = scale * sum(queries[q] * source);
        running.add(score, source);
        store(scales, token.at({i.number}), scale);
        store(scores, token.at({q, i.number}), score);
      });
      store(mixes[q], token.row(), norm(running.mix()));
      store(log_sums, token.at({q}), running.log_sum());
      store(weights, token.at({q}), running.weight_of(load(scores, token.at({q}))));
    });
  });
}

void backward(const Tensor& rows, const std::optional<Tensor>& gain, const Tile& eps,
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
        Variable mix(zeros({tokens.width()}, real));
        sources.for_each(token, [&](const Sources::Place& i, const Tile& source) {
          mix += weight(0, i.number) * source;
        });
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
                             forward);
  return kernel;
}

const Kernel& attn_res_backward() {
  static const Kernel kernel(
      "attn_res_backward",
      {"queries", "gain", "eps", "sources", "others", "weights", "scores", "scales", "dmixes",
       "dlog_sums", "dweights", "dsources", "dothers", "dqueries", "dgain"},
      backward);
  return kernel;
}

}  // namespace tilewright::ops
