"""The checking interpreter, beside the compiled kernel and Triton's interpreter."""

import importlib.util
from collections.abc import Callable

import torch

from benchmarks.given_outputs import softmax as kernel
from benchmarks.harness import fast_times, print_header, print_times, sized, slow_times


def _triton_softmax(x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    from benchmarks.triton_softmax import softmax_row

    return lambda: softmax_row[(x.shape[0],)](x, y, x.shape[1])


def softmax() -> None:
    x = torch.randn(sized(1024, 4), 1024)
    y = torch.empty_like(x)
    calls = {"`check`": lambda: kernel.check(x, y), "compiled": lambda: kernel(x, y)}
    if importlib.util.find_spec("triton"):
        calls["Triton's interpreter"] = _triton_softmax(x, y)
    for call in calls.values():
        y.zero_()
        call()
        torch.testing.assert_close(y, x.softmax(-1))
    print_header("Softmax", *calls)
    # Not in turn: while an interpreter runs, the threads fall asleep and the caches empty.
    check, kernel_alone, *interpreters = calls.values()
    times = [*fast_times([check]), *fast_times([kernel_alone]), *slow_times(interpreters, 1)]
    print_times(f"float32, {len(x)} x 1024", times)
    print(f"\nChecking takes {times[0] / times[1]:.0f} times as long as the compiled run.")
