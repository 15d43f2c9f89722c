"""What a call costs before any work is done."""

import os
import subprocess
import sys
import tempfile

import torch

import tilewright as tw
from benchmarks.harness import print_header, print_times, race, sized

FIRST_CALLS = """
import time, torch
from benchmarks.given_outputs import gelu
from benchmarks.given_outputs import softmax
for kernel, eager, x in (
    (softmax, lambda x: x.softmax(-1), torch.randn(64, 1000)),
    (gelu, lambda x: torch.nn.functional.gelu(x, approximate="tanh"), torch.randn(64000)),
):
    y = torch.empty_like(x)
    peer = {peer} and torch.compile(eager)
    start = time.perf_counter()
    y = peer(x) if peer else kernel(x, y) or y
    print(time.perf_counter() - start)
    torch.testing.assert_close(y, eager(x))
"""


@tw.kernel
def add(a: tw.Tensor, b: tw.Tensor, c: tw.Tensor) -> None:
    for i in tw.tiles(c.shape[0]):
        c[i] = a[i] + b[i]


def launch() -> None:
    a, b, c = (torch.randn(16) for _ in range(3))
    add(a, b, c)
    assert torch.equal(c, a + b)
    print_header("Launch", "Tilewright", "`torch.add(a, b, out=c)`")
    race("three tensors of 16 elements", lambda: add(a, b, c), lambda: torch.add(a, b, out=c))


def _first_calls(peer: bool) -> list[float]:
    """Seconds for a first and a second kernel, in each of two processes that share new caches."""
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its own setting says.
        caches = ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        settings = os.environ | dict.fromkeys(sized(caches, ()), folder)
        command = [sys.executable, "-c", FIRST_CALLS.format(peer=peer)]
        outputs = [subprocess.check_output(command, env=settings) for _ in range(2)]
    return [float(word) for output in outputs for word in output.split()]


def first_call() -> None:
    """A process's first kernel also pays for setting the compiler up, so the second is fairer."""
    print_header("First call", "Tilewright", "`torch.compile`")
    kernels = "softmax, the first kernel", "GELU, the second"
    labels = [f"{cache} cache: {kernel}" for cache in ("empty", "warm") for kernel in kernels]
    for label, *times in zip(labels, _first_calls(False), _first_calls(True), strict=True):
        print_times(label, times)
