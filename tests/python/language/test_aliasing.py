"""Outputs that share memory with themselves, with inputs, or with each other."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw
from benchmarks.given_outputs import matmul


@tw.kernel
def add(a, b, c):
    for i in tw.tiles(c.shape[0]):
        c[i, ...] = a[i, ...] + b[i, ...]


@tw.kernel
def swap(a, b):
    for i in tw.tiles(a.shape[0]):
        old = a[i]
        a[i] = b[i]
        b[i] = old


@tw.kernel
def double_each(xs, ys):
    for n in range(len(xs)):
        ys[n][:] = 2 * xs[n][:]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def assert_refused(message, memory, kernel, *arguments):
    before = np.array(memory)
    with pytest.raises(tw.ArgumentError, match=message):
        kernel(*arguments)
    np.testing.assert_array_equal(memory, before)


def test_inputs_may_overlap_freely(run):
    x, y = ramp(101), np.empty(100, np.float32)
    run(add, x[1:], x[:-1], y)
    np.testing.assert_array_equal(y, x[1:] + x[:-1])


def test_an_output_may_be_an_input_when_iterations_keep_to_their_parts(run):
    x = ramp(20_001)
    run(add, x, x, x)
    run(add, torch.from_numpy(x), np.ones_like(x), x[:])
    np.testing.assert_array_equal(x, 2 * ramp(20_001) + 1)


def test_a_load_sees_a_store_under_another_name(run):
    @tw.kernel
    def write_then_read(x, y, before, after):
        for i in tw.tiles(x.shape[0]):
            old = x[i]
            y[i] = old + 1
            before[i], after[i] = old, x[i]

    # Code that was compiled for separate tensors must not serve a shared one, nor the reverse.
    for shared in [False, True, False]:
        x, (y, before, after) = ramp(77), np.zeros((3, 77), np.float32)
        run(write_then_read, x, x if shared else y, before, after)
        np.testing.assert_array_equal(before, ramp(77))
        np.testing.assert_array_equal(after, ramp(77) + shared)


def test_one_memory_may_have_two_types(run):
    @tw.kernel
    def bits_of_double(floats, integers, bits):
        for i in tw.tiles(floats.shape[0]):
            floats[i] = 2 * floats[i]
            bits[i] = integers[i]

    x, bits = ramp(77), np.zeros(77, np.int32)
    run(bits_of_double, x, x.view(np.int32), bits)
    np.testing.assert_array_equal(bits, (2 * ramp(77)).view(np.int32))


@pytest.mark.parametrize(
    "split",
    [
        lambda x: (x[:3], x[3:]),
        lambda x: (x[::2], x[1::2]),
        lambda x: (x[:, :5], x[:, 5:]),
        lambda x: (x[:, ::2], x[::-1, 1::2]),
        lambda x: (x[:3, :3], x[1:4, 3:6].T),
    ],
)
def test_views_may_interleave_if_they_share_no_element(run, split):
    x, expected = ramp(6, 10), ramp(6, 10)
    run(swap, *split(x))
    first, second = split(expected)
    first[:], second[:] = second.copy(), first.copy()
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    "split",
    [
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[::-1], x),
        lambda x: (x.T, x),
        lambda x: (x[:4, :4], x[3:7, 3:7]),
        lambda x: (np.broadcast_to(x[2], x.shape), x),
        lambda x: (x.view(np.int16)[:, 1::2], x),
    ],
)
def test_a_partial_overlap_is_refused(split):
    x = ramp(8, 8)
    a, c = split(x)
    assert_refused("^c is written, and overlaps a ", x, add, a, np.ones(c.shape, np.float32), c)


def test_overlap_is_judged_exactly_for_every_pair_of_small_slices():
    x = ramp(12)
    slices = [np.s_[start::step] for start in range(12) for step in (1, 2, 3, -1, -4)]
    views = [x[part][:3] for part in slices if len(x[part]) >= 3]
    for a, b in itertools.product(views, repeat=2):
        same = a.ctypes.data == b.ctypes.data and a.strides == b.strides
        if np.shares_memory(a, b) and not same:
            assert_refused("overlaps", x, swap, a, b)
        else:
            expected = b.tolist(), a.tolist()
            swap(a, b)
            assert (a.tolist(), b.tolist()) == expected


def test_the_same_view_is_refused_when_iterations_would_race():
    @tw.kernel
    def reverse(x, y):
        for i in tw.tiles(x.shape[0]):
            y[i] = x[x.shape[0] - 1 - i.index]

    @tw.kernel
    def difference(x, y):
        for i in tw.tiles(x.shape[0] - 1):
            y[i] = x[i + 1] - x[i]

    a, b, x = ramp(8, 8), ramp(8, 8), ramp(9)
    assert_refused("^a and c overlap, and one iteration of matmul", a, matmul, a, b, a)
    assert_refused("^b and c overlap", b, matmul, a, b, b)
    assert_refused("^x and y overlap", x, reverse, x, x)
    assert_refused("^x and y overlap", x, difference, x, x)


def test_sequential_code_may_overwrite_its_input_in_any_order(run):
    @tw.kernel
    def reverse(x, y):
        y[:] = x[::-1]

    x = ramp(1001)
    run(reverse, x, x)
    np.testing.assert_array_equal(x, ramp(1001)[::-1])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:1].expand(4, 3),
        lambda x: x[:3].expand(4, 3),
        lambda x: x.unfold(0, 3, 2)[:4],
        lambda x: x.as_strided((4, 3), (2, 3)),
    ],
)
def test_an_output_that_overlaps_itself_is_refused(view):
    x, ones = torch.zeros(16), torch.ones(4, 3)
    assert_refused("^c is written, but overlaps itself", x.numpy(), add, ones, ones, view(x))


def test_an_output_may_have_tangled_strides_if_its_elements_are_distinct(run):
    x, values = torch.zeros(16), torch.arange(9.0).reshape(3, 3)
    run(add, values, values, x.as_strided((3, 3), (2, 3)))
    assert torch.equal(x.as_strided((3, 3), (2, 3)), 2 * values)


def test_members_of_lists_are_checked_against_each_other(run):
    x = ramp(2000, 4)
    run(double_each, list(x[:1000]), list(x[1000:]))
    run(double_each, list(x[1000:]), list(x[1000:]))
    np.testing.assert_array_equal(x[1000:], 4 * x[:1000])

    outputs = list(x[1000:])
    outputs[617] = x.ravel()[22:26]
    message = r"^ys\[617\] is written, and overlaps xs\[5\] "
    assert_refused(message, x, double_each, list(x[:1000]), outputs)
