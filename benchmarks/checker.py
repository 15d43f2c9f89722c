"""The checking interpreter, beside the compiled kernel and Triton's interpreter."""

import importlib.util
import os
from collections.abc import Callable

import torch

from benchmarks.harness import print_header, race
from softmax import softmax as kernel


def _triton_softmax(x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    os.environ["TRITON_INTERPRET"] = "1"
    from benchmarks.triton_softmax import softmax_row

    return lambda: softmax_row[(x.shape[0],)](x, y, x.shape[1])


def softmax() -> None:
    x = torch.randn(1024, 1024)
    y = torch.empty_like(x)
    calls = {"`check`": lambda: kernel.check(x, y), "compiled": lambda: kernel(x, y)}
    if importlib.util.find_spec("triton"):
        calls["Triton's interpreter"] = _triton_softmax(x, y)
    for call in calls.values():
        y.zero_()
        call()
        torch.testing.assert_close(y, x.softmax(-1))
    print_header("Softmax", *calls)
    times = race("float32, 1024 x 1024", *calls.values())
    print(f"\nChecking takes {times[0] / times[1]:.0f} times as long as the compiled run.")
