"""`tw.scan`, against loops in PyTorch."""

import math

import pytest
import torch

import tilewright as tw
from support.kernel_samples import DTYPES, SIZES, assert_same, sample


def scanned(combine, tensors, axis, reverse=False):
    """The oracle. `combine` takes and gives tuples."""
    tensors = [x.flip(axis) if reverse else x for x in torch.broadcast_tensors(*tensors)]
    results = [x.clone() for x in tensors]
    for i in range(1, tensors[0].shape[axis]):
        earlier, later = ([x.select(axis, at) for x in results] for at in (i - 1, i))
        for place, value in zip(later, combine(earlier, later), strict=True):
            place.copy_(value)
    return [x.flip(axis) if reverse else x for x in results]


def affine(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


@tw.kernel
def recurrence(a, b, h, axis: tw.Const[int], reverse: tw.Const[bool]):
    for i in tw.tiles(a.shape[0], 2):
        h[i] = tw.scan(affine, (a[i], b[i]), axis=axis, reverse=reverse)[1]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_recurrence_that_does_not_commute(run, dtype, axis, reverse):
    for n in [*SIZES[:-1], 130]:
        shape = (3, n, 2) if axis == 1 else (3, 2, n)
        a, b = sample(shape, dtype) | 1, sample(shape, dtype)  # odd factors never wrap to zero
        h = torch.empty_like(b)
        run(recurrence, a, b, h, axis, reverse)
        assert_same(h, scanned(affine, (a, b), axis, reverse)[1], n)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_recurrence_of_floats_in_another_layout_and_in_place(run, axis):
    a, b = torch.rand(2, 3, 37, 21).transpose(2, 3)
    expected = scanned(affine, (a.double(), b.double()), axis)[1]
    run(recurrence, a, b, b, axis, False)
    torch.testing.assert_close(b, expected.float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(run, dtype):
    @tw.kernel
    def kernel(x, along, down):
        v = x[...]
        along[...] = tw.scan(tw.maximum, v, 1)
        down[...] = tw.scan(lambda p, q: p, v, 0, reverse=True)

    x = sample((3, 37), dtype)
    along, down = torch.empty_like(x), torch.empty_like(x)
    run(kernel, x, along, down)
    assert_same(along, x.cummax(1).values)
    assert_same(down, x[-1:].expand_as(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_components_of_several_types_that_broadcast(run, axis):
    def segmented(p, q):
        (started, total), (starts, term) = p, q
        return started | starts, tw.where(starts, term, total + term)

    def best(p, q):
        if q[0] > p[0]:
            return q
        return p

    @tw.kernel
    def kernel(x, starts, sums, places):
        v = x[...]
        sums[...] = tw.scan(segmented, (starts[...], v.to(tw.float64)), axis)[1]
        positions = tw.arange(v.shape[1]) if axis else tw.arange(v.shape[0])[:, None]
        places[...] = tw.scan(best, [v, positions], axis)[1]

    x, starts = torch.randperm(19 * 35).reshape(19, 35).float(), torch.rand(19, 35) < 0.2
    sums, places = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    run(kernel, x, starts, sums, places)
    oracle = lambda p, q: (p[0] | q[0], torch.where(q[0], q[1], p[1] + q[1]))  # noqa: E731
    assert_same(sums, scanned(oracle, (starts, x), axis)[1])
    assert_same(places, x.cummax(axis).indices)


def test_combine_uses_outer_scalars_tiles_and_tensors(run):
    @tw.kernel
    def kernel(x, row_caps, column_caps, cap, along, down):
        caps = row_caps[:][:, None]
        for i in tw.grid(x.shape[0]):
            along[i] = tw.scan(lambda p, q, i=i: min(p + q, caps, cap + i), x[i], 1)
            down[i] = tw.scan(lambda p, q: tw.minimum(p + q, column_caps[:]), x[i], 0)

    x = torch.randint(0, 9, (2, 11, 41))
    row_caps, column_caps = torch.randint(9, 200, (11,)), torch.randint(9, 60, (41,))
    along, down = torch.empty_like(x), torch.empty_like(x)
    run(kernel, x, row_caps, column_caps, 120, along, down)
    caps = row_caps[:, None].minimum(torch.tensor([120, 121])[:, None, None])
    assert_same(along, x.cumsum(2).minimum(caps))
    assert_same(down, x.cumsum(1).minimum(column_caps))


def test_a_scan_takes_the_type_that_combine_gives(run):
    @tw.kernel
    def kernel(x, flags, y, counts):
        y[:] = tw.scan(tw.logaddexp, x[:], 0)
        counts[:] = tw.scan(lambda p, q: p.to(tw.int32) + q, flags[:], 0)

    x, flags = torch.randint(-5, 5, (300,)), torch.rand(300) < 0.9
    y, counts = torch.empty(300), torch.empty(300, dtype=torch.int64)
    run(kernel, x, flags, y, counts)
    torch.testing.assert_close(y, x.double().logcumsumexp(0).float())
    assert_same(counts, flags.cumsum(0))


def test_scans_of_scans_and_of_constants_and_of_one_element(run):
    @tw.kernel
    def kernel(x, y, total, first):
        v = x[...]
        ones = tw.cumsum(tw.full(v.shape, 1), 1)
        twice = tw.scan(lambda p, q: p + q, tw.cumsum(v, 1) + ones, 1)
        y[...] = twice
        total[:] = tw.sum(twice, 1)
        first[...] = tw.scan(affine, (v[:1, :1], v[1:2, :1]), 1)[1]

    x = torch.randint(-9, 9, (3, 100))
    y, total, first = torch.empty_like(x), x.new_empty(3), x.new_empty(1, 1)
    run(kernel, x, y, total, first)
    assert_same(y, (x + 1).cumsum(1).cumsum(1))
    assert_same(total, y.sum(1))
    assert_same(first, x[1:2, :1])


def test_a_later_nan_or_infinity_leaves_earlier_results_alone(run):
    @tw.kernel
    def kernel(x, y):
        y[:] = tw.cumsum(x[:])

    x = torch.tensor([1, 2, math.inf, 3, -math.inf, *range(20)])
    y = torch.empty_like(x)
    run(kernel, x, y)
    assert_same(y, x.cumsum(0))


def stores(p, q, x):
    x[0] = p
    return p + q


def prints(p, q, x):
    print(p)
    return p + q


def asserts(p, q, x):
    assert p > 0
    return p + q


def loops(p, q, x):
    while p < q:
        p *= 2
    return p


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (stores, "cannot store, print or assert"),
        (prints, "cannot store, print or assert"),
        (asserts, "cannot store, print or assert"),
        (loops, "cannot hold this loop or branch"),
        (lambda p, q, x: x[int(p)], "must be element-wise"),
        (lambda p, q, x: p + x[:], "varies along the axis of the scan"),
        (lambda p, q, x: (p, q), "one value for each tile of the scan, which is 1, not 2"),
    ],
)
def test_refusals(combine, message):
    @tw.kernel
    def kernel(x):
        x[:] = tw.scan(lambda p, q: combine(p, q, x), x[:], 0)

    with pytest.raises(tw.KernelError, match=message):
        kernel(torch.ones(3))


def test_combine_cannot_change_a_list_or_a_name_outside_it():
    @tw.kernel
    def appends(x):
        seen = []
        x[:] = tw.scan(lambda p, q: seen.append(p) or q, x[:], 0)

    @tw.kernel
    def counts(x):
        calls = 0

        def combine(p, q):
            nonlocal calls
            calls += 1
            return p + q

        x[:] = tw.scan(combine, x[:], 0) + calls

    for kernel in appends, counts:
        with pytest.raises(tw.KernelError):
            kernel(torch.ones(3))


def test_the_checker_looks_inside_combine():
    @tw.kernel
    def kernel(x):
        x[:] = tw.scan(lambda p, q: p // q, x[:], 0)

    with pytest.raises(tw.CheckError, match="division by zero"):
        kernel.check(torch.tensor([4, 2, 0]))
