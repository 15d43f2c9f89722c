"""The same forwards, with backwards that are simplified by hand and save whatever helps them."""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import layer_norm as layer_norm_example
import matmul as matmul_example
import rms_norm as rms_norm_example
import selective_scan as scan_example
import softmax as softmax_example
import tilewright as tw
from benchmarks.given_outputs import cross_entropy_backward
from benchmarks.gradients import kernels
from tilewright import ops


def _with_backward(kernel: tw.Kernel, backward: Callable[..., dict[str, Any]]) -> tw.Kernel:
    copy = tw.kernel(kernel.__wrapped__)
    copy.backward(backward)
    return copy


def _named(names: str, gradients: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return dict(zip(names.split(), gradients, strict=True))


def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x, "tanh")


@tw.kernel
def _gated_backward(gate, up, dy, normal: tw.Const[bool]):
    dgate, dup = tw.output(gate.shape, gate.dtype), tw.output(up.shape, up.dtype)
    for i in tw.tiles(gate.shape[0]):
        v, g = gate[i], dy[i]
        if normal:
            share = 0.5 + 0.5 * tw.erf(v * math.sqrt(0.5))
            density = tw.exp(-0.5 * v * v) * (2 * math.pi) ** -0.5
        else:
            share = tw.sigmoid(v)
            density = share * (1 - share)
        dgate[i], dup[i] = g * up[i] * (share + v * density), g * v * share
    return dgate, dup


swiglu = _with_backward(
    kernels.swiglu,
    lambda gate, up, grad_y: _named("gate up", _gated_backward(gate, up, grad_y, False)),
)
geglu = _with_backward(
    kernels.geglu,
    lambda gate, up, grad_y: _named("gate up", _gated_backward(gate, up, grad_y, True)),
)


@tw.kernel
def _softmax_backward(y, dy):
    dx = tw.output(y.shape, y.dtype)
    for rows in tw.tiles(y.shape[0]):
        p, g = y[rows, :], dy[rows, :]
        dx[rows, :] = p * (g - tw.sum(p * g, axis=-1, keepdims=True))
    return dx


softmax = _with_backward(
    softmax_example.softmax, lambda y, grad_y: {"x": _softmax_backward(y, grad_y)}
)


@tw.kernel
def _norm_backward(x, weight, dy, eps: float, centres: tw.Const[bool]):
    dx, dweight = tw.output(x.shape, x.dtype), tw.output(weight.shape, weight.dtype)
    dbias = tw.output(weight.shape, weight.dtype) if centres else None
    for rows in tw.tiles(x.shape[0]):
        v, upstream = x[rows, :], dy[rows, :]
        v = v - tw.mean(v, axis=-1, keepdims=True) if centres else v
        scale = tw.rsqrt(tw.mean(v * v, axis=-1, keepdims=True) + eps)
        normal, g = v * scale, upstream * weight[:]
        along = tw.mean(g * normal, axis=-1, keepdims=True)
        if centres:
            g = g - tw.mean(g, axis=-1, keepdims=True)
            tw.accumulate(dbias, ..., tw.sum(upstream, axis=0))
        dx[rows, :] = scale * (g - normal * along)
        tw.accumulate(dweight, ..., tw.sum(upstream * normal, axis=0))
    return dx, dweight, dbias


layer_norm = _with_backward(
    layer_norm_example.layer_norm,
    lambda x, weight, eps, grad_y: _named(
        "x weight bias", _norm_backward(x, weight, grad_y, eps, True)
    ),
)
rms_norm = _with_backward(
    rms_norm_example.rms_norm,
    lambda x, weight, eps, grad_y: _named(
        "x weight", _norm_backward(x, weight, grad_y, eps, False)[:2]
    ),
)


@tw.kernel
def _cross_entropy(logits, targets):
    losses, log_totals = tw.output(targets.shape), tw.output(targets.shape)
    for rows in tw.tiles(logits.shape[0]):
        log_total, target = tw.logsumexp(logits[rows, :], axis=-1), targets[rows]
        chosen = tw.load(logits, (rows.index, target), where=target != -100)
        losses[rows], log_totals[rows] = tw.where(target != -100, log_total - chosen, 0), log_total
    return losses, log_totals


@_cross_entropy.backward
def _(
    logits: Tensor, targets: Tensor, log_totals: Tensor, grad_losses: Tensor
) -> dict[str, Tensor]:
    dlogits = logits.new_empty(logits.shape)
    cross_entropy_backward(logits, targets, log_totals, grad_losses, dlogits)
    return {"logits": dlogits}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return _cross_entropy(logits, targets)[0]


