"""What a call costs before any work is done."""

import os
import statistics
import subprocess
import sys
import tempfile

import torch

import tilewright as tw
from benchmarks.harness import print_header, print_times, race

FIRST_CALL = """
import time, torch
from softmax import softmax
x = torch.randn(64, 1000)
y = torch.empty_like(x)
peer = {peer} and torch.compile(lambda x: x.softmax(-1))
start = time.perf_counter()
y = peer(x) if peer else softmax(x, y) or y
print(time.perf_counter() - start)
torch.testing.assert_close(y, x.softmax(-1))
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


def _cold_and_warm(peer: bool) -> list[float]:
    """Seconds for the first call in each of two processes that share new caches."""
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its own setting says.
        caches = dict.fromkeys(
            ("TILEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder
        )
        command = [sys.executable, "-c", FIRST_CALL.format(peer=peer)]
        return [float(subprocess.check_output(command, env=os.environ | caches)) for _ in range(2)]


def first_call() -> None:
    print_header("First call of softmax", "Tilewright", "`torch.compile`")
    ours = map(statistics.median, zip(*(_cold_and_warm(False) for _ in range(3)), strict=True))
    for label, *times in zip(
        ("empty cache", "warm cache"), ours, _cold_and_warm(True), strict=True
    ):
        print_times(label, times)
