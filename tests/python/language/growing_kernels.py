"""Kernels whose size is a constant `n`, written so that they also run as plain NumPy."""

import types

import numpy as np

import tilewright as tw

CASES = {}


class Case:
    def __init__(self, function, usual, shapes, dtype):
        self.function, self.usual, self.shapes, self.dtype = function, usual, shapes, dtype

    def kernel(self):
        return tw.kernel(self.function)

    def arguments(self, n):
        source, target = self.shapes(n)
        x = np.random.default_rng(0).uniform(0, 4, source).astype(self.dtype)
        return x, np.zeros(target, self.dtype), n

    def expected(self, n):
        numpy = types.SimpleNamespace(
            grid=range,
            tiles=lambda length: [slice(0, length)],
            concat=np.concatenate,
            **{name: getattr(np, name) for name in ("arange", "max", "maximum", "tanh")},
        )
        x, y, n = self.arguments(n)
        with np.errstate(over="ignore"):
            types.FunctionType(self.function.__code__, globals() | {"tw": numpy})(x, y, n)
        return y


def case(usual, shapes, dtype=np.float32):
    """`usual` is a size that a real kernel may have. `shapes(n)` are those of `x` and `y`."""
    return lambda function: CASES.setdefault(
        function.__name__, Case(function, usual, shapes, dtype)
    )


def blocks(n):
    """`range(n)` in pieces, each short enough for a `for` statement to unroll."""
    return [tuple(range(start, min(start + 1000, n))) for start in range(0, n, 1000)]


# A tile that is read at several places.


@case(8, lambda n: ((2, 2 * n + 37), (2, 37)))
def stencil_1d(x, y, n: tw.Const[int]):
    for r in tw.grid(x.shape[0]):
        v = x[r, :]
        for _ in tuple(range(n)):
            v = 0.25 * (v[:-2] + v[2:]) + 0.5 * v[1:-1]
        y[r, :] = v


@case(4, lambda n: ((2, 2 * n + 5, 2 * n + 19), (2, 5, 19)))
def stencil_2d(x, y, n: tw.Const[int]):
    for r in tw.grid(x.shape[0]):
        v = x[r, :, :]
        for _ in tuple(range(n)):
            v = 0.2 * (v[1:-1, 1:-1] + v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:])
        y[r, :, :] = v


@case(3, lambda n: ((n + 2, n + 3, n + 19), (2, 3, 19)))
def stencil_3d(x, y, n: tw.Const[int]):
    v = x[:, :, :]
    for _ in tuple(range(n)):
        v = 0.25 * (v[1:, 1:, 1:] + v[:-1, 1:, 1:] + v[1:, :-1, 1:] + v[1:, 1:, :-1])
    y[:, :, :] = v


@case(8, lambda n: ((n + 37,), (37,)))
def stencil_with_halo(x, y, n: tw.Const[int]):
    for i in tw.tiles(y.shape[0]):
        v = x[i.start : i.stop + n]
        for _ in tuple(range(n)):
            v = 0.5 * (v[:-1] + v[1:])
        y[i] = v


# Past six levels the tiles would not fit in memory, so the shapes serve only for `source`.
@case(3, lambda n: ((2 << min(n, 6), 3 << min(n, 6)), (2, 3)))
def pyramid(x, y, n: tw.Const[int]):
    v = x[:, :]
    for _ in tuple(range(n)):
        v = 0.25 * (v[::2, ::2] + v[1::2, ::2] + v[::2, 1::2] + v[1::2, 1::2])
    y[:, :] = v


@case(4, lambda n: ((5, 5, 5), (5, 5, 5)))
def transposes(x, y, n: tw.Const[int]):
    v = x[:5, :5, :5]
    for _ in tuple(range(n)):
        v = 0.25 * (v + v.T) + 0.5 * v[::-1]
    y[:, :, :] = v


@case(4, lambda n: ((6, 19), (6, 19)))
def reshapes(x, y, n: tw.Const[int]):
    v = x[:6, :]
    for _ in tuple(range(n)):
        w = v.reshape(2, 3, -1)
        v = 0.5 * (w[::-1] + w[:, ::-1]).reshape(6, -1)
    y[:, :] = v


