"""Subscripts, shapes and the order of memory accesses, against NumPy."""

import numpy as np
import pytest

import tilewright as tw

X = np.arange(5 * 7 * 19, dtype=np.float32).reshape(5, 7, 19)
PICKS = np.array([4, 0, 0, 2])

SUBSCRIPTS = {
    "integers": lambda p, n: (1, -2, 3),
    "implied axes": lambda p, n: 2,
    "ellipsis": lambda p, n: (..., -1),
    "new axes": lambda p, n: (None, 1, ..., None, slice(2, 5)),
    "slices": lambda p, n: (slice(1, None), slice(None, -2), slice(-17, -1)),
    "steps": lambda p, n: (slice(None, None, 2), slice(None, None, -1), slice(17, 2, -3)),
    "empty": lambda p, n: (slice(3, 3), slice(4, 2)),
    "run-time bounds": lambda p, n: (n, slice(n, 2 * n), slice(n - 1, None, 2)),
    "gather": lambda p, n: (slice(None), p[2:]),
    "paired gathers": lambda p, n: (p[2:], p[2:] + 1),
    "outer gathers": lambda p, n: (slice(None), p[2:, None], p[None, 2:]),
    "separated gathers": lambda p, n: (p[2:], slice(None), p[2:]),
    "integer apart from gather": lambda p, n: (1, slice(None), p[2:]),
}


@tw.kernel
def subscripts(index: tw.Const[object], x, picks, n, loaded, sliced, stored, assigned):
    at = index(picks[:], n)
    loaded[...] = x[at]
    tile = x[...]
    sliced[...] = tile[at]
    stored[at] = -x[at]
    tile[at] = -x[at]
    assigned[...] = tile


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_subscripts_of_tensors_and_tiles_are_numpys(run, name):
    at = SUBSCRIPTS[name](PICKS, 3)
    loaded, sliced = np.zeros_like(X[at]), np.zeros_like(X[at])
    stored, assigned, expected = X.copy(), np.zeros_like(X), X.copy()
    run(subscripts, SUBSCRIPTS[name], X, PICKS, 3, loaded, sliced, stored, assigned)
    expected[at] = -X[at]
    np.testing.assert_array_equal(loaded, X[at])
    np.testing.assert_array_equal(sliced, X[at])
    np.testing.assert_array_equal(stored, expected)
    np.testing.assert_array_equal(assigned, expected)


