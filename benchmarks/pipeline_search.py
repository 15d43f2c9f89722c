"""How good the schedules are that a search finds, and how long searching and simulating take."""

import itertools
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


def partition() -> None:
    """Blocks that differ by up to 10%, between an embedding and a head that costs five of them."""
    titles = ("Even `1f1b`", "Partition", "Recomputed", "Above the bound", "Time")
    print_header("Blocks, ranks x microbatches", "Memory", *titles)
    for blocks, ranks, microbatches in sized([(32, 4, 8), (128, 32, 256)], [(8, 2, 4)]):
        generator, size = random.Random(blocks), blocks // ranks
        times = [0.1, *(generator.uniform(0.9, 1.1) for _ in range(blocks)), 5]
        saved = [0, *[1] * blocks, 2]
        costs = pipeline.Costs(times, times, times, 0.05, activations=saved)
        edges = [0, *range(1 + size, blocks, size), blocks + 2]
        even_times, even_saved = (
            [sum(each[a:b]) for a, b in itertools.pairwise(edges)] for each in (times, saved)
        )
        even = pipeline.simulate(
            pipeline.build("1f1b", ranks, microbatches),
            pipeline.Costs(*[even_times] * 3, 0.05, activations=even_saved),
        )
        for share in (None, 1, 0.25):
            memory = share and share * max(even.peak_memory)
            start = time.perf_counter()
            found = pipeline.partition(ranks, microbatches, costs, memory, checkpoint=0.1)
            seconds = time.perf_counter() - start
            report = pipeline.simulate(found.schedule, found.costs)
            assert not memory or max(report.peak_memory) <= memory
            print_row(
                f"{blocks}, {ranks} x {microbatches}",
                f"{share:.0%}" if share else "any",
                f"{even.makespan:.0f}" if share != 0.25 else "does not fit",
                f"{report.makespan:.0f}",
                len(found.recomputed),
                f"{report.makespan / found.lower_bound - 1:.1%}",
                format_time(seconds),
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