_product = matmul_example.matmul
matmul = _with_backward(
    _product, lambda a, b, grad_c: {"a": _product(grad_c, b.T), "b": _product(a.T, grad_c)}
)


@tw.kernel
def _blur_backward(x, weight, padded):
    """A gather. The gradient of the result comes padded with zeros, so that no load is masked."""
    dx, dweight = tw.output(x.shape, x.dtype), tw.output(weight.shape, weight.dtype)
    for i, j in tw.tiles(x.shape):
        taps = [padded[i + (2 - row), j + (2 - column)] for row, column in kernels.TAPS]
        dx[i, j] = sum(weight[place] * tap for place, tap in zip(kernels.TAPS, taps, strict=True))
        v = x[i, j]
        tw.accumulate(dweight, ..., tw.stack([tw.sum(tap * v) for tap in taps]).reshape(3, 3))
    return dx, dweight


blur = _with_backward(
    kernels.blur,
    lambda x, weight, grad_y: _named(
        "x weight", _blur_backward(x, weight, F.pad(grad_y, (2,) * 4))
    ),
)


@tw.kernel
def _convolution_backward(x, weight, dy):
    dx, dweight = tw.output(x.shape, x.dtype), tw.output(weight.shape, weight.dtype)
    for n, channel in tw.grid(x.shape[:2]):
        t = tw.span(0, x.shape[2])
        taps = [kernels.earlier(x, n, channel, t, k) for k in (0, 1, 2, 3)]
        v = sum(weight[channel, k] * tap for k, tap in enumerate(taps))
        share = tw.sigmoid(v)
        g = dy[n, channel, :] * share * (1 + v * (1 - share))
        padded = tw.concat([g, tw.zeros(3)])
        dx[n, channel, :] = sum(weight[channel, k] * padded[t + k] for k in (0, 1, 2, 3))
        tw.accumulate(dweight, (channel, slice(4)), tw.stack([tw.sum(g * tap) for tap in taps]))
    return dx, dweight


causal_convolution = _with_backward(
    kernels.causal_convolution,
    lambda x, weight, grad_y: _named("x weight", _convolution_backward(x, weight, grad_y)),
)

_STEP = 256


@tw.kernel
def _scan_backward(x, delta, a, b, c, dy):
    dx, ddelta, da, db, dc = [tw.output(each.shape, each.dtype) for each in (x, delta, a, b, c)]
    length, steps = x.shape[2], tw.cdiv(x.shape[2], _STEP)
    for n, d in tw.grid(x.shape[:2]):
        rates = a[d, :][:, None]
        starts, state = tw.zeros((steps, *rates.shape)), tw.zeros(rates.shape)
        for t in tw.steps(length, _STEP):
            starts[t.start // _STEP] = state
            dt = delta[n, d, t]
            decay, drive = tw.scan(
                scan_example.compose, (tw.exp(dt * rates), dt * x[n, d, t] * b[n, :, t]), axis=1
            )
            state = decay[:, -1:] * state + drive[:, -1:]
        later, drates = tw.zeros(rates.shape), tw.zeros(rates.shape)
        for step in range(steps - 1, -1, -1):
            t = tw.span(step * _STEP, min((step + 1) * _STEP, length))
            dt, signal, g, gain = delta[n, d, t], x[n, d, t], dy[n, d, t], b[n, :, t]
            decay, drive = tw.exp(dt * rates), dt * signal * gain
            decays, drives = tw.scan(scan_example.compose, (decay, drive), axis=1)
            h = decays * starts[step] + drives
            # `passed` is the gradient that each step hands to the state before it.
            own = c[n, :, t] * g
            decays, drives = tw.scan(
                scan_example.compose, (decay, decay * own), axis=1, reverse=True
            )
            passed = decays * later + drives
            dh = own + tw.concat([passed[:, 1:], later], axis=1)[:, : t.size]
            later = passed[:, :1]
            dexponent, dsignal = dh * (h - drive), tw.sum(dh * gain, axis=0)
            dx[n, d, t] = dsignal * dt
            ddelta[n, d, t] = dsignal * signal + tw.sum(dexponent * rates, axis=0)
            drates += tw.sum(dexponent * dt, axis=1, keepdims=True)
            tw.accumulate(db, (n, slice(None), t), dh * (dt * signal))
            tw.accumulate(dc, (n, slice(None), t), h * g)
        tw.accumulate(da, (d, slice(None)), drates[:, 0])
    return dx, ddelta, da, db, dc


selective_scan = _with_backward(
    scan_example.selective_scan,
    lambda x, delta, a, b, c, grad_y: _named(
        "x delta a b c", _scan_backward(x, delta, a, b, c, grad_y)
    ),
)
