"""Races are caught with both lines and both iterations, and what only looks like one is not."""

import numpy as np
import pytest

import tilewright as tw
from backends.check.planted_faults import caught, ramp, zeros


def test_two_iterations_write_one_element_from_one_line():
    @tw.kernel
    def scatter(keys, y):
        for i in tw.tiles(keys.shape[0], 2):
            y[keys[i]] = 1  # fault, other

    scatter.check(np.array([3, 1, 0, 2, 4]), zeros(5))
    message = caught(scatter, np.array([3, 1, 0, 2, 1]), zeros(5))
    assert "race: y[1] is written here, in iteration 4:5 (line N)" in message
    assert "and written here, in iteration 0:2 (line N)" in message


def test_two_lines_write_one_element():
    @tw.kernel
    def borders(y):
        for i, j in tw.tiles((4, 4), (2, 2)):
            y[i, j] = 0  # fault
            y[i.start, j.stop] = 1  # other

    message = caught(borders, zeros(4, 5))
    assert "y[0, 2] is written here, in iteration 0:2 (line N), 2:4 (line N)" in message
    assert "and written here, in iteration 0:2 (line N), 0:2 (line N)" in message


def test_a_read_of_what_an_earlier_iteration_wrote():
    @tw.kernel
    def running(y):
        for i in tw.grid(y.shape[0] - 1):
            before = y[i]  # fault
            y[i + 1] = before + 1  # other

    message = caught(running, zeros(4))
    assert "race: y[1] is read here, in iteration 1 " in message
    assert "and written here, in iteration 0 " in message


def test_a_write_of_what_an_earlier_iteration_read():
    @tw.kernel
    def shift(y):
        for i in tw.grid(y.shape[0] - 1):
            after = y[i + 1]  # other
            y[i] = after  # fault

    message = caught(shift, zeros(4))
    assert "race: y[1] is written here, in iteration 1 " in message
    assert "and read here, in iteration 0 " in message


def test_a_writers_own_read_does_not_hide_anothers():
    @tw.kernel
    def last_one_writes(y):
        for i in tw.grid(3):
            v = y[0]  # other
            if i == 2:
                y[0] = v + 1  # fault

    assert "and read here, in iteration 0 " in caught(last_one_writes, zeros(1))


def test_a_plain_sum():
    @tw.kernel
    def total(x, y):
        for i in tw.tiles(x.shape[0], 4):
            y[0] += tw.sum(x[i])  # fault, other

    assert "race: y[0]" in caught(total, ramp(8), zeros(1))


def test_an_atomic_races_with_a_store_or_a_load():
    @tw.kernel
    def cleared_inside(y):
        for i in tw.grid(2):
            if i == 0:
                y[0] = 0  # other
            tw.atomic_add(y, 0, 1)  # fault

    @tw.kernel
    def read_too_soon(y, seen):
        for i in tw.grid(2):
            tw.atomic_add(y, 0, 1)  # other
            if i == 1:
                seen[0] = y[0]  # fault

    assert "race: y[0] is written here" in caught(cleared_inside, zeros(1))
    assert "race: y[0] is read here" in caught(read_too_soon, zeros(1), zeros(1))


def test_a_race_in_a_list_of_strided_views():
    @tw.kernel
    def fill(ys):
        for i in tw.grid(3):
            ys[min(i, 1)][2, 1] = i  # fault, other

    assert "race: ys[1][2, 1]" in caught(fill, [zeros(2, 3).T, zeros(2, 3).T])


def test_a_race_between_copies():
    @tw.kernel
    def same_place(x, y):
        for share in tw.split(x.shape[0], 8, 2):
            buffer = tw.scratch(8, x.dtype)
            buffer[:] = x[share]
            tw.copy_async(y.view(tw.span(0, 8)), buffer)  # fault, other

    assert "race: y[0] is written here, in iteration 8:16" in caught(same_place, ramp(16), zeros(8))


@pytest.mark.parametrize("add", [tw.atomic_add, tw.accumulate])
def test_sums_across_iterations_are_not_races(add):
    @tw.kernel
    def histogram(keys, counts, total):
        counts[:] = 0
        for i in tw.tiles(keys.shape[0], 3):
            add(counts, keys[i], 1)
        total[0] = tw.sum(counts[:])

    keys, counts, total = np.arange(20) % 3, ramp(3), zeros(1)
    histogram.check(keys, counts, total)
    assert (counts.tolist(), total[0]) == ([7, 7, 6], 20)


def test_in_place_and_interleaved_views_are_not_races():
    @tw.kernel
    def double(x, y):
        for i in tw.tiles(x.shape[0], 3):
            y[i] = x[i]
            y[i] += x[i]

    x = ramp(10)
    double.check(x, x)
    assert (x == 2 * ramp(10)).all()
    double.check(x[::2], x[1::2])
    assert (x[1::2] == 2 * x[::2]).all()


def test_a_later_loop_may_read_what_an_earlier_one_wrote():
    @tw.kernel
    def reverse(x, middle, y):
        n = x.shape[0]
        for i in tw.grid(n):
            middle[i] = x[i]
        for i in tw.grid(n):
            y[i] = middle[n - 1 - i] + middle[1]
        for i in tw.grid(n):
            middle[i] = 0

    y = zeros(5)
    reverse.check(ramp(5), zeros(5), y)
    assert y.tolist() == [5, 4, 3, 2, 1]


def test_masked_lanes_do_not_race():
    @tw.kernel
    def diagonal(y):
        for i in tw.grid(y.shape[0]):
            tw.store(y, slice(None), i, where=tw.arange(y.shape[0]) == i)

    y = zeros(5)
    diagonal.check(y)
    assert (y == ramp(5)).all()


def test_an_input_that_fits_one_tile_still_shows_its_race():
    @tw.kernel
    def total(x, y):
        for i in tw.tiles(x.shape[0]):
            y[0] = tw.sum(x[i])  # fault, other

    assert "in iteration 3:5" in caught(total, ramp(5), zeros(1))
