"""Causal attention, forward and backward, as FlashAttention-2 (Dao, 2023) arranges it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, randn


def _scores(queries: tw.Tile, keys: tw.Tile, i: tw.Span, j: tw.Span) -> tw.Tile:
    scores = tw.dot(queries, keys.T) * (1 / math.sqrt(queries.shape[1]))
    return tw.where(j.index[None, :] <= i.index[:, None], scores, -math.inf)


@tw.kernel
def forward(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, out: tw.Tensor, log_sum: tw.Tensor) -> None:
    for h in tw.grid(q.shape[0]):
        for i in tw.tiles(q.shape[1]):
            largest, total = tw.full((i, 1), -math.inf), tw.zeros((i, 1))
            weighted = tw.zeros((i, v.shape[2]))
            for j in tw.steps(i.stop):
                scores = _scores(q[h, i, :], k[h, j, :], i, j)
                new_largest = tw.maximum(largest, tw.max(scores, axis=1, keepdims=True))
                weights, decay = tw.exp(scores - new_largest), tw.exp(largest - new_largest)
                total = total * decay + tw.sum(weights, axis=1, keepdims=True)
                weighted = weighted * decay + tw.dot(weights, v[h, j, :])
                largest = new_largest
            out[h, i, :] = weighted / total
            log_sum[h, i, :] = largest + tw.log(total)


@tw.kernel
def backward(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    out: tw.Tensor,
    log_sum: tw.Tensor,
    d_out: tw.Tensor,
    dq: tw.Tensor,
    dk: tw.Tensor,
    dv: tw.Tensor,
) -> None:
    for h in tw.grid(q.shape[0]):
        for j in tw.tiles(q.shape[1]):
            d_keys, d_values = tw.zeros((j, k.shape[2])), tw.zeros((j, v.shape[2]))
            for i in tw.steps(tw.span(j.start, q.shape[1])):
                weights = tw.exp(_scores(q[h, i, :], k[h, j, :], i, j) - log_sum[h, i, :])
                mean = tw.sum(out[h, i, :] * d_out[h, i, :], axis=1, keepdims=True)
                d_weights = tw.dot(d_out[h, i, :], v[h, j, :].T)
                d_scores = weights * (d_weights - mean) * (1 / math.sqrt(q.shape[2]))
                d_values += tw.dot(weights.T, d_out[h, i, :])
                d_keys += tw.dot(d_scores.T, q[h, i, :])
                tw.accumulate(dq, (h, i, slice(None)), tw.dot(d_scores, k[h, j, :]))
            dk[h, j, :], dv[h, j, :] = d_keys, d_values


def _forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, log_sum = torch.empty_like(v), torch.empty(*q.shape[:2], 1)
    forward(q, k, v, out, log_sum)
    return out, log_sum


def _gradients(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> tuple[Tensor, ...]:
    gradients = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
    backward(q, k, v, *_forward(q, k, v), d_out, *gradients)
    return gradients


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def _peer_gradients(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(_attention(*leaves), leaves, d_out)


CASES = [
    Case(
        "causal attention, 12 x 1024 x 64",
        lambda: [randn(12, 1024, 64) for _ in range(3)],
        lambda q, k, v: _forward(q, k, v)[0],
        [_attention],
    ),
    Case(
        "causal attention with its backward",
        lambda: [randn(12, 1024, 64) for _ in range(4)],
        _gradients,
        [_peer_gradients],
    ),
]
