"""Loops, branches, carried values, print and assert."""

import functools
import itertools
import math

import numpy as np
import pytest

import tilewright as tw


def compare_with_python(run, program, *calls):
    """These programs also run as plain Python on NumPy arrays, which is the oracle."""
    kernel = tw.kernel(program)
    x = np.random.default_rng(0).integers(-9, 30, 16)
    for n in calls:
        expected, out = np.zeros((2, 16), np.int64)
        program(x, n, expected)
        run(kernel, x, n, out)
        assert out.tolist() == expected.tolist(), n


def ranges(x, n, out):
    for i in range(n):
        out[0] += x[i]
    for i in range(n, -1, -1):
        out[1] = out[1] * 2 + x[i]
    for i in range(-3, n, 4):
        out[2] += i
    for i in range(9, -9, 2 * n - 5):
        out[3] += i
    for k, i in enumerate(reversed(range(1, n, 2)), 1):
        out[4] += k * i
    for i, j in zip(range(n), range(2, 7), strict=False):
        out[5] += i * j


def collatz(x, n, out):
    value, count = n + 1, 0
    while value != 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        count += 1
    out[0] = count


def jumps(x, n, out):
    total, last = 0, -1
    for last in range(16):
        if x[last] < 0:
            continue
        total += x[last]
        if total > 10 * n:
            break
        inner = 0
        while True:
            inner += 1
            if inner * inner > x[last]:
                break
        total += inner
    out[0], out[1] = total, last


def branches(x, n, out):
    if n < 2:
        a, b = 1, x[0]
    elif n < 7:
        a, b = x[1], 2
    else:
        a = b = 3
        if x[n] > 4:
            b = n
    out[0], out[1] = a, b
    if n > 0 and x[n - 1] > 0:
        out[2] = 1
    if n == 0 or x[n - 1] > 10:
        out[3] = 1


def sign(value):
    if value < 0:
        return -1, "known"
    if value > 0:
        return 1, "known"
    return 0, "known"


def early_returns(x, n, out):
    out[0] = sign(n - 1)[0]
    if n > 6:
        if x[0] > 100:
            return
        out[1] = 1
        return
    out[2] = 2


def swapped_values(x, n, out):
    a, b, pair = 0, 1, (1, 2)
    for _ in range(n):
        a, b = b, a + b
        pair = pair[1], pair[0] * 2
    out[0], out[1], out[2] = a, *pair


def tile_filled_in_parts(x, n, out):
    v = x[:] * 1
    for i in range(1, n):
        if v[i] > 0:
            v[i] += v[i - 1]
    grid = v.reshape(4, 4)
    for i in range(min(n, 4)):
        grid[i][0] = -i
    out[:] = grid.reshape(16)


def list_of_sums(x, n, out):
    sums = [0, x[0], 0]
    same = sums
    for i in range(n):
        for power in range(3):
            sums[power] += x[i] ** power
    out[0], out[1], out[2] = same


def lists_built_while_compiling(x, n, out):
    terms = []
    for k in range(3):
        terms.append(x[k] * n)
    alias = terms
    alias += [n]
    named = {"first": terms[0]}
    named["rest"] = functools.reduce(lambda a, b: a * 2 + b, map(abs, terms[1:]))
    out[0], out[1] = named["first"], named["rest"]


def shrinking_tile(x, n, out):
    v = x[:16] * n
    for _ in range(2):
        v = v[::2] - v[1::2]
    depth = 0
    while depth < 2:
        depth += 1
        v = v[::2] + (3, 5)[depth - 1] * v[1::2]
    out[0] = v[0]


def names_born_in_short_loops(x, n, out):
    for k in range(3):
        if k == 0:
            total = x[k] * n
        else:
            total += x[k]
    out[0], out[1] = total, k


def iterators_and_rebound_lists(x, n, out):
    pairs, total, history = itertools.combinations(range(3), 2), 0, [0, 1]
    for _ in range(min(n, 1)):
        for a, b in pairs:
            total += x[a] * x[b]
        history = [history[1], total]
    history[0] += 5
    out[0], out[1] = history


def inner_functions(x, n, out):
    total = 0

    def scaled(v, by=2):
        return v * by + total

    for i in range(n):
        total = scaled(x[i]) % 101
        if i > 2:
            v = x[:2]  # not the inner function's v, so the two shapes never meet
            out[1] += v[1]
        else:
            v = x[:3]
            out[2] += v[2]
    out[0] = scaled(1, by=3) + sum(v * v for v in (1, n))


@pytest.mark.parametrize(
    "program",
    [
        *(ranges, collatz, jumps, branches, early_returns, swapped_values, tile_filled_in_parts),
        *(list_of_sums, lists_built_while_compiling, shrinking_tile, inner_functions),
        *(names_born_in_short_loops, iterators_and_rebound_lists),
    ],
)
def test_means_what_python_does(run, program):
    compare_with_python(run, program, 0, 1, 2, 6, 7, 15)