MOVES = {
    "T": (lambda v: v.T, X.T),
    "permute": (lambda v: v.permute(1, -1, 0), X.transpose(1, 2, 0)),
    "flatten": (lambda v: v.T.reshape(-1), X.T.reshape(-1)),
    "regroup": (lambda v: v.reshape((v.shape[2], -1, 5))[1:], X.reshape(19, 7, 5)[1:]),
    "concat": (lambda v: tw.concat([v[..., 3:], -v], -1), np.concatenate([X[..., 3:], -X], -1)),
    "broadcast": (lambda v: v[:, 0, 0, None] * v[0, 0], X[:, 0, 0, None] * X[0, 0]),
    "full": (lambda v: tw.full((3, v.shape[2]), v[1, 1]), np.full((3, 19), X[1, 1])),
    "arange": (lambda v: tw.arange(v.shape[2], -4, -3), np.arange(19, -4, -3)),
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_elements(run, name):
    move, expected = MOVES[name]

    @tw.kernel
    def moved(x, y):
        y[...] = move(x[...])

    y = np.zeros(expected.shape, np.float32)
    run(moved, X, y)
    np.testing.assert_array_equal(y, expected)


def test_a_reshape_sees_only_the_valid_extent(run):
    @tw.kernel
    def reverse_tiles(x, y):
        for i, j in tw.tiles(x.shape, (4, 8)):
            y[i, j] = x[i, j].reshape(-1)[::-1].reshape(i, j)

    x, y, expected = X[0], np.zeros((7, 19), np.float32), np.zeros((7, 19))
    for i in range(0, 7, 4):
        for j in range(0, 19, 8):
            expected[i : i + 4, j : j + 8] = x[i : i + 4, j : j + 8][::-1, ::-1]
    run(reverse_tiles, x, y)
    np.testing.assert_array_equal(y, expected)


def test_spans(run):
    @tw.kernel
    def describe(x, out):
        for i in tw.tiles(tw.span(1, x.shape[0] - 1), 4):
            out[0, i], out[1, i], out[2, i], out[3, i] = i.start, i.stop, i.size, i.index
            out[4, i] = x[1 + i] - x[i - 1]
            for k in i:
                out[5, k] = len(i)

    x, out = np.arange(8) ** 2, np.zeros((6, 8), np.int64)
    run(describe, x, out)
    sizes = [4, 4, 4, 4, 2, 2]
    assert out[:, 1:-1].tolist() == [
        *([1, 1, 1, 1, 5, 5], [5, 5, 5, 5, 7, 7], sizes, [1, 2, 3, 4, 5, 6]),
        *([4, 8, 12, 16, 20, 24], sizes),
    ]
    assert not out[:, [0, -1]].any()


def test_chained_subscripts_store_one_element(run):
    @tw.kernel
    def table(y):
        for i, j in tw.grid(y.shape):
            y[i][j] += 10 * i + j

    y = np.ones((3, 4), np.int32)
    run(table, y)
    np.testing.assert_array_equal(y, 1 + 10 * np.arange(3)[:, None] + np.arange(4))


def test_unselected_lanes_are_not_touched(run):
    @tw.kernel
    def neighbours(x, targets, sums, scattered):
        n = x.shape[0]
        for i in tw.tiles(n, 16):
            left = tw.load(x, i - 1, where=i.index > 0, other=100)
            sums[i] = left + tw.load(x, i + 1, where=i.index + 1 < n)
            tw.store(scattered, targets[i], x[i], where=targets[i] != -100)

    for n in [1, 16, 37]:
        x, targets = np.arange(1.0, n + 1), np.arange(n)[::-1].copy()
        targets[::3] = -100
        sums, scattered, expected = np.zeros((3, n))
        run(neighbours, x, targets, sums, scattered)
        np.testing.assert_array_equal(sums, np.r_[100, x[:-1]] + np.r_[x[1:], 0])
        expected[targets[targets >= 0]] = x[targets >= 0]
        np.testing.assert_array_equal(scattered, expected)


def test_a_load_is_a_snapshot_and_an_iteration_sees_its_stores(run):
    @tw.kernel
    def shuffle(x, y):
        for r in tw.grid(x.shape[0]):
            old = x[r, :]
            x[r, 1:] = x[r, :-1]
            x[r, :] = x[r, ::-1]
            y[r, :] = old + 1000 * x[r, :]

    x = np.arange(3 * 67).reshape(3, 67)
    before, y = x.copy(), np.zeros_like(x)
    run(shuffle, x, y)
    np.testing.assert_array_equal(x, np.c_[before[:, :1], before[:, :-1]][:, ::-1])
    np.testing.assert_array_equal(y, before + 1000 * x)


def test_an_output_may_be_an_input(run):
    @tw.kernel
    def swap_halves(x, y):
        half = x.shape[1] // 2
        for r in tw.tiles(x.shape[0]):
            first, second = x[r, :half], x[r, half:]
            y[r, :half] = second
            y[r, half:] = first

    x = np.arange(5.0 * 38).reshape(5, 38)
    expected = np.roll(x, 19, axis=1)
    run(swap_halves, x, x)
    np.testing.assert_array_equal(x, expected)


def test_tiles_are_values(run):
    @tw.kernel
    def copies(x, out):
        a = x[:]
        b = a
        b[0] = -1
        c = b
        c += 10
        out[0], out[1], out[2], out[3] = a, b, c, x[:]

    out = np.zeros((4, 2))
    run(copies, np.array([1.0, 2.0]), out)
    assert out.tolist() == [[1, 2], [-1, 2], [9, 12], [1, 2]]


@pytest.mark.parametrize("bad", [-1, 8, 2**40, -(2**63), 2**63 - 1])
def test_a_bad_index_from_data_loads_zero_skips_its_store_and_is_reported(bad):
    @tw.kernel
    def move(x, index, gathered, scattered):
        for i in tw.tiles(index.shape[0]):
            gathered[i] = x[index[i]]
            scattered[index[i]] = 1

    memory = np.full((2, 24), 7.0)
    gathered = np.full(3, -1.0)
    with pytest.raises(tw.ArgumentError, match=f"index {bad} is out of range for axis 0 of"):
        move(memory[0, 8:16], np.array([2, bad, 5]), gathered, memory[1, 8:16])
    assert gathered.tolist() == [7, 0, 7]
    assert np.flatnonzero(memory != 7).tolist() == [34, 37]


def test_slices_are_not_clipped_and_only_literals_count_from_the_end(run):
    @tw.kernel
    def head(x, n, out):
        out[0] = tw.sum(x[:n])

    x, out = np.ones(4), np.full(1, -1.0)
    with pytest.raises(tw.ArgumentError, match="index 4 is out of range for axis 0 of x"):
        head(x, 5, out)
    with pytest.raises(tw.ArgumentError, match="stops at -1, but only a literal counts"):
        head(x, -1, out)
    assert out == -1
    run(head, x, 3, out)
    assert out == 3
    run(head, x[:0], -1, out)  # x[: n - 1] of an empty x is empty either way
    assert out == 0


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int8, np.bool_])
def test_alternate_and_reversed_slices(run, dtype):
    @tw.kernel
    def weave(x, swapped, odd, mirrored):
        swapped[0::2] = x[1::2]
        swapped[1::2] = x[0::2]
        odd[1::2] = x[::-1][: x.shape[0] // 2]
        mirrored[::-1] = x[:]

    for n in (0, 2, 30, 32, 34, 64, 134):
        x = np.random.default_rng(n).integers(0, 2 if dtype is np.bool_ else 100, n).astype(dtype)
        memory = np.ones((3, n + 40), dtype)
        expected = memory.copy()
        expected[0, 20:-20] = x.reshape(-1, 2)[:, ::-1].ravel()
        expected[1, 21:-20:2] = x[::-1][: n // 2]
        expected[2, 20:-20] = x[::-1]
        run(weave, x, *memory[:, 20:-20])
        assert (memory == expected).all()
