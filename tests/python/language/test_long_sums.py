"""Sums of so many terms that float32, adding one after another, would lose the last of them.

Equal terms are the hard case, since their rounding errors do not cancel: 4096 of 0.1 come out
4e-5 too high, and a million 1%.
"""

import itertools

import numpy as np
import pytest
import torch

import emulation
import tilewright as tw
from support.kernel_samples import assert_same

HALVES = [torch.float16, torch.bfloat16]


def tenths(*shape, dtype=torch.float32):
    """They differ along each axis that is short, so that sums cannot stand in for each other."""
    x = torch.full(shape, 0.1, dtype=torch.float64)
    for axis, extent in enumerate(shape):
        if extent < 100:
            x.movedim(axis, -1).mul_(1 + torch.arange(extent) / 7)
    return x.to(dtype)


def assert_accurate(result, expected, rtol=1e-5):
    torch.testing.assert_close(result.double(), expected, rtol=rtol, atol=0)


@tw.kernel
def sum_over(x, out, axes: tw.Const):
    out[...] = tw.sum(x[...], axis=axes)


def subsets(rank):
    return [axes for n in range(rank) for axes in itertools.combinations(range(rank), n + 1)]


@pytest.mark.parametrize(
    ("rank", "axes"),
    [(3, axes) for axes in subsets(3)]
    + [(4, (0, 2))]
    + [pytest.param(4, axes, marks=pytest.mark.slow) for axes in subsets(4) if axes != (0, 2)],
    ids=str,
)
def test_any_set_of_axes(run, rank, axes):
    def lengths(*reduced, kept=3):
        reduced = iter(reduced)
        return [next(reduced, 2) if axis in axes else kept for axis in range(rank)]

    for shape in [
        lengths(20_011),
        lengths(2, 20_011),
        lengths(2, 2, 20_011),
        lengths(250, 250),
        lengths(513, kept=19),
        lengths(256),
        lengths(300, 0),
        lengths(300, kept=0),
    ]:
        x = tenths(*shape)
        out = torch.empty_like(x.sum(axes))
        run(sum_over, x, out, axes)
        assert_accurate(out, x.double().sum(axes))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64], ids=str)
def test_other_types_and_strides(run, dtype):
    x = tenths(3, 250, 500, dtype=dtype).permute(2, 1, 0)[::2]
    out = torch.empty(3, dtype=torch.float64)
    run(sum_over, x, out, (0, 1))
    expected = x[0, 0].double() * 250 * 250
    assert_accurate(out, expected, 1e-11 if dtype == torch.float64 else 1e-5)


def test_infinities_and_nan_outlast_a_long_column(run):
    x, out = torch.zeros(70_000, 1, 5), torch.empty(5)
    x[3, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.inf, 1])
    x[-3, 0, 3] = -torch.inf
    run(sum_over, x, out, (0, 1))
    assert_same(out, torch.tensor([torch.inf, -torch.inf, torch.nan, torch.nan, 1]))


def test_what_is_built_on_sums(run):
    @tw.kernel
    def statistics(x, out, rows, doubled):
        v = x[...]
        out[0, :] = tw.mean(v, axis=(0, 1))
        out[1, :] = tw.mean(v * v, axis=(0, 1))
        rows[...] = tw.sum(v, axis=2)
        doubled[...] = 2 * v
        out[2, :] = tw.logsumexp(v, axis=(0, 1))
        out[3, :] = tw.cumsum(v.reshape(-1, x.shape[2]), 0)[-1, :]

    x = tenths(200, 300, 3)
    x[0, 0] = 2
    out, rows, doubled = torch.empty(4, 3), torch.empty(200, 300), torch.empty_like(x)
    run(statistics, x, out, rows, doubled)
    v = x.double().flatten(0, 1)
    assert_accurate(out, torch.stack([v.mean(0), (v * v).mean(0), v.logsumexp(0), v.sum(0)]))
    assert_accurate(rows, x.double().sum(2))
    assert_same(doubled, 2 * x)


