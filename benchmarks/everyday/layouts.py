"""Tensors whose last axis is not the contiguous one."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, filling, randn
from benchmarks.given_outputs import softmax


@tw.kernel
def affine(x: tw.Tensor, scale: tw.Tensor, shift: tw.Tensor, y: tw.Tensor) -> None:
    for n, c in tw.grid(x.shape[0], x.shape[1]):
        y[n, c, :, :] = x[n, c, :, :] * scale[c] + shift[c]


@tw.kernel
def batch_norm(x: tw.Tensor, y: tw.Tensor) -> None:
    for c in tw.tiles(x.shape[1]):
        v = x[:, c, :, :]
        centred = v - tw.mean(v, axis=(0, 2, 3), keepdims=True)
        variance = tw.mean(centred * centred, axis=(0, 2, 3), keepdims=True)
        y[:, c, :, :] = centred * tw.rsqrt(variance + 1e-5)


@tw.kernel
def transpose(x: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(x.shape):
        y[j, i] = x[i, j].T


@tw.kernel
def add(a: tw.Tensor, b: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(a.shape[0]):
        y[i, :] = a[i, :] + b[i, :]


@tw.kernel
def copy(x: tw.Tensor, y: tw.Tensor) -> None:
    for n in tw.grid(x.shape[0]):
        y[n] = x[n]


def _channels_last() -> Tensor:
    return randn(16, 96, 56, 56).contiguous(memory_format=torch.channels_last)


def _dense(x: Tensor, *_: object) -> Tensor:
    return torch.empty(x.shape)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None])


CASES = [
    Case(
        "affine, channels last, 16 x 96 x 56 x 56",
        lambda: (_channels_last(), randn(96), randn(96)),
        filling(affine),
        [_affine],
    ),
    Case(
        "batch norm, channels last",
        lambda: [_channels_last()],
        filling(batch_norm),
        [lambda x: F.batch_norm(x, None, None, training=True)],
    ),
    Case(
        "channels last to channels first",
        lambda: [_channels_last()],
        filling(copy, _dense),
        [Tensor.contiguous],
    ),
    Case(
        "softmax of a transposed matrix, 2048 x 2048",
        lambda: [randn(2048, 2048).T],
        filling(softmax),
        [lambda x: x.softmax(1), lambda x: x.T.softmax(0).T],
    ),
    Case(
        "softmax, transposed in and dense out",
        lambda: [randn(2048, 2048).T],
        filling(softmax, _dense),
        [lambda x: x.softmax(1)],
    ),
    Case(
        "transpose, 3000 x 2048",
        lambda: [randn(3000, 2048)],
        filling(transpose, lambda x: torch.empty(x.T.shape)),
        [lambda x: x.T.contiguous()],
    ),
    Case(
        "a + b.T, 2000 x 2000",
        lambda: (randn(2000, 2000), randn(2000, 2000).T),
        filling(add),
        [torch.add],
    ),
]
