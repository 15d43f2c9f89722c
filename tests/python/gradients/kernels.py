"""Kernels that several of these tests use, and the comparison with autograd."""

import torch

import tilewright as tw
from support.results import results_of


def assert_gradients(run, kernel, reference, *inputs, twice=False):
    """For float64 inputs and a kernel that returns `y`. With `twice`, second derivatives too."""
    inputs = [
        x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in inputs
    ]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]

    def gradients(results, upstream):
        total = sum((y * g).sum() for y, g in zip(results, upstream, strict=True))
        total = total + 0 * sum(x.sum() for x in leaves)
        return torch.autograd.grad(total, leaves, create_graph=True)

    exact = reference(*inputs)
    upstream = torch.randn_like(exact)
    first = gradients([exact], [upstream])
    torch.testing.assert_close(results_of(run, kernel, *inputs), exact)
    torch.testing.assert_close(results_of(run, kernel.vjp(), *inputs, grad_y=upstream), first)
    if twice:
        names = kernel.__wrapped__.__code__.co_varnames
        wanted = [
            name for name, x in zip(names, inputs, strict=False) if any(x is y for y in leaves)
        ]
        along = {
            f"grad_grad_{name}": torch.randn_like(x) for name, x in zip(wanted, leaves, strict=True)
        }
        second = results_of(run, kernel.vjp().vjp(*wanted), *inputs, grad_y=upstream, **along)
        torch.testing.assert_close(second, gradients(first, along.values()))


@tw.kernel
def rms_norm(x, weight, eps: float = 1e-6):
    y = tw.output(x.shape, x.dtype)
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        y[rows, :] = v * tw.rsqrt(tw.mean(v * v, axis=-1, keepdims=True) + eps) * weight[:]
    return y


def rms_norm_reference(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@tw.kernel
def mapped(x, function: tw.Const[object]):
    y = tw.output(x.shape, x.dtype)
    for i in tw.tiles(x.shape[0]):
        y[i] = function(x[i])
    return y


@tw.kernel
def product(a, b):
    c = tw.output((a.shape[0], b.shape[1]), a.dtype)
    for i, j in tw.tiles(c.shape, (16, 16)):
        total = tw.zeros((i, j), a.dtype)
        for k in tw.steps(a.shape[1], 8):
            total += tw.dot(a[i, k], b[k, j])
        c[i, j] = total
    return c


@tw.kernel
def largest(x, scales: list[tw.Tensor], shift=None):
    """Several results: one of integers, one that may be None, and a list among the inputs."""
    values, where = tw.output(x.shape[:1], x.dtype), tw.output(x.shape[:1], tw.int64)
    totals = None if shift is None else tw.output(x.shape[:1], x.dtype)
    for rows in tw.tiles(x.shape[0]):
        v = x[rows, :]
        for scale in scales:
            v = v * scale[:]
        values[rows], where[rows] = tw.max(v, axis=1), tw.argmax(v, axis=1)
        if totals is not None:
            totals[rows] = tw.sum(tw.tanh(v + shift[:]), axis=1)
    return values, where, totals


def largest_reference(x, scales, shift=None):
    for scale in scales:
        x = x * scale
    return *x.max(1), None if shift is None else (x + shift).tanh().sum(1)
