"""Times contenders in turn, checks their results, and prints a Markdown table a row at a time."""

import contextlib
import ctypes
import os
import pkgutil
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks import MODE
from tilewright import _core
from tilewright._timing import format_time, median_times
from whole_stack import set_heap

Call = Callable[[], Any]
T = TypeVar("T")

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # for `assert_near`

_PR_SET_THP_DISABLE = 41


def sized(full: T, quick: T) -> T:
    return quick if os.environ.get(MODE) == "quick" else full


def repeats(count: int) -> int:
    return 1 if os.environ.get(MODE) else count


def run(function: str, threads: int) -> None:
    set_heap(gives_back=False)  # or a peer pays page faults for each of its temporaries
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    pkgutil.resolve_name(f"benchmarks.{function}")()


def huge_page_share() -> float:
    """Of a large new tensor of PyTorch's."""

    def huge_bytes() -> int:
        memory = Path("/proc/self/smaps_rollup").read_text()
        return int(re.findall(r"AnonHugePages:\s*(\d+) kB", memory)[0]) << 10

    before, tensor = huge_bytes(), torch.ones(1 << 25)
    return (huge_bytes() - before) / tensor.nbytes


def describe_machine() -> None:
    share = huge_page_share()
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"OMP_WAIT_POLICY={os.environ.get('OMP_WAIT_POLICY', 'unset')}; "
        f"Tilewright on {_core.cpu_target()}; PyTorch {torch.__version__}, "
        f"with {share:.0%} of a large tensor in huge pages"
    )
    if not share and "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        raise SystemExit(
            "PyTorch gets no huge pages, so it is no fair peer: THP_MEM_ALLOC_ENABLE=1"
        )


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """For stock figures: new memory gets no huge pages, as without THP_MEM_ALLOC_ENABLE."""

    def disable(flag: int) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (flag, 0, 0, 0)))

    disable(1)
    try:
        yield
    finally:
        disable(0)


def compiled(function: Callable[..., Any], *example: object) -> Callable[..., Any]:
    """At its best: specialised on the shapes of `example`, and known to use vector instructions."""
    from torch._inductor import metrics

    torch.compiler.reset()
    before = metrics.generated_cpp_vec_kernel_count
    tuning = {"coordinate_descent_tuning": True}  # of the block sizes, on a GPU
    fast = torch.compile(function, dynamic=False, fullgraph=True, options=tuning)
    # When its probe of the processor fails, it falls back to scalar code without a word.
    if fast(*example).is_cpu and metrics.generated_cpp_vec_kernel_count == before:
        raise SystemExit("torch.compile wrote scalar code, so it is no fair peer")
    return fast


def assert_near(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Each differs by at most that share of its norm."""
    for a, b in zip(found, expected, strict=True):
        error = a.to(b.device).float().dist(b.float()) / b.float().norm()
        assert error <= tolerance, f"the results differ by {error:.1e}"


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def slow_times(calls: Sequence[Call], rounds: int = 3) -> list[float]:
    """Medians, of calls that have run before and take too long for `fast_times`."""
    samples = [[timed(call)[0] for call in calls] for _ in range(repeats(rounds))]
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def fast_times(calls: Sequence[Call], seconds: float = 1.0) -> list[float]:
    """Medians, after a warm-up."""
    return slow_times(calls) if os.environ.get(MODE) else median_times(calls, seconds)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def time_beside(seconds: float, ours: float) -> str:
    return f"{format_time(seconds)} ({seconds / ours:.2f}x)"


def memory_beside(size: int, ours: int) -> str:
    return f"{size / 2**20:.0f} MiB ({size / max(ours, 1):.2f}x)"


def print_times(label: str, times: Sequence[float]) -> None:
    """Ours comes first. Each other time is shown with its ratio to ours."""
    print_row(label, format_time(times[0]), *(time_beside(each, times[0]) for each in times[1:]))


def race(label: str, *calls: Call) -> list[float]:
    times = fast_times(calls)
    print_times(label, times)
    return times


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
