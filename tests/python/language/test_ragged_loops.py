"""Nested parallel loops whose inner extent depends on the outer iteration."""

import itertools

import pytest
import torch

import tilewright as tw
from support.kernel_samples import assert_same, sample

LENGTHS = [[], [0], [1], [0, 0, 5, 0], [3, 0, 1, 64, 65, 0, 300, 17]]


def starts_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


@tw.kernel
def scale_segments(x, starts, scales, y, size: tw.Const[int | None]):
    for b in tw.grid(starts.shape[0] - 1):
        first, scale = starts[b], 2 * scales[b]
        for i in tw.tiles(tw.span(first, starts[b + 1]), size):
            y[i] = x[i] * scale + (i.index - first)


@pytest.mark.parametrize("size", [None, 1, 16])
def test_segments(run, size):
    for lengths in LENGTHS:
        x, scales = torch.randint(99, (sum(lengths),)), torch.randint(9, (len(lengths),))
        y = torch.full_like(x, -1)
        run(scale_segments, x, starts_of(lengths, torch.int32), scales, y, size)
        parts = zip(x.split(lengths), scales, strict=True) if lengths else []
        assert_same(y, torch.cat([x[:0], *(2 * s * v + torch.arange(len(v)) for v, s in parts)]))


def test_a_span_that_decreases_is_empty_and_one_that_overruns_is_an_error(run):
    x, y = torch.ones(9, dtype=torch.int64), torch.zeros(9, dtype=torch.int64)
    run(scale_segments, x, torch.tensor([6, 8, 1, 3], dtype=torch.int32), x[:3], y, 16)
    assert y.tolist() == [0, 2, 3, 0, 0, 0, 2, 3, 0]
    with pytest.raises(tw.Error, match="out of range"):
        run(scale_segments, x, torch.tensor([0, 4, 10], dtype=torch.int32), x[:2], y, 16)


def test_the_tensors_of_a_list(run):
    @tw.kernel
    def step(ps, gs, rate):
        for k in tw.grid(len(ps)):
            p, g = ps[k], gs[k]
            for i in tw.tiles(p.shape[0]):
                p[i] -= rate * g[i]

    ps, gs = ([sample(n) for n in (2, 0, 5000, 1, 33)] for _ in range(2))
    expected = [p - 0.5 * g for p, g in zip(ps, gs, strict=True)]
    run(step, ps, gs, 0.5)
    assert_same(ps, expected)
    assert "check" not in step.source(ps, gs, 0.5, target="ir:guard_accesses")
    with pytest.raises(tw.Error, match="out of range"):
        run(step, ps, [g[:40] for g in gs], 0.5)
    with pytest.raises(tw.Error, match="a list of length 3"):
        run(step, ps, gs[:3], 0.5)


def test_several_axes_and_levels_and_continue(run):
    @tw.kernel
    def kernel(lengths, y):
        for a, b in tw.grid(2, lengths.shape[0]):
            if lengths[b] == 4:
                continue
            total = 0
            for k in range(b + 1):
                total += lengths[k]
            for i, c in tw.grid(lengths[b], 3):
                if c == 1:
                    continue
                for j in tw.tiles(i + a, 2):
                    y[a, b, i, c, j] += total

    lengths = [3, 4, 0, 5]
    y = torch.zeros(2, 4, 5, 3, 6, dtype=torch.int64)
    expected = y.clone()
    for a, b in itertools.product(range(2), (0, 3)):
        for i in range(lengths[b]):
            expected[a, b, i, ::2, : i + a] = sum(lengths[: b + 1])
    run(kernel, torch.tensor(lengths), y)
    assert_same(y, expected)


def test_a_triangle_of_tiles(run):
    @tw.kernel
    def lower_blocks(x, y):
        for i in tw.tiles(x.shape[0], 8):
            rows = x[i, :]
            for j in tw.tiles(i.stop, 8):
                y[i, j] = tw.dot(rows, x[j, :].T)

    x, y = torch.randint(9, (21, 5)).float(), torch.zeros(21, 21)
    run(lower_blocks, x, y)
    block = torch.arange(21) // 8
    assert_same(y, x @ x.T * (block <= block[:, None]))


