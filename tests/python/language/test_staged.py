"""Staged kernels that are right, compiled and checked."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from support.kernel_samples import assert_near, assert_same, sample


def gelu(v):
    return 0.5 * v * (1 + tw.tanh(0.7978845608028654 * (v + 0.044715 * v**3)))


@tw.kernel
def gelu_staged(x, y, tile: tw.Const[int], cores: int):
    for share in tw.split(x.shape[0], align=tile, cores=cores):
        inbound, outbound = tw.queue(tile, x.dtype, depth=2), tw.queue(tile, y.dtype, depth=2)
        for part in tw.steps(share, tile):
            slot = inbound.acquire()
            tw.copy_async(slot, x.view(part))
            inbound.push(slot)

            source, result = inbound.pop(), outbound.acquire()
            result[:] = gelu(source[:])
            inbound.release(source)
            outbound.push(result)

            slot = outbound.pop()
            tw.copy_async(y.view(part), slot)
            outbound.release(slot)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_double_buffered_gelu(run, dtype):
    for n in [0, 1, 127, 128, 129, 1025, 5000]:
        x, y = sample(n, dtype), torch.full((n,), torch.nan, dtype=dtype)
        run(gelu_staged, x, y, 128, 8)
        assert_near(y, F.gelu(x.double(), approximate="tanh"))


@pytest.mark.parametrize("step", [1, 3])
def test_in_place(run, step):
    x = sample(3000)[::step]
    exact = F.gelu(x.double(), approximate="tanh")
    run(gelu_staged, x, x, 128, 3)
    assert_near(x, exact)


def test_split_gives_each_core_at_most_one_aligned_share(run):
    @tw.kernel
    def starts(y, align, cores):
        for share in tw.split(y.shape[0], align, cores):
            y[share] = share.start

    for n, align, cores in [(1, 8, 4), (64, 8, 8), (65, 8, 8), (100, 1, 7), (100, 7, 1000)]:
        y = torch.full((n,), -1)
        run(starts, y, align, cores)
        first, sizes = y.unique_consecutive(return_counts=True)
        assert len(first) <= cores and not (first % align).any()
        assert_same(first, sizes.cumsum(0) - sizes)
        assert sizes.max() < n / cores + align


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_prologue_keeps_several_copies_in_flight(run, depth):
    def fetch(queue, x, start, stop):
        if start < stop:
            slot = queue.acquire()
            tw.copy_async(slot, x.view(tw.span(start, min(start + 8, stop))))
            queue.push(slot)

    @tw.kernel
    def negate(x, y, depth: tw.Const[int]):
        for share in tw.split(x.shape[0], 8, 2):
            queue = tw.queue(8, x.dtype, depth)
            for ahead in range(depth - 1):
                fetch(queue, x, share.start + 8 * ahead, share.stop)
            for part in tw.steps(share, 8):
                fetch(queue, x, part.start + 8 * (depth - 1), share.stop)
                source = queue.pop()
                y[part] = -source[:]
                queue.release(source)

    for n in [0, 1, 8, 17, 131]:
        x, y = sample(n), torch.zeros(n)
        run(negate, x, y, depth)
        assert_same(y, -x)


def test_buffers_are_popped_in_the_order_of_their_pushes(run):
    @tw.kernel
    def swap(x, y):
        queue = tw.queue(8, x.dtype)
        first, second = queue.acquire(), queue.acquire()
        first[:], second[:] = x[:5], x[5:8]
        queue.push(second)
        queue.push(first)
        at = 0
        for _ in range(2):
            slot = queue.pop()
            y[at : at + slot.shape[0]] = slot[:]
            at += slot.shape[0]
            queue.release(slot)

    x, y = sample(8), torch.zeros(8)
    run(swap, x, y)
    assert_same(y, x.roll(3))


def test_a_matmul_through_two_dimensional_buffers(run):
    @tw.kernel
    def matmul(a, b, c):
        for i, j in tw.tiles(c.shape, (8, 16)):
            left, right = tw.scratch((8, 8), a.dtype), tw.scratch((8, 16), b.dtype)
            total = tw.scratch((8, 16), c.dtype)
            total[:] = tw.zeros((i, j))
            for k in tw.steps(a.shape[1], 8):
                tw.copy_async(left, a.view(i, k))
                tw.copy_async(right, b.view(k, j))
                tw.barrier()
                total[:] += left[:] @ right[:]
            tw.copy_async(c.view(i, j), total)

    for m, k, n in [(1, 1, 1), (8, 8, 16), (19, 21, 37), (3, 0, 5)]:
        a, b, c = sample((m, k)), sample((k, n)), torch.full((m, n), torch.nan)
        run(matmul, a, b, c)
        assert_near(c, a.double() @ b.double())


def test_a_reduction_sees_only_the_valid_extent(run):
    @tw.kernel
    def row_means(x, y):
        for rows in tw.split(x.shape[0], cores=2):
            buffer = tw.scratch(64, x.dtype)
            for row in rows:
                tw.copy_async(buffer, x.view(row, slice(0, 40 - 9 * row)))
                tw.barrier()
                y[row] = tw.mean(buffer[:])

    x, y = sample((5, 40)), torch.zeros(5)
    run(row_means, x, y)
    assert_near(y, torch.stack([x[row, : 40 - 9 * row].double().mean() for row in range(5)]))


def test_one_half_of_a_buffer_is_used_while_the_other_is_filled(run):
    @tw.kernel
    def ping_pong(x, y):
        buffer = tw.scratch((2, 8), x.dtype)
        tw.copy_async(buffer.view(0), x.view(0))
        for row in range(x.shape[0]):
            tw.barrier()
            if row + 1 < x.shape[0]:
                tw.copy_async(buffer.view((row + 1) % 2), x.view(row + 1))
            y[row] = 2 * buffer[row % 2]

    x, y = sample((5, 8)), torch.zeros(5, 8)
    run(ping_pong, x, y)
    assert_same(y, 2 * x)


def test_a_buffer_may_be_read_while_it_is_copied_out(run):
    @tw.kernel
    def both(x, copied, negated, tile: int):
        for part in tw.tiles(x.shape[0], tile):
            buffer = tw.scratch(tile, x.dtype)
            buffer[:] = x[part]
            tw.copy_async(copied.view(part), buffer)
            negated[part] = -buffer[:]

    x, (copied, negated) = sample(43, torch.int32), torch.zeros(2, 43, dtype=torch.int32)
    run(both, x, copied, negated, 8)
    assert_same(copied, x)
    assert_same(negated, -x)
