"""Times contenders in turn, and prints a Markdown table a row at a time."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright._timing import format_time, median_times

Call = Callable[[], Any]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_times(label: str, times: Sequence[float]) -> None:
    """Ours comes first. Each other time is shown with its ratio to ours."""
    others = (f"{format_time(time)} ({time / times[0]:.2f}x)" for time in times[1:])
    print_row(label, format_time(times[0]), *others)


def race(label: str, *calls: Call, seconds: float = 1.5) -> list[float]:
    times = median_times(calls, seconds)
    print_times(label, times)
    return times


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """At its best: specialised on the shapes of its first call."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def process_bytes(field: str) -> int:
    """From Linux: "VmRSS" is this process's resident memory, and "VmHWM" its peak."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) << 10
