"""Kernels that several of these tests use."""

import tilewright as tw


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
