// One more source for a finished mix: the second phase of the two-phase form.

#include "norm.h"
#include "tilewright/attn_res.h"

namespace tilewright::ops {
namespace {

using namespace depth;

/// One token's merge. It is cheap enough for the backward pass to repeat, so nothing is saved.
struct Merge {
  Merge(const Tile& mix, const Tile& log_sum, const Tile& source, const Tile& query,
        const Tile& eps)
      : scale(inverse_rms(source, eps)),
        score(scale * sum(query * source)),
        old_share(sigmoid(log_sum - score)),
        new_share(sigmoid(score - log_sum)),
        merged(old_share * mix + new_share * source) {}

  Tile scale;
  Tile score;
  Tile old_share;  ///< Not 1 - new_share, which would cancel.
  Tile new_share;
  Tile merged;
};

void merge_forward(const Tensor& query, const std::optional<Tensor>& gain, const Tile& eps,
                   const Tensor& mix, const Tensor& log_sum, const Tensor& source,
                   const std::optional<Tensor>& addend, const Tensor& merged,
                   const std::optional<Tensor>& total) {
  const Tokens tokens(mix);
  const OutputNorm norm(tokens, gain, eps);
  tokens.expect("log_sum", log_sum, {});
  tokens.expect_rows("source", source);
  tokens.expect_rows("addend", addend);
  tokens.expect_vector("query", query);
  tokens.expect_rows("merged", merged);
  tokens.expect_rows("total", total);
  expect_together("addend and total", addend.has_value(), total.has_value());
  const DType real = query.dtype();

  tokens.for_each([&](const Token& token) {
    Tile added = load(source, token.row()).to(real);
    if (addend) {
      // Rounded first, so that it is the very source that later layers and the backward pass see.
      const Tile rounded = (added + load(*addend, token.row())).to(total->dtype());
      added = Variable(rounded.to(real));
      store(*total, token.row(), rounded);
    }
    const Merge merge(load(mix, token.row()), load(log_sum, token.at()), added,
                      query(tokens.columns()), eps);
    store(merged, token.row(), norm(merge.merged));
  });
}

void merge_backward(const Tensor& query, const std::optional<Tensor>& gain, const Tile& eps,
                    const Tensor& mix, const Tensor& log_sum, const Tensor& source,
                    const Tensor& dmerged, const std::optional<Tensor>& dtotal, const Tensor& dmix,
                    const Tensor& dlog_sum, const Tensor& dsource, const Tensor& dquery,
                    const std::optional<Tensor>& dgain) {
  const Tokens tokens(mix);
  const OutputNorm norm(tokens, gain, eps);
  tokens.expect("log_sum", log_sum, {});
  tokens.expect_rows("source", source);
  tokens.expect_vector("query", query);
  tokens.expect_rows("dmerged", dmerged);
  tokens.expect_rows("dtotal", dtotal);
  tokens.expect_rows("dmix", dmix);
  tokens.expect("dlog_sum", dlog_sum, {});
  tokens.expect_rows("dsource", dsource);
  tokens.expect_vector("dquery", dquery);
  tokens.expect_vector("dgain", dgain);
  expect_together("gain and dgain", gain.has_value(), dgain.has_value());
  const DType real = query.dtype();

  tokens.for_each_run([&](const Run& run) {
    Variable run_dquery(zeros({tokens.width()}, real));
    Variable run_dgain(zeros({tokens.width()}, real));
    run([&](const Token& token) {
      const Tile old = load(mix, token.row()).to(real);
      const Tile added = load(source, token.row()).to(real);
      const Tile q = query(tokens.columns());
      const Merge merge(old, load(log_sum, token.at()), added, q, eps);
      const Tile upstream = norm.backward(merge.merged, load(dmerged, token.row()), run_dgain);

      const Tile dscore = merge.old_share * merge.new_share * sum(upstream * (added - old));
      const Tile dproduct = dscore * merge.scale;  // of sum(query * source)
      const Tile shrink = dproduct * merge.score * merge.scale / tokens.width();
      const Tile dadded = merge.new_share * upstream + dproduct * q - shrink * added;
      store(dmix, token.row(), merge.old_share * upstream);
      store(dsource, token.row(), dtotal ? dadded + load(*dtotal, token.row()) : dadded);
      run_dquery += dproduct * added;
      store(dlog_sum, token.at(), -dscore);
    });
    accumulate(dquery, {tokens.columns()}, run_dquery);
    if (dgain) accumulate(*dgain, {tokens.columns()}, run_dgain);
  });
}

}  // namespace

const Kernel& attn_res_merge() {
  static const Kernel kernel(
      "attn_res_merge",
      {"query", "gain", "eps", "mix", "log_sum", "source", "addend", "merged", "total"},
      merge_forward);
  return kernel;
}

const Kernel& attn_res_merge_backward() {
  static const Kernel kernel("attn_res_merge_backward",
                             {"query", "gain", "eps", "mix", "log_sum", "source", "dmerged",
                              "dtotal", "dmix", "dlog_sum", "dsource", "dquery", "dgain"},
                             merge_backward);
  return kernel;
}

}  // namespace tilewright::ops
