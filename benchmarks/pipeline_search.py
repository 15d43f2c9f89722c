"""How good the schedules are that a search finds, and how long searching and simulating take."""

import random
import subprocess
import sys
import time

from benchmarks.harness import print_header, print_row, sized
from tests.python.pipeline.published_rows import ROWS
from tilewright import pipeline
from tilewright._timing import format_time

SIMULATE = """
import re, sys, time
from tilewright import pipeline
start = time.perf_counter()
ranks, microbatches = map(int, sys.argv[2:])
report = pipeline.simulate(pipeline.build(sys.argv[1], ranks, microbatches))
seconds = time.perf_counter() - start
assert report.busy == [2 * microbatches] * ranks
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _search(ranks, microbatches, costs, memory, chunks, objective):
    """The report, the lower bound and the time taken."""
    start = time.perf_counter()
    plan = pipeline.search(ranks, microbatches, costs, memory, chunks, objective)
    seconds = time.perf_counter() - start
    checked = pipeline.Schedule([row.split(",") for row in plan.csv().split()])
    report = pipeline.simulate(checked, costs)
    assert max(report.peak_memory) <= memory
    return report, plan.lower_bound, format_time(seconds)


def published() -> None:
    print_header("Width, ranks x microbatches", "Peer", "Published", "Search", "Bound", "Time")
    for row in sized(ROWS, ROWS[:1]):
        for name, memory, rate in row.searches():
            sizes = row.ranks, row.microbatches
            report, bound, seconds = _search(*sizes, row.costs(), memory, row.chunks, "span")
            rates = (rate, report.span_bubble, max(1 - report.busy[0] / bound, 0))
            label = f"{row.width}, {row.ranks} x {row.microbatches}"
            print_row(label, name, *(f"{each:.4f}" for each in rates), seconds)


def _best_named(ranks, microbatches, costs, memory, chunks) -> tuple[float, str]:
    plans = [pipeline.build(name, ranks, microbatches) for name in pipeline.NAMES]
    reports = {p.name: pipeline.simulate(p, costs) for p in plans if p.stages <= ranks * chunks}
    return min((r.makespan, name) for name, r in reports.items() if max(r.peak_memory) <= memory)


def uneven() -> None:
    """Each rank is up to 20% faster or slower than the first published row's."""
    titles = ("Best named", "Search", "Above the bound", "Time")
    print_header("Ranks x microbatches", "Chunks", "Memory", "Offloads", *titles)
    for ranks, microbatches in sized([(4, 8), (8, 32), (32, 256)], [(4, 8)]):
        generator, even = random.Random(ranks), ROWS[0].costs()
        speeds = [generator.uniform(0.8, 1.2) for _ in range(ranks)]
        times = (even.forward, even.backward_input, even.backward_weight)
        costs = pipeline.Costs(*([t * s for s in speeds] for t in times), even.transfer, even.held)
        tight = ranks // 2 + 1
        for chunks, memory, bandwidth in (
            (1, ranks, None),
            (2, ranks, None),
            (2, tight, None),
            (2, tight, 2 / even.forward),
        ):
            request = (
                ranks,
                microbatches,
                costs.replace(offload_bandwidth=bandwidth),
                memory,
                chunks,
            )
            makespan, name = _best_named(*request)
            report, bound, seconds = _search(*request, "makespan")
            print_row(
                f"{ranks} x {microbatches}",
                chunks,
                memory,
                "allowed" if bandwidth else "no",
                f"{makespan:.0f} (`{name}`)",
                f"{report.makespan:.0f} ({report.makespan / makespan - 1:+.1%})",
                f"{report.makespan / bound - 1:.1%}",
                seconds,
            )


def simulation() -> None:
    """Each in a process of its own, whose peak memory Linux reports."""
    ranks, microbatches = sized((1024, 4096), (4, 16))
    title = f"{ranks:,} ranks x {microbatches:,} microbatches"
    print_header(title, "Build and simulate", "Peak memory")
    for name in ("1f1b", "zb-v"):
        command = [sys.executable, "-c", SIMULATE, name, str(ranks), str(microbatches)]
        seconds, kib = subprocess.check_output(command).split()
        print_row(f"`{name}`", format_time(float(seconds)), f"{int(kib) * 1024 / 1e9:.2f} GB")
