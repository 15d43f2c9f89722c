"""Sorts and scans, beside PyTorch's eager calls. Both sides allocate their results."""

import torch
from torch import Tensor
from torch.testing import assert_close

import tilewright as tw
from benchmarks.harness import assert_near, fast_times, print_header, print_times, sized

_SECONDS = 0.3


@tw.kernel
def top_rows(x: tw.Tensor, values: tw.Tensor, indices: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        values[i, :], indices[i, :] = tw.topk(x[i, :], values.shape[1])


@tw.kernel
def sort_rows(x: tw.Tensor, values: tw.Tensor, indices: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        values[i, :], indices[i, :] = tw.sort(x[i, :])


@tw.kernel
def scan_rows(x: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i, :] = tw.scan(lambda p, q: p + q, x[i, :], axis=1)


@tw.kernel
def cumsum_rows(x: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i, :] = tw.cumsum(x[i, :], axis=1)


@tw.kernel
def cumsum_columns(x: tw.Tensor, y: tw.Tensor) -> None:
    for j in tw.tiles(x.shape[1]):
        y[:, j] = tw.cumsum(x[:, j], axis=0)


@tw.kernel
def recurrence(a: tw.Tensor, b: tw.Tensor, h: tw.Tensor) -> None:
    for i in tw.tiles(a.shape[0]):
        pairs = a[i, :], b[i, :]
        h[i, :] = tw.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), pairs, axis=1)[1]


def _selection(rows: int, length: int, k: int) -> None:
    x = torch.randn(rows, length)
    sorts = k == length

    def ours() -> tuple[Tensor, Tensor]:
        results = torch.empty(rows, k), torch.empty(rows, k, dtype=torch.int64)
        (sort_rows if sorts else top_rows)(x, *results)
        return results

    def peer() -> tuple[Tensor, Tensor]:
        return x.sort() if sorts else x.topk(k)

    values, indices = ours()
    assert_close([values, x.gather(1, indices)], [peer()[0]] * 2, rtol=0, atol=0)
    label = "sort" if sorts else f"top {k}"
    print_times(f"{label}, {rows} x {length}", fast_times([ours, peer], _SECONDS))


def _filled(kernel: tw.Kernel, *inputs: Tensor) -> Tensor:
    result = torch.empty_like(inputs[0])
    kernel(*inputs, result)
    return result


def _running_sum(label: str, kernel: tw.Kernel, shape: tuple[int, int], axis: int) -> None:
    x = torch.randn(shape)
    calls = [lambda: _filled(kernel, x), lambda: x.cumsum(axis)]
    assert_near([calls[0]()], [calls[1]()], 1e-4)
    print_times(f"{label}, {shape[0]} x {shape[1]}", fast_times(calls, _SECONDS))


def _recurrence(rows: int, length: int) -> None:
    a, b = torch.rand(2, rows, length)
    # PyTorch has no eager scan, so it takes a step at a time, in the layout that suits that.
    decays, inputs = a.T.contiguous(), b.T.contiguous()

    def peer() -> Tensor:
        h = inputs.clone()
        for decay, before, now in zip(decays[1:], h[:-1], h[1:], strict=True):
            now.addcmul_(decay, before)
        return h.T

    calls = [lambda: _filled(recurrence, a, b), peer]
    assert_near([calls[0]()], [peer()], 1e-4)
    print_times(f"linear recurrence, {rows} x {length}", fast_times(calls, _SECONDS))


def kernels() -> None:
    print_header("float32", "Tilewright", "PyTorch")
    tops = [(16384, 128, 8), (32, 49152, 50), (1, 49152, 50)]
    sorts = [(rows, n, n) for rows, n in [(16384, 16), (4096, 128), (512, 1000), (8, 49152)]]
    for case in sized(tops + sorts, [(3, 128, 8), (3, 20, 20)]):
        _selection(*case)
    for shape in sized([(2048, 1000), (65536, 32), (8, 1 << 18)], [(5, 20)]):
        _running_sum("scan as a sum", scan_rows, shape, 1)
        _running_sum("cumsum along rows", cumsum_rows, shape, 1)
    for shape in sized([(1000, 2048), (32768, 64)], [(5, 20)]):
        _running_sum("cumsum down columns", cumsum_columns, shape, 0)
    _recurrence(*sized((2048, 1000), (5, 20)))