@pytest.mark.parametrize("unroll", [1, 3])
def test_every_index_is_visited_once(run, unroll):
    @tw.kernel
    def visit(size, counts):
        rows, columns = counts.shape
        for i, j in tw.tiles((rows, columns), (2, size), unroll=unroll):
            counts[i, j] += 1
        for i in tw.grid(rows):
            for j in tw.tiles(columns):
                counts[i, j] += 10
        for i in tw.grid(rows):
            for share in tw.steps(columns, 20):
                for j in tw.steps(share, size, unroll=unroll):
                    counts[i, j] += 100
        for i, j in tw.grid(rows, columns):
            if j < 0:
                continue
            counts[i, j] += 1000

    for shape, size in [((0, 5), 1), ((1, 1), 8), ((5, 67), 3), ((7, 64), 8)]:
        counts = np.zeros(shape, np.int32)
        run(visit, size, counts)
        assert (counts == 1111).all()


def test_continue_ends_one_parallel_iteration(run):
    @tw.kernel
    def odd_only(y):
        for i in tw.grid(y.shape[0]):
            if i % 2 == 0:
                continue
            y[i] = i

    y = np.zeros(7, np.int64)
    run(odd_only, y)
    assert y.tolist() == [0, 1, 0, 3, 0, 5, 0]


def test_a_carried_number_takes_the_type_and_shape_of_its_tile(run):
    @tw.kernel
    def online_logsumexp(x, out):
        for r in tw.tiles(x.shape[0], 4):
            high, total = -math.inf, 0.1
            for j in tw.steps(x.shape[1], 16):
                higher = tw.maximum(high, tw.max(x[r, j], axis=1))
                terms = tw.exp(x[r, j] - higher[:, None])
                total = total * tw.exp(high - higher) + tw.sum(terms, axis=1)
                high = higher
            out[r] = high + tw.log(total)

    x, out = np.random.default_rng(0).normal(size=(7, 53)), np.zeros(7)
    run(online_logsumexp, x, out)
    np.testing.assert_allclose(out, np.log(np.exp(x).sum(1)), rtol=1e-14)


def test_a_carried_number_is_rounded_only_to_its_final_type(run):
    @tw.kernel
    def delayed(narrow, wide, n, out):
        a, b = 0.1, 0.0
        for i in range(n):
            a = a + b + narrow[i]
            b = wide[i]
        out[0] = a

    out = np.zeros(1)
    run(delayed, np.zeros(2, np.float32), np.zeros(2), 2, out)
    assert out[0] == 0.1


def test_a_carried_number_waits_for_the_shape_of_another(run):
    @tw.kernel
    def lagging(x, out):
        total, previous = 0.0, 0.0
        for i in range(x.shape[0]):
            total += previous + x[i, 0]
            previous = x[i]
        out[:] = total

    x, out = np.arange(12.0).reshape(3, 4), np.zeros(4)
    run(lagging, x, out)
    np.testing.assert_array_equal(out, x[:-1].sum(0) + x[:, 0].sum())


def test_a_static_condition_may_guard_a_parallel_loop(run):
    @tw.kernel
    def fill(y, n):
        if tw.static(n < 2):
            return
        for i in tw.tiles(y.shape[0]):
            y[i] = n

    for n, expected in [(1, 0), (2, 2), (0, 0), (3, 3)]:
        y = np.zeros(5)
        run(fill, y, n)
        assert (y == expected).all()


def test_a_branch_chooses_tiles_and_spans(run):
    @tw.kernel
    def choose(x, flag, y):
        part, v = tw.span(0, 2), x[:]
        if flag:
            part, v = tw.span(1, 4), v * 2
        y[part] = v[part]

    for flag, expected in [(False, [1, 2, 0, 0]), (True, [0, 4, 6, 8])]:
        y = np.zeros(4)
        run(choose, np.arange(1.0, 5), flag, y)
        assert y.tolist() == expected


def test_print(capsys):
    @tw.kernel
    def report(x, flag):
        for i in tw.steps(x.shape[0], 2):
            print(f"at {i}:", x[i], x.shape, sep=" | ")
        print('100% "%s" {é}\\', x[0] / 4, flag, x.dtype, f"{0.5:.2f}", str(x[1]))

    report(np.array([1, 2, 3], np.int32), True)
    assert capsys.readouterr().out.splitlines() == [
        "at span(0, 2): | [1, 2] | (3,)",
        "at span(2, 3): | [3] | (3,)",
        '100% "%s" {é}\\ 0.25 True int32 0.50 2',
    ]


@tw.kernel
def checked_copy(x, y):
    assert x.ndim == 1, "x is a vector"
    y[0] = -1
    assert x.shape == y.shape, f"{x.shape} is not {y.shape}"
    for i in tw.tiles(x.shape[0]):
        assert x[i] >= 0, f"x[{i.index}] is {x[i]}"
        y[i] = x[i]


def test_an_assertion_on_shapes_fails_before_anything_is_written():
    y = np.zeros(4)
    with pytest.raises(tw.ArgumentError, match=r"assertion failed: \(3,\) is not \(4,\)"):
        checked_copy(np.ones(3), y)
    with pytest.raises(tw.ArgumentError, match="assertion failed: x is a vector"):
        checked_copy(np.ones((4, 1)), y)
    assert not y.any()


def test_an_assertion_on_data_names_the_element(run):
    x, y = np.arange(40.0), np.zeros(40)
    run(checked_copy, x, y)
    np.testing.assert_array_equal(x, y)
    x[37] = -2.5
    with pytest.raises(tw.ArgumentError, match=r"assertion failed: x\[37\] is -2.5"):
        checked_copy(x, y)
