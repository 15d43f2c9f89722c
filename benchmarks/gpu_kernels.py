"""GELU, softmax, layer norm and a launch on a GPU, each against its target."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

from benchmarks.given_outputs import layer_norm, softmax
from benchmarks.harness import (
    Call,
    compiled,
    fast_times,
    print_header,
    print_row,
    sized,
    time_beside,
    type_name,
)
from benchmarks.latency import add
from tilewright import ops
from tilewright._timing import format_time

# Each is far larger than the L2 cache.
SHAPES = sized([(131072, 1024), (32768, 4096), (8192, 16384)], [(64, 1024)])
EPS = 1e-5


def queued_times(calls: list[Call], queued: int) -> list[float]:
    """For one of each call, when `queued` of them are launched and then waited for."""

    def batch(call: Call) -> Call:
        def run() -> None:
            for _ in range(queued):
                call()
            torch.cuda.synchronize()

        return run

    return [time / queued for time in fast_times([batch(call) for call in calls])]


def _into(kernel: Callable[..., None], *inputs: Tensor, rest: tuple[float, ...] = ()) -> Tensor:
    y = torch.empty_like(inputs[0])
    kernel(*inputs, y, *rest)
    return y


# Ours, and PyTorch's. Each takes x, a weight and a bias, and allocates its result.
WORK: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "tanh GELU": (
        lambda x, w, b: ops.gelu(x, "tanh"),
        lambda x, w, b: F.gelu(x, approximate="tanh"),
    ),
    "softmax": (lambda x, w, b: _into(softmax, x), lambda x, w, b: F.softmax(x, -1)),
    "layer norm": (
        lambda x, w, b: _into(layer_norm, x, w, b, rest=(EPS,)),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    ),
}


def _bandwidth(name: str, dtype: torch.dtype, shape: tuple[int, int]) -> bool:
    x = torch.randn(shape, dtype=dtype, device="cuda")
    w, b = torch.randn(2, shape[1], dtype=dtype, device="cuda")
    ours, eager = WORK[name]
    peer = compiled(eager, x, w, b)
    assert_close(ours(x, w, b), eager(x.double(), w.double(), b.double()).to(dtype))
    calls = [partial(each, x, w, b) for each in (ours, peer, eager)]
    time, *peers, copy = queued_times([*calls, x.clone], 20)
    met = copy / time >= 0.9 and time <= min(peers)
    print_row(
        f"{name}, {type_name(dtype)}, {shape[0]} x {shape[1]}",
        format_time(time),
        f"{2 * x.nbytes / time / 1e9:.0f}",
        f"{copy / time:.0%}",
        *(time_beside(each, time) for each in peers),
        "met" if met else "missed",
    )
    return met


def _launch() -> bool:
    a, b, c = torch.randn(3, 16, device="cuda")
    add(a, b, c)
    assert torch.equal(c, a + b)
    ours, theirs = queued_times([lambda: add(a, b, c), lambda: torch.add(a, b, out=c)], 500)
    met = ours <= 2 * theirs
    print_header("Launch", "Tilewright", "`torch.add(a, b, out=c)`", "target: within 2x")
    print_row("three small tensors", *map(format_time, (ours, theirs)), "met" if met else "missed")
    return met


def main() -> None:
    target = "target: 90%, and no slower"
    print_header("Work", "Tilewright", "GB/s", "of a copy's", "`torch.compile`", "eager", target)
    cases = itertools.product(WORK, (torch.float32, torch.bfloat16), SHAPES)
    met = [_bandwidth(*case) for case in cases]
    print()
    met.append(_launch())
    print(f"\n{sum(met)} of {len(met)} targets met")