def test_statements_between_loops_of_fixed_extents(run):
    @tw.kernel
    def kernel(x, y):
        for b in tw.grid(x.shape[0]):
            largest = tw.max(x[b, :])
            for i in tw.tiles(x.shape[1], 16):
                y[b, i] = x[b, i] - largest

    x, y = sample((3, 50)), torch.empty(3, 50)
    run(kernel, x, y)
    assert_same(y, x - x.amax(1, keepdim=True))
    with pytest.raises(tw.ArgumentError):
        kernel(x, x)


@tw.kernel
def segment_sums(x, starts, sums, total):
    for b in tw.grid(starts.shape[0] - 1):
        for i in tw.tiles(tw.span(starts[b], starts[b + 1]), 8):
            part = tw.sum(x[i, :], 0)
            tw.accumulate(sums, (b, slice(None)), part)
            tw.accumulate(total, slice(None), part)


def test_accumulate(run):
    for lengths in LENGTHS:
        x = torch.randint(9, (sum(lengths), 19)).float()
        sums, total = torch.ones(len(lengths), 19), torch.ones(19)
        run(segment_sums, x, starts_of(lengths), sums, total)
        owners = torch.arange(len(lengths)).repeat_interleave(
            torch.tensor(lengths, dtype=torch.int64)
        )
        assert_same(sums, torch.ones_like(sums).index_add(0, owners, x))
        assert_same(total, 1 + x.sum(0))


def test_accumulate_gives_the_same_bits_on_any_number_of_threads():
    lengths, before = [5, 30_000, 0, 700], torch.get_num_threads()
    x, results = sample((sum(lengths), 19), torch.float64), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append((x.new_zeros(4, 19), x.new_zeros(19)))
            segment_sums(x, starts_of(lengths), *results[-1])
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:-1])


def test_the_checker_finds_races_between_and_within_segments():
    x = torch.ones(9, dtype=torch.int64)
    with pytest.raises(
        tw.CheckError, match=r"(?s)race: y\[2\].*iteration 2 .*2:6.*iteration 0 .*0:4"
    ):
        scale_segments.check(x, torch.tensor([0, 4, 2, 6]), x[:3], x.clone(), 16)

    @tw.kernel
    def last_wins(x, starts, y):
        for b in tw.grid(starts.shape[0] - 1):
            for i in tw.tiles(tw.span(starts[b], starts[b + 1])):
                y[b] = tw.sum(x[i])

    with pytest.raises(tw.CheckError, match=r"race: y\[1\]"):
        last_wins.check(x, torch.tensor([0, 1, 9]), x.clone())


def test_one_tensor_may_be_two_arguments_only_where_every_level_keeps_apart(run):
    @tw.kernel
    def kernel(x, lengths, y, shift: tw.Const[int]):
        for b in tw.grid(x.shape[0]):
            for i in tw.tiles(lengths[b], 4):
                y[b, i] = 2 * x[b, i + shift]

    x, lengths = torch.ones(2, 9), torch.tensor([8, 3])
    run(kernel, x, lengths, x, 0)
    assert x.sum(1).tolist() == [17, 12]
    with pytest.raises(tw.ArgumentError):
        kernel(x, lengths, x, 1)


def test_what_cannot_be_repeated_is_refused():
    @tw.kernel
    def stores(x, y):
        for b in tw.grid(x.shape[0]):
            y[b] = 0
            for i in tw.grid(b):
                x[b, i] = 1

    @tw.kernel
    def rereads(x, y):
        for b in tw.grid(x.shape[0]):
            first = x[b, 0]
            for i in tw.grid(b):
                x[b, i] += first

    @tw.kernel
    def carries(x, y):
        for b in tw.grid(x.shape[0]):
            v = tw.zeros(3)
            v[0] = 1
            for i in tw.grid(b):
                v[1] += 1
                x[b, i] = v[1]

    for kernel, message in [
        (stores, "would repeat it"),
        (rereads, "repeats this load, while others write to x"),
        (carries, "parallel loop"),
    ]:
        with pytest.raises(tw.KernelError, match=message):
            kernel(torch.ones(3, 3), torch.ones(3))
