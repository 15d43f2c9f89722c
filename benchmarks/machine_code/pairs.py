"""Each of our kernels beside a Triton kernel that takes the same tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

import tilewright as tw
from benchmarks.given_outputs import (
    attention,
    cross_entropy,
    cross_entropy_backward,
    gelu,
    layer_norm,
    matmul,
    rms_norm,
    softmax,
    square,
)
from benchmarks.machine_code import triton_kernels as peers
from rope import rope
from tilewright import _core

EPS = 1e-5


@dataclass
class Launch:
    """Of a Triton kernel. `arguments` follow the tensors that it shares with ours."""

    kernel: triton.JITFunction
    grid: tuple[int, ...]
    arguments: Sequence[Any]
    warps: int

    def __call__(self, *shared: object) -> None:
        self.kernel[self.grid](*shared, *self.arguments, num_warps=self.warps)


@dataclass
class Pair:
    label: str
    ours: tw.Kernel
    arguments: Sequence[Any]
    peer: Launch
    constants: Sequence[Any] = ()  # that only ours takes

    def launch_ours(self, *arguments: object) -> None:
        self.ours(*arguments, *self.constants)


def results_of(pair: Pair) -> tuple[list[Tensor], ...]:
    """The tensors that our kernel leaves, and those that Triton's does, from equal copies."""

    def after(launch: Callable[..., None]) -> list[Tensor]:
        copies = [each.clone() if isinstance(each, Tensor) else each for each in pair.arguments]
        launch(*copies)
        return [each for each in copies if isinstance(each, Tensor)]

    return after(pair.launch_ours), after(pair.peer)


@tw.kernel
def swiglu(gate: tw.Tensor, up: tw.Tensor, y: tw.Tensor) -> None:
    for i in tw.tiles(y.shape[0]):
        y[i] = gate[i] * tw.sigmoid(gate[i]) * up[i]


def streaming_pairs(size: int, dtype: torch.dtype, device: str) -> list[Pair]:
    """On `size` x `size` elements."""
    new = partial(torch.randn, dtype=dtype, device=device)
    x, up, y = (new(size, size) for _ in range(3))
    weight, bias = new(size), new(size)
    targets = torch.randint(size, (size,), device=device)
    losses, totals = new(size).float(), x.float().logsumexp(1)
    width = min(size, 128)
    q, k = (each.view(size, -1, width) for each in (x, up))
    cos, sin = (new(size, width // 2).float() for _ in range(2))

    def flat(kernel: triton.JITFunction) -> Launch:
        return Launch(kernel, (triton.cdiv(size * size, 1024),), [size * size, 1024], 4)

    def by_rows(kernel: triton.JITFunction) -> Launch:
        return Launch(kernel, (size,), [size, triton.next_power_of_2(size)], 8)

    return [
        Pair("SwiGLU", swiglu, [x.view(-1), up.view(-1), y.view(-1)], flat(peers.swiglu)),
        Pair("tanh GELU", gelu, [x.view(-1), y.view(-1)], flat(peers.gelu)),
        Pair("`ops.gelu`", _core.gelu, [x.view(-1), y.view(-1)], flat(peers.exact_gelu), [False]),
        Pair(
            "`ops.gelu`'s backward",
            _core.gelu_backward,
            [x.view(-1), up.view(-1), y.view(-1)],
            flat(peers.exact_gelu_backward),
            [False],
        ),
        Pair("square", square, [q, q.float()], flat(peers.square)),
        Pair("softmax", softmax, [x, y], by_rows(peers.softmax)),
        Pair("RMS norm", rms_norm, [x, weight, y, EPS], by_rows(peers.rms_norm)),
        Pair(
            "layer norm",
            layer_norm,
            [x, weight, bias, y, EPS],
            by_rows(peers.layer_norm),
        ),
        Pair(
            "cross entropy",
            cross_entropy,
            [x, targets, losses, totals],
            by_rows(peers.cross_entropy),
        ),
        Pair(
            "cross entropy's backward",
            cross_entropy_backward,
            [x, targets, totals, losses, y],
            by_rows(peers.cross_entropy_backward),
        ),
        Pair(
            "RoPE", rope, [q, k, cos, sin], Launch(peers.rope, (size,), [q.shape[1], width // 2], 8)
        ),
    ]


def product_pairs(size: int, dtype: torch.dtype, device: str) -> list[Pair]:
    """Of the usual tiles, Triton gets those that give it the fewest instructions and no spill."""
    new: Callable[..., Tensor] = partial(torch.randn, dtype=dtype, device=device)
    a, b, c = (new(size, size) for _ in range(3))
    pairs, columns = [], min(size, 256)
    for name, left, right in [("NN", a, b), ("NT", a, b.T), ("TN", a.T, b), ("TT", a.T, b.T)]:
        arguments = [*left.stride(), *right.stride(), size, 128, columns, 64]
        peer = Launch(peers.matmul, (size // 128, size // columns), arguments, 8)
        pairs.append(Pair(f"product, {name}", matmul, [left, right, c], peer))
    for width, height, step, warps in [(64, 64, 128, 4), (128, 128, 64, 8)]:
        heads = size // width
        peer = Launch(peers.attention, (size // height, heads), [size, width, height, step], warps)
        tensors = [new(heads, size, width) for _ in range(4)]
        pairs.append(Pair(f"causal attention, width {width}", attention, tensors, peer, [False]))
    return pairs
