"""Times several functions against each other, for the demo and the benchmarks."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

_SHORTEST_SAMPLE = 0.01  # seconds; quicker calls are timed in batches
_FEWEST_ROUNDS = 5


def _time(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def median_times(calls: Sequence[Callable[[], object]], seconds: float = 0.5) -> list[float]:
    """The median seconds of each call, measured for about `seconds` in all.

    The calls take turns, so that whatever else the machine is doing slows them alike. Each runs
    once before the clock starts, which is when it may compile.
    """
    for call in calls:
        call()
    # The quickest of a few: early calls fault pages in, and would make the batches too short.
    quickest = (min(_time(call, 1) for _ in range(3)) for call in calls)
    counts = [math.ceil(_SHORTEST_SAMPLE / max(each, 1e-7)) for each in quickest]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_time(call, count) for call, count in zip(calls, counts, strict=True)])
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def format_time(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.2f} s"
