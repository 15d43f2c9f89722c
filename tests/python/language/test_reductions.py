"""Reductions, running sums, matrix products, and sums across parallel iterations."""

import math

import pytest
import torch

import tilewright as tw
from support.kernel_samples import DTYPES, FLOATS, INTEGERS, SIZES, assert_near, assert_same, sample


@tw.kernel
def reduce_rows(x, totals, extremes, where):
    for r in tw.tiles(x.shape[0]):
        v = x[r, :]
        totals[r] = tw.sum(v, axis=1)
        extremes[0, r], extremes[1, r] = tw.max(v, axis=-1), tw.min(v, axis=-1)
        where[r] = tw.argmax(v, axis=1)


def reduced(run, x):
    kind = (torch.float64 if x.dtype == torch.float64 else torch.float32, torch.int64)
    totals = torch.empty(len(x), dtype=kind[not x.is_floating_point()])
    extremes, where = x.new_empty(2, len(x)), torch.empty(len(x), dtype=torch.int64)
    run(reduce_rows, x, totals, extremes, where)
    return totals, *extremes, where


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_every_type(run, dtype):
    for n in SIZES[1:]:
        x = sample((5, n), dtype)
        if dtype.is_floating_point:
            x = x.abs() * torch.tensor([[1], [-1], [1], [-1], [1]])  # padding would show
        total, largest, least, where = reduced(run, x)
        assert_near(total, x.double().sum(1) if dtype.is_floating_point else x.sum(1))
        assert_same(largest, x.amax(1))
        assert_same(least, x.amin(1))
        assert_same(where, (x.byte() if dtype == torch.bool else x).argmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, *INTEGERS], ids=str)
def test_an_empty_reduction_gives_its_identity(run, dtype):
    limits = (-math.inf, math.inf)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    results = reduced(run, torch.empty(1, 0, dtype=dtype))
    assert [result.item() for result in results] == [0, *limits, -1]


def test_padding_takes_no_part(run):
    x = torch.stack([torch.arange(5, 23), -torch.arange(5, 23)]).to(torch.int8)
    _, largest, least, _ = reduced(run, x)
    assert (least[0], largest[1]) == (5, -5)

    @tw.kernel
    def spread(x, out):
        for i in tw.tiles(x.shape[0], 2048):
            out[...] = tw.sum((x[i] - tw.mean(x[i])) ** 2)

    x, out = sample(1536) - 2, torch.empty(())
    run(spread, x, out)
    assert_near(out, x.double().var(correction=0) * 1536)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_survives_in_every_position(run, dtype):
    @tw.kernel
    def across_tiles(x, out):
        for r in tw.grid(x.shape[0]):
            high, low = -math.inf, math.inf
            for j in tw.steps(x.shape[1], 8):
                high, low = tw.maximum(high, tw.max(x[r, j])), tw.minimum(tw.min(x[r, j]), low)
            out[r, 0], out[r, 1] = high, low

    x = torch.ones(33, 33, dtype=dtype).fill_diagonal_(math.nan)
    _, largest, least, where = reduced(run, x)
    out = torch.zeros(33, 2, dtype=dtype)
    run(across_tiles, x, out)
    assert torch.cat([largest, least, out.flatten()]).isnan().all()
    assert where.tolist() == list(range(33))


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (2, 1)], ids=str)
def test_any_axes(run, axis):
    @tw.kernel
    def reduce(x, out, dropped):
        v = x[...]
        for k, function in enumerate([tw.sum, tw.mean, tw.max, tw.min, tw.logsumexp]):
            out[k] = function(v, axis, keepdims=True)
        dropped[...] = tw.sum(v, axis)

    dims = (0, 1, 2) if axis is None else axis
    for shape in [(3, 5, 19), (17, 1, 2)]:
        x = sample(shape)
        functions = [torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp]
        expected = torch.stack([f(x.double(), dims, keepdim=True) for f in functions])
        out, dropped = torch.empty(expected.shape), torch.empty_like(x.sum(dims))
        run(reduce, x, out, dropped)
        assert_near(out, expected)
        assert_near(dropped, x.double().sum(dims))


def test_logsumexp_of_extreme_rows(run):
    @tw.kernel
    def rows(x, out):
        out[:] = tw.logsumexp(x[:, :], axis=1)

    inf = math.inf
    x = torch.tensor([[1e4, 1e4], [-1e4, -1e4], [-inf, -inf], [inf, 0], [-inf, 2], [math.nan, 0]])
    out = torch.empty(6)
    run(rows, x, out)
    assert_near(out, x.double().logsumexp(1))
    run(rows, x[:, :0], out)
    assert out.tolist() == [-inf] * 6