def test_a_tile_of_the_compilers_choosing(run):
    @tw.kernel
    def column_sums(x, out):
        for r in tw.tiles(x.shape[0]):
            tw.accumulate(out, ..., tw.sum(x[r, :], axis=0))

    x, out = tenths(20_011, 1), torch.zeros(1)
    run(column_sums, x, out)
    assert_accurate(out, x.double().sum(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_deep_product(run, dtype):
    @tw.kernel
    def product(a, b, c):
        c[...] = a[...] @ b[...]

    for m, k, n in [(2, 100_003, 3), (65, 8200, 67)]:
        if run is emulation.run and dtype == torch.float16:
            k //= 8  # the emulated tensor cores are slow
        a, b = tenths(m, k, dtype=dtype), tenths(k, n, dtype=dtype)
        c = torch.empty(m, n)
        run(product, a, b, c)
        assert_accurate(c, a.double() @ b.double())


@tw.kernel
def in_parallel(keys, weights, out):
    for r in tw.tiles(keys.shape[0]):
        tw.accumulate(out, keys[r], weights[r])


@tw.kernel
def in_one_iteration(keys, weights, out):
    for _ in tw.grid(1):
        tw.accumulate(out, keys[:], weights[:])


@tw.kernel
def in_steps(keys, weights, out):
    for r in tw.steps(keys.shape[0]):
        tw.accumulate(out, keys[r], weights[r])


@tw.kernel
def at_once(keys, weights, out):
    tw.accumulate(out, keys[:], weights[:])


@tw.kernel
def one_by_one(keys, weights, out):
    for i in range(keys.shape[0]):
        tw.accumulate(out, keys[i], weights[i])


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    "histogram",
    [in_parallel, in_one_iteration, in_steps, at_once, one_by_one],
    ids=lambda kernel: kernel.__name__,
)
def test_accumulate_rounds_once(run, histogram, dtype):
    keys = torch.randint(0, 3, (10_007,))
    weights, out = tenths(10_007), torch.full((4,), 5, dtype=dtype)
    expected = out.double().index_add(0, keys, weights.double())
    run(histogram, keys, weights, out)
    assert_same(out, expected.to(dtype))


@pytest.mark.parametrize("bins", [4, 3_000_000])
def test_accumulate_counts_past_the_integers_of_float32(bins):
    n, out = 40_000_000, np.zeros(bins, np.float32)
    in_parallel(np.broadcast_to(np.int32(1), n), np.broadcast_to(np.float32(1), n), out)
    assert out[1] == out.sum() == n


def test_accumulate_over_many_iterations():
    @tw.kernel
    def totals(x, whole, part, scalar):
        for i in tw.grid(x.shape[0]):
            tw.accumulate(whole, ..., x[i, :])
            tw.accumulate(part, slice(1, 3), x[i, :2])
            tw.accumulate(scalar, (), x[i, 0])

    for rows in [100, 16_384, 1_000_003]:
        x = tenths(1, 3).expand(rows, 3)
        whole, part, scalar = torch.zeros(3), torch.zeros(4), torch.zeros(())
        totals(x, whole, part, scalar)
        expected = x[0].double() * rows
        assert_accurate(whole, expected)
        assert_accurate(part[1:3], expected[:2])
        assert_accurate(scalar, expected[0])


@pytest.mark.parametrize("one_tensor", [False, True])
def test_a_sequential_loop_sees_what_it_has_accumulated(run, one_tensor):
    @tw.kernel
    def prefix(x, out):
        for i in range(1, x.shape[0]):
            tw.accumulate(out, i, x[i - 1])

    x = torch.ones(9)
    out = x if one_tensor else torch.ones(9)
    run(prefix, x, out)
    assert out.tolist() == ([*range(1, 10)] if one_tensor else [1] + [2] * 8)
