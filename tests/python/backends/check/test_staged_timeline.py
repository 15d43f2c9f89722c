"""The modelled timeline, against closed forms."""

import collections
import itertools
import json
import xml.etree.ElementTree as ElementTree

import pytest

import tilewright as tw
from backends.check.planted_faults import ramp, zeros
from gelu_staged import gelu_staged

TILE, TILES_A_CORE, OPERATIONS = 128, 6, 6
ENGINES = "copy in", "compute", "copy out"


def device_with(compute, cores=2):
    """On which a tile takes 3 modelled microseconds to copy, and `compute` to compute."""
    rate = OPERATIONS * TILE / compute * 1e6
    return tw.Device(cores, copy_latency=1e-6, copy_bandwidth=256e6, vector_rate=rate)


def report_for(depth, device, n=2 * TILES_A_CORE * TILE):
    return gelu_staged.check(ramp(n), zeros(n), TILE, 2, depth, device=device)


def intervals(report):
    """For each core and engine, when its tasks start and end."""
    events = json.loads(report.trace())["traceEvents"]
    engines = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    cores = collections.defaultdict(lambda: collections.defaultdict(list))
    for event in events:
        if event["ph"] == "X":
            start = event["ts"]
            cores[event["pid"]][engines[event["tid"]]].append((start, start + event["dur"]))
    return list(cores.values())


def overlap(core, *engines):
    """For how long all of `engines` work at once."""
    return sum(
        max(min(end for _, end in tasks) - max(start for start, _ in tasks), 0)
        for tasks in itertools.product(*(core[engine] for engine in engines))
    )


@pytest.mark.parametrize("compute", [2, 3, 5])
def test_depth_one_computes_only_between_copies(compute):
    report = report_for(1, device_with(compute))
    assert report.modelled_seconds == pytest.approx((TILES_A_CORE * (3 + compute) + 3) * 1e-6)
    assert len(intervals(report)) == 2
    for core in intervals(report):
        assert [len(core[engine]) for engine in ENGINES] == [TILES_A_CORE] * 3
        assert overlap(core, "copy in", "compute") == overlap(core, "copy out", "compute") == 0


@pytest.mark.parametrize("compute", [2, 3, 5])
def test_depth_two_overlaps_the_three_engines(compute):
    report = report_for(2, device_with(compute))
    makespan = 3 + compute + 3 + (TILES_A_CORE - 1) * max(3, compute)
    assert report.modelled_seconds == pytest.approx(makespan * 1e-6)
    busy = [TILES_A_CORE * time * 1e-6 for time in (3, compute, 3)]
    assert report.modelled_busy_seconds == pytest.approx(dict(zip(ENGINES, busy, strict=True)))
    assert len(intervals(report)) == 2
    for core in intervals(report):
        assert overlap(core, *ENGINES) >= TILES_A_CORE - 2
        for arrives, computed, leaves in zip(*(core[engine] for engine in ENGINES), strict=True):
            assert arrives[1] <= computed[0] and computed[1] <= leaves[0]


def test_shares_take_turns_on_a_device_with_fewer_cores():
    two, one = (report_for(2, device_with(5, cores)) for cores in (2, 1))
    assert one.modelled_seconds == pytest.approx(2 * two.modelled_seconds)


def test_a_short_copy_takes_as_long_as_a_preferred_one():
    report = report_for(2, device_with(5), n=1)
    assert report.modelled_seconds == pytest.approx((3 + 5 / TILE + 3) * 1e-6)


def test_plain_loads_stall_the_core_and_parallel_loops_do_not_overlap():
    @tw.kernel
    def twice(x, y):
        for i in tw.tiles(x.shape[0], TILE):
            y[i] = x[i] + 1
        for i in tw.tiles(x.shape[0], TILE):
            y[i] = y[i] + 1

    report = twice.check(ramp(3 * TILE), zeros(3 * TILE), device=device_with(OPERATIONS))
    assert report.modelled_seconds == pytest.approx(2 * 2 * (3 + 1 + 3) * 1e-6)
    assert report.modelled_busy_seconds["copy in"] == 0


@pytest.mark.parametrize("n", [0, 1000])
def test_every_form_says_that_it_is_modelled(n):
    report = report_for(2, tw.Device(), n)
    picture = " ".join(ElementTree.fromstring(report.svg()).itertext())
    title = json.loads(report.trace())["otherData"]["title"]
    for text in (str(report), report.timeline(), picture, title):
        assert "modelled" in text.lower()
