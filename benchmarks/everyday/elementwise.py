"""Element-wise kernels, strided lanes, a stencil, and a list of tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from benchmarks.everyday.cases import Case, filling, randn, size


@tw.kernel
def swiglu(gate: tw.Tensor, up: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(y.shape):
        y[i, j] = gate[i, j] * tw.sigmoid(gate[i, j]) * up[i, j]


@tw.kernel
def tanh(x: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i] = tw.tanh(x[i])


@tw.kernel
def power(x: tw.Tensor, p: float, y: tw.Tensor) -> None:
    for i in tw.tiles(x.shape[0]):
        y[i] = x[i] ** p


@tw.kernel
def lerp(a: tw.Tensor, b: tw.Tensor, t: float, y: tw.Tensor) -> None:
    for i in tw.grid(a.shape[0]):
        y[i] = a[i] + t * (b[i] - a[i])


@tw.kernel
def rope(x: tw.Tensor, cos: tw.Tensor, sin: tw.Tensor, y: tw.Tensor) -> None:
    for t in tw.tiles(x.shape[0]):
        c, s = cos[t, None, :], sin[t, None, :]
        even, odd = x[t, :, 0::2], x[t, :, 1::2]
        y[t, :, 0::2] = even * c - odd * s
        y[t, :, 1::2] = odd * c + even * s


def _rope_inputs() -> tuple[Tensor, ...]:
    x = randn(2048, 16, 64)
    angles = torch.randn(len(x), x.shape[2] // 2)
    return x, angles.cos(), angles.sin(), torch.polar(torch.ones_like(angles), angles)[:, None]


def _complex_rope(x: Tensor, _cos: Tensor, _sin: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * turns).flatten(2)


@tw.kernel
def blur(x: tw.Tensor, y: tw.Tensor) -> None:
    for i, j in tw.tiles(y.shape):
        y[i, j] = sum(x[i + a, j + b] for a in (0, 1, 2) for b in (0, 1, 2)) * (1 / 9)


def _blur_by_slices(x: Tensor) -> Tensor:
    rows = (x[:-2] + x[1:-1]).add_(x[2:])
    return (rows[:, :-2] + rows[:, 1:-1]).add_(rows[:, 2:]).mul_(1 / 9)


@tw.kernel
def max_pool(x: tw.Tensor, y: tw.Tensor) -> None:
    for c in tw.tiles(x.shape[0]):
        top = tw.maximum(x[c, 0::2, 0::2], x[c, 0::2, 1::2])
        y[c, :, :] = tw.maximum(top, tw.maximum(x[c, 1::2, 0::2], x[c, 1::2, 1::2]))


def _pool_by_slices(x: Tensor) -> Tensor:
    rows = torch.maximum(x[:, 0::2], x[:, 1::2])
    return torch.maximum(rows[..., 0::2], rows[..., 1::2])


Tensors = list[tw.Tensor]


@tw.kernel
def adamw(params: Tensors, grads: Tensors, means: Tensors, squares: Tensors, step: int) -> None:
    for k in tw.grid(len(params)):
        p, g, m, v = params[k], grads[k], means[k], squares[k]
        for i in tw.steps(p.shape[0]):
            mean = 0.9 * m[i] + 0.1 * g[i]
            square = 0.999 * v[i] + 0.001 * g[i] * g[i]
            m[i], v[i] = mean, square
            scale = tw.sqrt(square / (1 - 0.999**step)) + 1e-8
            p[i] = p[i] * (1 - 1e-3 * 1e-2) - 1e-3 / (1 - 0.9**step) * mean / scale


def _adamw_inputs() -> tuple[list[list[Tensor]], torch.optim.AdamW]:
    """The parameters of a small transformer: a few matrices and many vectors."""
    params = [randn(n) for n in [1 << 21, *[384 * 384, 384, 384 * 1536, 1536, 384, 384] * 8]]
    copies = [p.clone() for p in params]
    grads = [torch.randn_like(p) for p in params]
    for copy, grad in zip(copies, grads, strict=True):
        copy.grad = grad.clone()
    moments = [[torch.zeros_like(p) for p in params] for _ in range(2)]
    return [params, grads, *moments], torch.optim.AdamW(copies, fused=True)


def _our_step(state: list[list[Tensor]], _: torch.optim.AdamW) -> Tensor:
    adamw(*state, 1)
    return state[0][0]


def _fused_step(_: object, optimizer: torch.optim.AdamW) -> Tensor:
    optimizer.step()
    first: Tensor = optimizer.param_groups[0]["params"][0]
    return first


CASES = [
    Case(
        "SwiGLU, 1000 x 2731",
        lambda: (randn(1000, 2731), randn(1000, 2731)),
        filling(swiglu),
        [lambda gate, up: F.silu(gate).mul_(up)],
    ),
    Case(
        "tanh, float64, 1 Mi",
        lambda: [randn(1 << 20, dtype=torch.float64)],
        filling(tanh),
        [torch.tanh],
    ),
    Case("x ** p, 1 Mi", lambda: (randn(1 << 20).abs(), 1.7), filling(power), [torch.pow]),
    Case(
        "lerp, an element an iteration, 1 Mi",
        lambda: (randn(1 << 20), randn(1 << 20), 0.3),
        filling(lerp),
        [torch.lerp],
    ),
    Case(
        "interleaved RoPE, 2048 x 16 x 64",
        _rope_inputs,
        lambda x, cos, sin, _: filling(rope)(x, cos, sin),
        [_complex_rope],
    ),
    Case(
        "3 x 3 blur, 2048 x 2048",
        lambda: [randn(2048, 2048)],
        filling(blur, lambda x: torch.empty(len(x) - 2, len(x) - 2)),
        [_blur_by_slices],
    ),
    Case(
        "2 x 2 max pool, 256 x 112 x 112",
        lambda: [randn(256, 112, 112)],
        filling(max_pool, lambda x: torch.empty(len(x), size(112) // 2, size(112) // 2)),
        [_pool_by_slices, lambda x: F.max_pool2d(x, 2)],
    ),
    Case("AdamW, a list of 49 tensors", _adamw_inputs, _our_step, [_fused_step]),
]
