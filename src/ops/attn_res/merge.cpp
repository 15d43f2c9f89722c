// The kernels that add one more source to a finished mix: the second phase of the two-phase form.

#include "norm.h"
#include "ops/parameter_structs.h"
#include "tilewright/attn_res.h"

namespace tilewright::ops {
namespace {

using namespace residuals;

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
  Tile old_share;  ///< Computed directly, since 1 - new_share would lose digits.
  Tile new_share;
  Tile merged;
};

/// The inputs that the forward and backward kernels share.
struct MergeInputs {
  Tensor query;
  std::optional<Tensor> gain;
  Tile eps;
  Tensor mix, log_sum, source;
  TILEWRIGHT_PARAMETERS(query, gain, eps, mix, log_sum, source)
};

struct MergeGradients {
  Tensor dmerged;
  std::optional<Tensor> dtotal;
  Tensor dmix, dlog_sum, dsource, dquery;
  std::optional<Tensor> dgain;
  TILEWRIGHT_PARAMETERS(dmerged, dtotal, dmix, dlog_sum, dsource, dquery, dgain)
};

void merge_forward(const MergeInputs& in, const std::optional<Tensor>& addend, const Tensor& merged,
                   const std::optional<Tensor>& total) {
  const Tokens tokens(in.mix);
  const OutputNorm norm(tokens, in.gain, in.eps);
  tokens.expect("log_sum", in.log_sum, {});
  tokens.expect_rows("source", in.source);
  tokens.expect_rows("addend", addend);
  tokens.expect_vector("query", in.query);
  tokens.expect_rows("merged", merged);
  tokens.expect_rows("total", total);
  expect_together("addend and total", addend.has_value(), total.has_value());
  const DType real = in.query.dtype();

  tokens.for_each([&](const Token& token) {
    Tile added = load(in.source, token.row()).to(real);
    if (addend) {
      // The sum is rounded first, so that later layers and the backward pass see the same source.
      const Tile rounded = (added + load(*addend, token.row())).to(total->dtype());
      added = Variable(rounded.to(real));
      store(*total, token.row(), rounded);
    }
    const Merge merge(load(in.mix, token.row()), load(in.log_sum, token.at()), added,
                      in.query(tokens.columns()), in.eps);
    store(merged, token.row(), norm(merge.merged));
  });
}

void merge_backward(const MergeInputs& in, const MergeGradients& grads) {
  const Tokens tokens(in.mix);
  const OutputNorm norm(tokens, in.gain, in.eps);
  tokens.expect("log_sum", in.log_sum, {});
  tokens.expect_rows("source", in.source);
  tokens.expect_vector("query", in.query);
  tokens.expect_rows("dmerged", grads.dmerged);
  tokens.expect_rows("dtotal", grads.dtotal);
  tokens.expect_rows("dmix", grads.dmix);
  tokens.expect("dlog_sum", grads.dlog_sum, {});
  tokens.expect_rows("dsource", grads.dsource);
  tokens.expect_vector("dquery", grads.dquery);
  tokens.expect_vector("dgain", grads.dgain);
  expect_together("gain and dgain", in.gain.has_value(), grads.dgain.has_value());
  const DType real = in.query.dtype();

  tokens.for_each_run([&](const TokenRun& run) {
    Variable run_dquery(zeros({tokens.width()}, real));
    Variable run_dgain(zeros({tokens.width()}, real));
    run([&](const Token& token) {
      const Tile old = load(in.mix, token.row()).to(real);
      const Tile added = load(in.source, token.row()).to(real);
      const Tile q = in.query(tokens.columns());
      const Merge merge(old, load(in.log_sum, token.at()), added, q, in.eps);
      const Tile upstream =
          norm.backward(merge.merged, load(grads.dmerged, token.row()), run_dgain);

      const Tile dscore = merge.old_share * merge.new_share * sum(upstream * (added - old));
      const Tile dproduct = dscore * merge.scale;  // of sum(query * source)
      const Tile norm_term = dproduct * merge.score * merge.scale / tokens.width();
      const Tile dadded = merge.new_share * upstream + dproduct * q - norm_term * added;
      store(grads.dmix, token.row(), merge.old_share * upstream);
      store(grads.dsource, token.row(),
            grads.dtotal ? dadded + load(*grads.dtotal, token.row()) : dadded);
      run_dquery += dproduct * added;
      store(grads.dlog_sum, token.at(), -dscore);
    });
    accumulate(grads.dquery, {tokens.columns()}, run_dquery);
    if (grads.dgain) accumulate(*grads.dgain, {tokens.columns()}, run_dgain);
  });
}

}  // namespace

const Kernel& attn_res_merge() {
  static const Kernel kernel =
      make_kernel("attn_res_merge", merge_forward, {"addend", "merged", "total"});
  return kernel;
}

const Kernel& attn_res_merge_backward() {
  static const Kernel kernel = make_kernel("attn_res_merge_backward", merge_backward);
  return kernel;
}

}  // namespace tilewright::ops