def test_argmax_takes_the_first_of_equals(run):
    @tw.kernel
    def positions(x, down, flat):
        down[:, :] = tw.argmax(x[...], 0, keepdims=True)
        flat[...] = tw.argmax(x[...])

    x = torch.randint(0, 3, (19, 21)).float()
    down, flat = torch.empty(1, 21, dtype=torch.int64), torch.tensor(0)
    run(positions, x, down, flat)
    assert_same(down, x.argmax(0, keepdim=True))
    assert_same(flat, x.argmax())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_cumsum(run, dtype):
    @tw.kernel
    def running(x, down, along, flat):
        v = x[...]
        down[...], along[...], flat[:] = tw.cumsum(v, 0), tw.cumsum(v, -1), tw.cumsum(v)

    for n in SIZES:
        x = torch.randint(-100, 100, (5, n)).to(dtype)
        down, along = torch.empty(2, 5, n, dtype=torch.float64)
        flat = torch.empty(5 * n, dtype=torch.float64)
        run(running, x, down, along, flat)
        assert_same(down, x.double().cumsum(0))
        assert_same(along, x.double().cumsum(1))
        assert_same(flat, x.double().flatten().cumsum(0))


@tw.kernel
def matmul(a, b, c):
    for i, j in tw.tiles(c.shape, (64, 64)):
        acc = 0
        for k in tw.steps(a.shape[1], 128):
            acc += tw.dot(a[i, k], b[k, j])
        c[i, j] = acc


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64], ids=str)
def test_dot_is_exact_on_small_integers(run, dtype):
    for m, k, n in [(1, 1, 1), (7, 3, 17), (65, 131, 67), (128, 0, 128), (0, 5, 3)]:
        a, b = torch.randint(-100, 100, (m, k)), torch.randint(-100, 100, (k, n))
        c = torch.ones(m, n, dtype=torch.float64)
        run(matmul, a.to(dtype), b.to(dtype), c)
        assert_same(c, (a @ b).double())


@pytest.mark.parametrize(
    "shapes",
    [
        ((19,), (19,)),
        ((5, 19), (19,)),
        ((19,), (19, 5)),
        ((19,), (3, 19, 5)),
        ((3, 7, 19), (19, 5)),
        ((3, 7, 19), (3, 19, 5)),
    ],
    ids=str,
)
def test_dot_is_numpys_matmul(run, shapes):
    @tw.kernel
    def product(a, b, c):
        c[...] = a[...] @ b[...]

    a, b = map(sample, shapes)
    c = torch.empty_like(a @ b)
    run(product, a, b, c)
    assert_near(c, a.double() @ b.double())


@tw.kernel
def column_sums(x, out, total):
    for r in tw.tiles(x.shape[0]):
        tw.accumulate(out, slice(None), tw.sum(x[r, :], axis=0))
        tw.accumulate(total, (), tw.sum(x[r, :]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_accumulate_adds_to_what_is_there_and_rounds_once(run, dtype):
    for rows in [0, 1, 1031]:
        x = torch.randint(0, 100, (rows, 77)).to(dtype)
        out, total = torch.full((77,), 3, dtype=dtype), torch.tensor(5, dtype=dtype)
        run(column_sums, x, out, total)
        assert_same(out, (x.double().sum(0) + 3).to(dtype))
        assert_same(total, (x.double().sum() + 5).to(dtype))


def test_accumulate_repeats_bit_for_bit_whatever_the_thread_count():
    x, threads, results = sample((20_011, 77)), torch.get_num_threads(), []
    try:
        for count in [1, 2, 3, 5, 2]:
            torch.set_num_threads(count)
            assert tw._core.thread_count() in (1, count)
            out, total = torch.zeros(77), torch.zeros(())
            column_sums(x, out, total)
            results.append(torch.cat([out, total[None]]))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("add", [tw.accumulate, tw.atomic_add], ids=["accumulate", "atomic_add"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.int16], ids=str)
def test_repeated_indices_all_count(run, add, dtype):
    @tw.kernel
    def histogram(bins, counts):
        for i in tw.tiles(bins.shape[0], 100):
            add(counts, bins[i], 1, where=bins[i] >= 0)

    bins, counts = torch.randint(-1, 37, (50_003,)), torch.zeros(37, dtype=dtype)
    run(histogram, bins, counts)
    assert_same(counts, torch.bincount(bins[bins >= 0]).to(dtype))


def test_each_parallel_loop_ends_before_the_next(run):
    @tw.kernel
    def centre(x, total, y):
        total[0] = 0
        for i in tw.tiles(x.shape[0], 64):
            tw.accumulate(total, 0, tw.sum(x[i]))
        mean = total[0] / x.shape[0]
        for i in tw.tiles(x.shape[0]):
            y[i] = x[i] - mean

    x, y = sample(100_003) + 1, torch.empty(100_003)
    run(centre, x, torch.ones(1), y)
    assert_near(y, x.double() - x.double().mean())


@pytest.mark.parametrize("rows", [0, 255, 257, 1_000_003])
def test_a_long_column_keeps_its_last_terms(run, rows):
    @tw.kernel
    def totals(x, columns, middles):
        columns[:, :] = tw.sum(x[:, :, :], axis=0)
        middles[:] = tw.sum(x[:, :, :], axis=(0, 2))

    # One term after another, a million of these come out 1% too high.
    x = torch.full((rows, 2, 3), 0.1)
    columns, middles = torch.empty(2, 3), torch.empty(2)
    run(totals, x, columns, middles)
    torch.testing.assert_close(columns.double(), x.double().sum(0), rtol=1e-5, atol=0)
    torch.testing.assert_close(middles.double(), x.double().sum((0, 2)), rtol=1e-5, atol=0)
