"""The derivative of each operation, against PyTorch's in float64."""

import math

import pytest
import torch

import tilewright as tw
from gradients.kernels import assert_gradients
from support.results import results_of


@tw.kernel
def applied(a, b, function: tw.Const[object]):
    result = function(a[:, :], b[:, :])
    y = tw.output(result.shape, result.dtype)
    y[...] = result
    return y


def affine(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def rotation(p, q):
    return p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0]


def cancelling(a, b):
    largest = tw.max(a, 1, keepdims=True)
    return tw.log(tw.sum(tw.exp(a - largest) * b * b, 1, keepdims=True)) + largest


def crossing(a, b):
    e = tw.exp(a[:, :5] - tw.max(a, 1)[None, :])
    return e / tw.sum(e, 1, keepdims=True) * b[:, :5]


def recurrence(a, b):
    states = [b[:, 0]]
    for t in range(1, a.shape[1]):
        states.append(states[-1] * a[:, t] + b[:, t])
    return torch.stack(states, 1)


UNARY = "exp exp2 expm1 tanh sigmoid erf sin cos abs floor round".split()  # noqa: SIM905
POSITIVE = "log log1p sqrt rsqrt".split()  # noqa: SIM905
FUNCTIONS = {
    "functions": lambda m: (
        lambda a, b: sum(getattr(m, name)(a * (i + 1) / 7) * b for i, name in enumerate(UNARY))
    ),
    "logarithms": lambda m: (
        lambda a, b: sum(getattr(m, name)(a * a + 0.1) * b for name in POSITIVE)
    ),
    "quotients": lambda m: lambda a, b: a / b + 2 / a - b / (3 + a[:, :1]) + a % b,
    "powers": lambda m: lambda a, b: (a * a + 1) ** b + b**3 + 2.0**a + m.logaddexp(a, b),
    "extremes": lambda m: (
        lambda a, b: m.maximum(a, b) * m.minimum(a, -b) + m.clamp(a, b - 1, b + 1)
    ),
    "moves": lambda m: (
        lambda a, b: a.T.reshape(-1)[1:].reshape(2, -1)[:, ::2] * b[0, :9].reshape(1, -1)
    ),
    "joins": lambda m: lambda a, b: m.concat([m.stack([a, b], 1).reshape(10, -1), a * b], 0),
    "products": lambda m: (
        lambda a, b: (a @ b.T) @ a + a[0, :] @ b.T @ b + (a[None] @ b.T[None]).reshape(5, 5)[:, :1]
    ),
    "sums": lambda m: lambda a, b: m.cumsum(a, 1) * m.mean(b) + m.logsumexp(a * b, 0)[None, :],
}
PAIRS = {
    "max": (
        lambda a, b: tw.max(a * b, 1, keepdims=True) * tw.min(a, 0, keepdims=True),
        lambda a, b: (a * b).amax(1, True) * a.amin(0, True),
    ),
    "sort": (
        lambda a, b: tw.sort(a, 0)[0][:, :3] * tw.topk(a * b, 3)[0],
        lambda a, b: a.sort(0)[0][:, :3] * (a * b).topk(3)[0],
    ),
    "scan": (lambda a, b: tw.scan(affine, (a, b), 1)[1], recurrence),
    "reversed scan": (
        lambda a, b: tw.scan(affine, (a, b), 0, reverse=True)[1],
        lambda a, b: recurrence(a.flip(0).T, b.flip(0).T).T.flip(0),
    ),
    "coupled scan": (
        lambda a, b: tw.scan(rotation, (a, b), 1)[0],
        lambda a, b: torch.complex(a, b).cumprod(1).real,
    ),
    "scan with outer values": (
        lambda a, b: tw.scan(lambda p, q: p + q + b[0, 0] * b[:, :1] * p * q, a, 1),
        lambda a, b: ((1 + b[0, 0] * b[:, :1] * a).cumprod(1) - 1) / (b[0, 0] * b[:, :1]),
    ),
    "running extremes": (
        lambda a, b: tw.scan(tw.logaddexp, a, 1) * tw.scan(tw.maximum, b, 0),
        lambda a, b: a.exp().cumsum(1).log() * b.cummax(0)[0],
    ),
    "stop_gradient": (
        lambda a, b: a * tw.stop_gradient(a * b) + b,
        lambda a, b: a * (a * b).detach() + b,
    ),
    "a maximum that cancels": (cancelling, lambda a, b: (a.exp() * b * b).sum(1, True).log()),
    "a maximum that does not": (
        crossing,
        lambda a, b: (a[:, :5] - a.amax(1)[None, :]).softmax(1) * b[:, :5],
    ),
}
CASES = {name: (make(tw), make(torch)) for name, make in FUNCTIONS.items()} | PAIRS


