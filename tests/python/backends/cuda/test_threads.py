"""Kernels in which a block's threads depend on each other, or a tile outgrows its home."""

import re

import pytest
import torch

import emulation
import tilewright as tw
from backends.cuda.sources import stages_of
from benchmarks.given_outputs import gelu
from support.kernel_samples import assert_near, assert_same, sample

BARRIER = "device::barrier();"


def without(statement, number):
    """An edit that drops one occurrence of a statement from the stages."""

    def edit(source):
        start = source.index("\nSTAGE(")
        place = (
            start + [m.start() for m in re.finditer(re.escape(statement), source[start:])][number]
        )
        return source[:place] + ";" + source[place + len(statement) :]

    return edit


@tw.kernel
def pascal(table):
    """Each row is read, shifted, by other threads than wrote it."""
    for b in tw.grid(table.shape[0]):
        for row in range(1, table.shape[1]):
            table[b, row, 1:] = table[b, row - 1, 1:] + table[b, row - 1, :-1]


def pascal_is_right(run):
    table = torch.ones(2, 6, 1500, dtype=torch.int64)
    table[:, 0] = torch.arange(1500) ** 2
    expected = table.clone()
    for row in range(1, 6):
        expected[:, row, 1:] = expected[:, row - 1, 1:] + expected[:, row - 1, :-1]
    run(pascal, table)
    return torch.equal(table, expected)


@tw.kernel
def centre(x, y):
    for r in tw.tiles(x.shape[0], 2):
        y[r, :] = x[r, :] - tw.max(x[r, :], axis=1, keepdims=True)


def centre_is_right(run):
    x, y = sample((4, 1000)), torch.zeros(4, 1000)
    run(centre, x, y)
    return torch.equal(y, x - x.amax(1, keepdim=True))


@tw.kernel
def mirror_ahead(x, y):
    """The next tile is on its way while this one is reversed."""
    for share in tw.split(x.shape[0], align=1024, cores=1):
        inbound = tw.queue(1024, x.dtype, depth=2)
        first = inbound.acquire()
        tw.copy_async(first, x.view(tw.span(share.start, share.start + 1024)))
        inbound.push(first)
        for part in tw.steps(share, 1024):
            if part.stop < share.stop:
                slot = inbound.acquire()
                tw.copy_async(slot, x.view(part + 1024))
                inbound.push(slot)
            ready = inbound.pop()
            y[part] = ready[part.size - 1 - tw.arange(part.size)]
            inbound.release(ready)


def mirror_is_right(run):
    x, y = sample(5 * 1024), torch.zeros(5 * 1024)
    run(mirror_ahead, x, y)
    return torch.equal(y, x.view(5, -1).flip(1).flatten())


@pytest.mark.parametrize("is_right", [pascal_is_right, centre_is_right, mirror_is_right])
def test_threads_wait_for_each_other(run, is_right):
    assert is_right(run)


@pytest.mark.parametrize(
    ("is_right", "statement", "number"),
    [
        (pascal_is_right, BARRIER, 0),
        (centre_is_right, BARRIER, 0),
        (mirror_is_right, BARRIER, 1),
        (mirror_is_right, "device::commit_copies();", 1),
    ],
)
def test_the_emulation_notices_a_missing_wait(double, is_right, statement, number):
    assert is_right(emulation.run)
    with emulation.edited(without(statement, number)):
        assert not is_right(emulation.run)


def test_threads_that_keep_to_their_own_points_need_no_barrier():
    @tw.kernel
    def powers(x, y):
        for i in tw.tiles(x.shape[0], 2048):
            y[i] = x[i]
            power = x[i]
            for _ in range(x.shape[0] % 5):
                power *= x[i]
                y[i] += power

    for kernel in (gelu, powers):
        stages = stages_of(kernel, sample(9), sample(9))
        assert BARRIER not in stages
        assert "shared" not in stages


@tw.kernel
def reverse_rows(x):
    for r in tw.grid(x.shape[0]):
        x[r, :] = x[r, ::-1]


@pytest.mark.parametrize("width", [1, 255, 5003, 70_001], ids=["one", "odd", "shared", "spilled"])
def test_a_kept_tile_of_any_size(run, width):
    x = sample((11, width))
    expected = x.flip(1)
    run(reverse_rows, x)
    assert_same(x, expected)


