"""Forward plus backward: the compiler's backward beside one written by hand, and PyTorch's."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import attention
from benchmarks import harness
from benchmarks.gradients import by_hand
from benchmarks.gradients.kernels import blur, causal_convolution, geglu, swiglu
from benchmarks.harness import assert_near, print_header, print_row, race, sized
from cross_entropy import cross_entropy
from gelu import gelu
from layer_norm import layer_norm
from matmul import matmul
from rms_norm import rms_norm
from selective_scan import selective_scan
from softmax import softmax

Function = Callable[..., Tensor]


def _steps(inputs: Sequence[Tensor], *functions: Function) -> list[harness.Call]:
    """A forward and a backward of each function, which must all agree."""
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    upstream = torch.randn_like(functions[0](*inputs))

    def step(function: Function) -> harness.Call:
        return lambda: torch.autograd.grad(function(*inputs), leaves, upstream)

    steps = [step(function) for function in functions]
    for other in steps[1:]:
        assert_near(steps[0](), other(), harness.TOLERANCES[leaves[0].dtype])
    return steps


def _row_cases(dtype: torch.dtype) -> dict[str, tuple[Any, ...]]:
    rows, width = sized((4096, 1024), (9, 33))
    x, up = torch.randn(2, rows, width, dtype=dtype)
    weight, bias = torch.randn(2, width, dtype=dtype)
    logits = torch.randn(sized((256, 32_000), (5, 99)), dtype=dtype)
    targets = torch.randint(logits.shape[1], logits.shape[:1])
    vectors = x.flatten().clone(), up.flatten().clone()
    return {
        "GELU": (vectors[:1], gelu, by_hand.gelu, lambda x: F.gelu(x, approximate="tanh")),
        "SwiGLU": (vectors, swiglu, by_hand.swiglu, lambda a, b: F.silu(a) * b),
        "GEGLU": (vectors, geglu, by_hand.geglu, lambda a, b: F.gelu(a) * b),
        "softmax": ([x], softmax, by_hand.softmax, lambda x: x.softmax(-1)),
        "layer norm": (
            [x, weight, bias],
            layer_norm,
            by_hand.layer_norm,
            lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine),
        ),
        "RMS norm": (
            [x, weight],
            rms_norm,
            by_hand.rms_norm,
            lambda x, weight: F.rms_norm(x, x.shape[1:], weight, 1e-6),
        ),
        "cross-entropy": (
            [logits, targets],
            cross_entropy,
            by_hand.cross_entropy,
            lambda logits, targets: F.cross_entropy(logits.float(), targets, reduction="none"),
        ),
    }


def row_kernels() -> None:
    print_header("Forward and backward", "Generated", "By hand", "`torch.compile`")
    gains = []
    for dtype in sized((torch.float32, torch.bfloat16), (torch.float32,)):
        for name, (inputs, ours, own, plain) in _row_cases(dtype).items():
            inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
            peer = sized(harness.compiled, lambda function, *_: function)(plain, *inputs)
            times = race(f"{name}, {harness.type_name(dtype)}", *_steps(inputs, ours, own, peer))
            gains.append(times[2] / times[0])
    print_row("geometric mean", "", "", f"{statistics.geometric_mean(gains):.2f}x")


def loops() -> None:
    print_header("Forward and backward", "Generated", "By hand")
    side = sized(1024, 70)
    race(
        f"product, {side} cubed",
        *_steps(torch.randn(2, side, side).unbind(), matmul, by_hand.matmul),
    )
    side = sized(2048, 70)
    image = torch.randn(side, side), torch.randn(3, 3)
    race(f"3 x 3 stencil, {side} x {side}", *_steps(image, blur, by_hand.blur))
    signal = torch.randn(sized((8, 256, 2048), (2, 3, 70))), torch.randn(sized(256, 3), 4)
    race(
        "causal convolution and SiLU",
        *_steps(signal, causal_convolution, by_hand.causal_convolution),
    )
    batch, channels, states, length = sized((2, 256, 16, 2048), (2, 3, 4, 300))
    inputs = (
        torch.randn(batch, channels, length),
        0.1 * torch.rand(batch, channels, length),
        -torch.rand(channels, states),
        *torch.randn(2, batch, states, length),
    )
    race(
        "selective scan",
        *_steps([x.clone() for x in inputs], selective_scan, by_hand.selective_scan),
    )

    print()
    print_header("Forward and backward", "Generated", "`scaled_dot_product_attention`")
    for tokens in sized((1024, 4096), (70,)):
        inputs = [torch.randn(8, tokens, 64) for _ in range(3)]
        race(
            f"causal attention, 8 x {tokens} x 64",
            *_steps(
                inputs,
                attention,
                lambda *qkv: F.scaled_dot_product_attention(
                    *(x[None] for x in qkv), is_causal=True
                )[0],
            ),
        )


_FIRST_CALLS = """
import time, torch
from benchmarks import given_outputs
from gelu import gelu
from layer_norm import layer_norm
from matmul import matmul
from softmax import softmax
x, v = torch.randn(64, 64, requires_grad=True), torch.randn(64, requires_grad=True)
gelu(v.double()).backward(v.double())  # sets the compiler and autograd up
for kernel, inputs, more in (
    (gelu, [v], []), (softmax, [x], []), (layer_norm, [x, v, v], [1e-5]), (matmul, [x, x], [])
):
    y, start = torch.empty_like(inputs[0]), time.perf_counter()
    if {with_backward}:
        kernel(*inputs).backward(y)
    else:
        getattr(given_outputs, kernel.__name__)(*inputs, y, *more)
    print(kernel.__name__, time.perf_counter() - start)
"""


def _first_calls(with_backward: bool) -> dict[str, float]:
    """In a process and a cache of its own, since both forms have the same forward code."""
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | sized({"TILEWRIGHT_CACHE_DIR": folder}, {})
        command = [sys.executable, "-c", _FIRST_CALLS.format(with_backward=with_backward)]
        lines = subprocess.check_output(command, env=settings, text=True).splitlines()
    return {name: float(seconds) for name, seconds in map(str.split, lines)}


def latency() -> None:
    x, weight = torch.randn(4, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    vector = torch.randn(16, requires_grad=True)
    print_header("Small tensors", "Tilewright", "PyTorch's own")
    for name, inputs, ours, own in (
        ("GELU", [vector], gelu, lambda x: F.gelu(x, approximate="tanh")),
        (
            "layer norm",
            [x, weight, vector],
            layer_norm,
            lambda x, *affine: F.layer_norm(x, (16,), *affine),
        ),
    ):
        race(f"{name}, forward and backward", *_steps(inputs, ours, own))
        race(
            f"{name}, forward that is recorded",
            *[lambda f=f, inputs=inputs: f(*inputs) for f in (ours, own)],
        )

    print()
    print_header(
        "First call, with an empty cache", "With its backward", "Forward, given its output"
    )
    both, forward = _first_calls(True), _first_calls(False)
    for name in both:
        harness.print_times(name, [both[name], forward[name]])