@case(4, lambda n: ((37,), (37,)))
def rolls(x, y, n: tw.Const[int]):
    v = x[:]
    for _ in tuple(range(n)):
        v = 0.5 * (v + tw.concat([v[1:], v[:1]], 0))
    y[:] = v


@case(4, lambda n: ((37,), (37,)))
def gathers(x, y, n: tw.Const[int]):
    v, i = x[:37], tw.arange(37)
    for _ in tuple(range(n)):
        v = 0.5 * (v[(i * 2) % 37] + v[(i + 5) % 37])
    y[:] = v


# Chains.


@case(100, lambda n: ((37,), (37,)))
def tile_chain(x, y, n: tw.Const[int]):
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        for block in blocks(n):
            for _ in block:
                v = v * 0.999 + 0.01
        y[i] = v


@case(100, lambda n: ((n, 37), (37,)))
def sum_of_rows(x, y, n: tw.Const[int]):
    for i in tw.tiles(x.shape[1]):
        y[i] = sum([x[k, i] for k in range(n)])


@case(100, lambda n: ((37,), (37,)), np.int64)
def index_tile_with_sharing(x, y, n: tw.Const[int]):
    v = tw.arange(37)
    for block in blocks(n):
        for _ in block:
            v = v * v + v + 1
    y[:] = x[v % 37]


@case(200, lambda n: ((n,), (1,)))
def sum_of_floats(x, y, n: tw.Const[int]):
    y[0] = sum([x[i] for i in range(n)])


@case(200, lambda n: ((n,), (1,)), np.int64)
def sum_of_integers(x, y, n: tw.Const[int]):
    y[0] = sum([x[n - 1 - i] * (i + 1) for i in range(n)])


@case(100, lambda n: ((37,), (37,)))
def index_with_sharing(x, y, n: tw.Const[int]):
    for i in tw.grid(x.shape[0]):
        v = i
        for block in blocks(n):
            for _ in block:
                v = min(max(v // 2, v - 1) + min(v, 2), i + 3, 36)
        y[i] = x[v]


@case(100, lambda n: ((1,), (1,)))
def launch_value_with_sharing(x, y, n: tw.Const[int]):
    v = x.shape[0]
    for block in blocks(n):
        for _ in block:
            v = (v * v + v + 1) % 1009
    y[0] = x[v // 1009] + v


@case(100, lambda n: ((n,), (n,)))
def prefix_sums(x, y, n: tw.Const[int]):
    total = 0.0
    for block in blocks(n):
        for i in block:
            total = total + x[i]
            y[i] = total


@case(20, lambda n: ((37,), (n, 37)))
def tile_stores(x, y, n: tw.Const[int]):
    for i in tw.tiles(x.shape[0]):
        v = x[i]
        for block in blocks(n):
            for k in block:
                v = v * 0.5 + 1
                y[k, i] = v


@case(20, lambda n: ((37,), (37,)))
def reductions(x, y, n: tw.Const[int]):
    v = x[:]
    for block in blocks(n):
        for _ in block:
            v = v / tw.max(v) + 0.5
    y[:] = v


@case(50, lambda n: ((n,), (1,)))
def branches(x, y, n: tw.Const[int]):
    done, result = False, x[0]
    for block in blocks(n):
        for i in block:
            if not done:
                result = result + x[i]
                done = result > 1.9 * n
    y[0] = result


@case(50, lambda n: ((n,), (n,)))
def branches_that_share_a_chain(x, y, n: tw.Const[int]):
    v = x[0]
    for block in blocks(n):
        for i in block:
            v = v * 0.5 + 1
            if x[i] > 2:
                y[i] = v


@case(50, lambda n: ((n,), (1,)))
def checks(x, y, n: tw.Const[int]):
    for block in blocks(n):
        for i in block:
            assert x[i] >= 0
    y[0] = 1


@case(10, lambda n: ((37,), (37,)))
def parallel_loops(x, y, n: tw.Const[int]):
    for block in blocks(n):
        for k in block:
            assert x[0] >= -k
            for i in tw.tiles(x.shape[0]):
                y[i] = y[i] * 0.5 + x[i]