@tw.kernel
def sums_both_ways(x, rows, columns, whole, fixed: tw.Const[bool]):
    for b in tw.grid(x.shape[0]):
        shape = [tw.static(n) if fixed else n for n in (x.shape[1], x.shape[2], x.shape[3])]
        v = x[b, : shape[0], : shape[1], : shape[2]]
        rows[b, :] = tw.sum(v, axis=(0, 2))
        columns[b, :, :] = tw.sum(v, axis=1)
        whole[b] = tw.sum(v)


@pytest.mark.parametrize("fixed", [False, True])
def test_reductions_along_any_axes_of_any_shape(run, fixed):
    shapes = [(3, 5, 7), (2, 33, 64)]
    shapes += [] if fixed else [(1, 1, 1), (1, 700, 4), (300, 2, 1), (2, 3, 1100), (4, 0, 8)]
    for i, j, k in shapes:
        x = torch.randint(-99, 99, (2, i, j, k)).float()
        rows, columns, whole = torch.ones(2, j), torch.ones(2, i, k), torch.ones(2)
        run(sums_both_ways, x, rows, columns, whole, fixed)
        assert_same((rows, columns, whole), (x.sum((1, 3)), x.sum(2), x.sum((1, 2, 3))))


@tw.kernel
def normalise(x, count, y):
    """Values pass from the top level to a loop, and from one loop through memory to the next."""
    n = count[0]
    mean = tw.sum(x[:n, :], axis=0) / n
    assert n > 1, "too few rows"
    for r in tw.tiles(n):
        y[r, :] = x[r, :] - mean
    largest = tw.max(y[:n, :])
    for r in tw.tiles(n):
        y[r, :] = y[r, :] / largest


def test_values_pass_between_stages_unless_one_stops(run):
    x, y = sample((400, 37)), torch.zeros(400, 37)
    with pytest.raises((tw.ArgumentError, tw.CheckError), match="too few rows"):
        run(normalise, x, torch.tensor([1]), y)
    assert not y.any()
    run(normalise, x, torch.tensor([300]), y)
    centred = x[:300].double() - x[:300].double().mean(0)
    assert_near(y[:300], centred / centred.max())


@tw.kernel
def number_blocks(out):
    for i in tw.grid(out.shape[0]):
        for j in tw.grid(out.shape[1]):
            out[i, j] = i * 1_000_000 + j


@pytest.mark.parametrize("shape", [(65_537, 1), pytest.param((2, 65_537), marks=pytest.mark.slow)])
def test_a_grid_past_65535(double, shape):
    out = torch.zeros(shape, dtype=torch.int64)
    emulation.run(number_blocks, out)
    assert_same(out, torch.arange(shape[0])[:, None] * 1_000_000 + torch.arange(shape[1]))


@tw.kernel
def total_of(xs, out):
    for i in tw.tiles(out.shape[0]):
        total = tw.zeros(i, out.dtype)
        for k in range(len(xs)):
            total += xs[k][i]
        out[i] = total


def test_a_list_longer_than_a_launchs_parameters(run):
    xs = [torch.randint(99, (14,))[:: 1 + k % 2][:7] for k in range(400)]
    out = torch.zeros(7, dtype=torch.int64)
    run(total_of, xs, out)
    assert_same(out, sum(xs))


def test_a_tile_that_nothing_bounds_is_reported(double):
    @tw.kernel
    def median_index(sizes, out):
        for b in tw.grid(sizes.shape[0]):
            out[b] = tw.sum(tw.cumsum(tw.arange(sizes[b])))

    out = torch.zeros(2, dtype=torch.int64)
    with pytest.raises(tw.ArgumentError, match=r"a tile of shape \(5000\) is larger than the room"):
        emulation.run(median_index, torch.tensor([4, 5000]), out)
    assert out.tolist() == [10, 0]


@tw.kernel
def add_all(x, out):
    for i in tw.tiles(x.shape[0], 64):
        tw.atomic_add(out, i.index % 3, x[i])


def test_atomic_sums_keep_subnormals(run):
    x, out = torch.full((300,), 2.0**-140), torch.zeros(3)
    run(add_all, x, out)
    assert_same(out, torch.full((3,), 100 * 2.0**-140))
