"""Reductions along contiguous rows, at awkward lengths."""

import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks.everyday.cases import Case, filling, randn, size
from benchmarks.given_outputs import layer_norm, rms_norm, softmax


@tw.kernel
def losses(logits: tw.Tensor, labels: tw.Tensor, out: tw.Tensor) -> None:
    for i in tw.tiles(logits.shape[0]):
        out[i] = tw.logsumexp(logits[i, :], axis=1) - logits[i.index, labels[i]]


@tw.kernel
def row_argmax(x: tw.Tensor, out: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        out[i] = tw.argmax(x[i, :], axis=1)


@tw.kernel
def cosine(a: tw.Tensor, b: tw.Tensor, out: tw.Tensor) -> None:
    for i in tw.tiles(a.shape[0]):
        u, v = a[i, :], b[i, :]
        out[i] = tw.sum(u * v, axis=1) * tw.rsqrt(tw.sum(u * u, axis=1) * tw.sum(v * v, axis=1))


@tw.kernel
def quantise(x: tw.Tensor, q: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        v = x[i, :]
        q[i, :] = tw.round(v / tw.max(abs(v), axis=1, keepdims=True) * 127)


@tw.kernel
def cumsum(x: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i, :] = tw.cumsum(x[i, :], axis=1)


@tw.kernel
def lengths(points: tw.Tensor, out: tw.Tensor) -> None:
    for i in tw.tiles(points.shape[0]):
        p = points[i, :3]
        out[i] = tw.sqrt(tw.sum(p * p, axis=1))


def _one_a_row(x: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty(len(x))


CASES = [
    Case(
        "softmax, 4099 x 197",
        lambda: [randn(4099, 197)],
        filling(softmax),
        [lambda x: x.softmax(1)],
    ),
    Case(
        "layer norm, 2047 x 1000",
        lambda: (randn(2047, 1000), randn(1000), randn(1000)),
        filling(lambda x, w, b, y: layer_norm(x, w, b, y, 1e-5)),
        [lambda x, w, b: F.layer_norm(x, w.shape, w, b)],
    ),
    Case(
        "RMS norm, bfloat16, 2048 x 2880",
        lambda: (randn(2048, 2880, dtype=torch.bfloat16), randn(2880, dtype=torch.bfloat16)),
        filling(lambda x, w, y: rms_norm(x, w, y, 1e-5)),
        [lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)],
    ),
    Case(
        "cross entropy, 128 x 50257",
        lambda: (randn(128, 50257), torch.randint(size(50257), (size(128),))),
        filling(losses, _one_a_row),
        [lambda logits, labels: F.cross_entropy(logits, labels, reduction="none")],
    ),
    Case(
        "argmax, 128 x 50257",
        lambda: [randn(128, 50257)],
        filling(row_argmax, lambda x: torch.empty(len(x), dtype=torch.int64)),
        [lambda x: x.argmax(1), lambda x: x.max(1).indices],
    ),
    Case(
        "cosine similarity, 4096 x 384",
        lambda: (randn(4096, 384), randn(4096, 384)),
        filling(cosine, _one_a_row),
        [lambda a, b: torch.linalg.vecdot(a, b) / (a.norm(dim=1) * b.norm(dim=1))],
    ),
    Case(
        "quantising rows to int8, 2048 x 1536",
        lambda: [randn(2048, 1536)],
        filling(quantise, lambda x: torch.empty_like(x, dtype=torch.int8)),
        [lambda x: (x / x.abs().amax(1, keepdim=True)).mul_(127).round_().to(torch.int8)],
    ),
    Case(
        "cumsum of rows, 2048 x 1000",
        lambda: [randn(2048, 1000)],
        filling(cumsum),
        [lambda x: x.cumsum(1)],
    ),
    Case(
        "lengths of points, 1 Mi x 3",
        lambda: [randn(1 << 20, 3)],
        filling(lengths, _one_a_row),
        [lambda points: points.norm(dim=1)],
    ),
]