@pytest.mark.parametrize("name", CASES)
def test_a_rule(run, name):
    ours, theirs = CASES[name]
    a, b = torch.randn(2, 5, 7, dtype=torch.float64)
    if name == "moves":
        b = torch.randn(1, 9, dtype=torch.float64)
    assert_gradients(
        run, applied, lambda a, b, _: theirs(a, b), a, b, ours, twice=run is tw.Kernel.check
    )


def slopes(run, function, a, b=None):
    a = torch.tensor([a], dtype=torch.float64)
    b = torch.zeros_like(a) if b is None else torch.tensor([b], dtype=torch.float64)
    upstream = torch.ones(applied.check(a, b, function).results.shape, dtype=torch.float64)
    return [
        each[0].tolist() for each in results_of(run, applied.vjp(), a, b, function, grad_y=upstream)
    ]


def test_ties_are_as_in_pytorch(run):
    assert slopes(run, lambda a, _: tw.maximum(a, 2 * a - 1), [1])[0] == [1.5]  # Halide gives 3
    assert slopes(run, lambda a, _: tw.max(a), [3, 1, 3, 3, 3])[0] == [0.25, 0, 0.25, 0.25, 0.25]
    clamped = slopes(run, lambda a, b: tw.clamp(a, b, 1) + tw.abs(a), [0, 1, -1, 2, 0.5])
    assert clamped == [[0.5, 1, -1, 1, 2], [0.5, 0, 1, 0, 0]]
    assert slopes(run, lambda a, _: tw.clamp(a[0, 0], 0, 1), [1])[0] == [0]
    assert slopes(run, tw.logaddexp, [2], [2]) == [[0.5], [0.5]]
    assert slopes(run, lambda a, b: a**b, [0, 0], [0, 2]) == [[0, 0], [0, 0]]


def test_the_curvature_of_logaddexp_at_a_tie():
    a = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(applied(a, a.detach(), tw.logaddexp), a, create_graph=True)
    assert torch.autograd.grad(slope, a)[0].item() == 0.25


def test_no_nan_comes_from_a_side_that_was_not_taken(run):
    """taichi-dev/taichi#1367"""

    def as_branches(a, _):
        return tw.stack([1 / a[0, i] if a[0, i] > 1 else 0.0 for i in (0, 1)])

    def by_rows(a, b):
        total = tw.sum(b, 1, keepdims=True)
        return tw.where(total > 0, a / tw.sqrt(total), 0)

    assert slopes(run, as_branches, [0, 2])[0] == [0, -0.25]
    assert slopes(run, lambda a, _: tw.where(a > 1, 1 / a, 0), [0, 2])[0] == [0, -0.25]
    assert slopes(run, by_rows, [1, 2]) == [[0, 0], [0, 0]]
    assert slopes(run, lambda a, _: tw.logsumexp(a), [-math.inf, 0, 0])[0] == [0, 0.5, 0.5]


def test_masked_lanes_add_nothing(run):
    @tw.kernel
    def total(w, x):
        y = tw.output((), x.dtype)
        lanes = tw.span(0, 32)
        exists = lanes.index < x.shape[0]
        y[...] = tw.sum(tw.where(exists, w[0] * tw.log(tw.load(x, lanes, where=exists)), 0))
        return y

    w, x = torch.ones(1, dtype=torch.float64), torch.rand(18, dtype=torch.float64)
    assert_gradients(run, total, lambda w, x: (w * x.log()).sum(), w, x)


def test_random_numbers_are_drawn_again(run):
    @tw.kernel
    def dropout(x, seed: int):
        y = tw.output(x.shape, x.dtype)
        for i in tw.tiles(x.shape[0]):
            y[i] = tw.where(tw.random(seed, i.index) < 0.5, 0, 2 * x[i])
        return y

    ones = torch.ones(5000)
    y = results_of(run, dropout, ones, 7)
    assert torch.equal(results_of(run, dropout.vjp(), ones, 7, grad_y=ones)[0], y)
    assert 2000 < y.count_nonzero() < 3000
