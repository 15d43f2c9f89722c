"""Faults that random programs, or a close reading, once found in the compiler."""

import numpy as np
import pytest

import tilewright as tw


def test_address_that_depends_on_the_size_of_the_tile(run):
    @tw.kernel
    def kernel(x, y):
        for i in tw.tiles(y.shape[0], 8):
            y[i] = tw.exp(x[i + i.size]) / tw.sum(tw.exp(x[i + i.size]))

    y = np.zeros(20)
    run(kernel, np.repeat([9.0, 0.0, 9.0], [8, 16, 8]), y)
    np.testing.assert_array_equal(y, np.repeat([1 / 8, 1 / 4], [16, 4]))


def test_comparison_whose_difference_overflows(run):
    @tw.kernel
    def kernel(x, y):
        n = x.shape[0]
        y[0] = n - 5 >= 2**63 - 1
        y[1] = n + 5 <= -(2**63)
        y[2] = n - 2**62 - 1 > 2**62 + 1

    y = np.ones(3, bool)
    run(kernel, np.zeros(9), y)
    assert not y.any()


@pytest.mark.parametrize("extreme", [tw.minimum, tw.maximum])
def test_constants_break_a_tie_of_zeros_as_loaded_values_do(run, extreme):
    @tw.kernel
    def kernel(x, y):
        y[0] = extreme(0.0, -0.0)
        y[1] = extreme(x[0], x[1])

    y = np.ones(2)
    run(kernel, np.array([0.0, -0.0]), y)
    assert y.tobytes() == np.zeros(2).tobytes()


@pytest.mark.parametrize("limit", [-(2**63), -(2**63) + 3, 0, 2**63 - 6, 2**63 - 4, 2**63 - 1])
def test_consecutive_integers_wrap_when_compared(run, limit):
    @tw.kernel
    def kernel(y, first, limit):
        v = first + tw.arange(y.shape[1])
        y[0, :], y[1, :], y[2, :], y[3, :] = v < limit, v <= limit, v > limit, v >= limit

    y = np.zeros((4, 21), bool)
    run(kernel, y, 2**63 - 6, limit)
    v = np.int64(2**63 - 6) + np.arange(21)
    np.testing.assert_array_equal(y, [v < limit, v <= limit, v > limit, v >= limit])


def test_an_empty_tile_takes_any_empty_shape(run):
    @tw.kernel
    def fill(y):
        y[:, :1] = 5 + tw.sum(tw.arange(0).reshape(y.shape[0], 0), axis=1, keepdims=True)

    y = np.zeros((3, 2), np.int64)
    run(fill, y)
    assert y.tolist() == [[5, 0]] * 3


def test_a_float_that_was_an_integer_has_no_negative_zero(run):
    @tw.kernel
    def truncate(x, y):
        y[:, :] = x[:][:, None].to(tw.int32)

    y = np.ones((2, 18), np.float32)
    run(truncate, np.array([-0.5, -0.0], np.float32), y)
    assert (y == 0).all() and not np.signbit(y).any()
