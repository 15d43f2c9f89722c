"""Walks down the columns of a row-major matrix."""

import torch
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, filling, randn


@tw.kernel
def column_max(x: tw.Tensor, out: tw.Tensor) -> None:
    for j in tw.tiles(x.shape[1], 16):
        out[j] = tw.max(x[:, j], axis=0)


@tw.kernel
def column_sum(x: tw.Tensor, out: tw.Tensor) -> None:
    for j in tw.tiles(x.shape[1]):
        out[j] = tw.sum(x[:, j], axis=0)


@tw.kernel
def column_cumsum(x: tw.Tensor, y: tw.Tensor) -> None:
    for j in tw.tiles(x.shape[1]):
        y[:, j] = tw.cumsum(x[:, j], axis=0)


@tw.kernel
def moving_average(x: tw.Tensor, y: tw.Tensor) -> None:
    for j in tw.grid(x.shape[1]):
        average = 0.0
        for t in range(x.shape[0]):
            average = 0.9 * average + 0.1 * x[t, j]
            y[t, j] = average


def _moving_average(x: Tensor) -> Tensor:
    y, average = torch.empty_like(x), torch.zeros(x.shape[1])
    for row, out in zip(x, y, strict=True):
        average = torch.lerp(average, row, 0.1, out=out)
    return y


def _one_a_column(x: Tensor) -> Tensor:
    return torch.empty(x.shape[1])


CASES = [
    Case(
        "column maximum in tiles of 16, 4096 x 4096",
        lambda: [randn(4096, 4096)],
        filling(column_max, _one_a_column),
        [lambda x: x.amax(0)],
    ),
    Case(
        "column sums, 8191 x 1000",
        lambda: [randn(8191, 1000)],
        filling(column_sum, _one_a_column),
        [lambda x: x.sum(0), lambda x: torch.ones(len(x)) @ x],
    ),
    Case(
        "cumsum of columns, 1000 x 2048",
        lambda: [randn(1000, 2048)],
        filling(column_cumsum),
        [lambda x: x.cumsum(0)],
    ),
    Case(
        "moving average, a column an iteration, 256 x 8192",
        lambda: [randn(256, 8192)],
        filling(moving_average),
        [_moving_average],
    ),
]
