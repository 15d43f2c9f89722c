#pragma once

// Attention residuals (arXiv:2603.15031): a softmax over depth in place of the residual sum.
// For each token, with sources v_i and a query q that includes the norm's gain:
//
//   scale_i = rsqrt(mean(v_i * v_i) + eps)    score_i  = scale_i * sum(q * v_i)
//   log_sum = logsumexp(score)                weight_i = exp(score_i - log_sum)
//   mix     = sum over i of weight_i * v_i
//
// Below, `...` stands for one or more axes of tokens, d for the width, n for the number of sources
// and s for that of queries. Activations may have any float type; the rest must have the type of
// the arithmetic, float32 or float64. Where a `gain` (d) is given, the result goes through an RMS
// norm with that weight. A kernel is compiled for each width, but not for each count of tokens or
// of sources. Gradients of queries and gains are added to their outputs, in a fixed order.

#include "tilewright/kernel.h"

namespace tilewright::ops {

/// (queries, gain, eps, sources, others, mixes, log_sums, weights, scores, scales)
///
/// `sources` is a list of (..., d). `others`, if given, holds more sources of another element type.
/// `queries` is (s, d), and `mixes` a list of s (..., d). A gain needs s = 1.
/// `log_sums` is (..., s), `weights` and `scores` are (..., s, n), and `scales` is (..., n).
const Kernel& attn_res();

/// (queries, gain, eps, sources, others, weights, scores, scales, dmixes, dlog_sums, dweights,
/// dsources, dothers, dqueries, dgain)
const Kernel& attn_res_backward();

/// (query, gain, eps, mix, log_sum, source, addend, merged, total)
///
/// Adds one more source to `mix` (..., d), whose scores gave `log_sum` (...), and writes `merged`.
/// The new source is `source` or, given an `addend`, their sum, which is written to `total`.
const Kernel& attn_res_merge();

/// (query, gain, eps, mix, log_sum, source, dmerged, dtotal, dmix, dlog_sum, dsource, dquery,
/// dgain)
///
/// `source` is the merged source, addend included. `dtotal`, if given, is added to its gradient.
const Kernel& attn_res_merge_backward();

}  // namespace tilewright::ops
