"""The search against enumeration, the published searches and the named schedules."""

import math
import random
import re

import pytest

import tilewright as tw
from pipeline.published_rows import ROWS
from pipeline.schedule_oracle import best_by_enumeration, random_costs, verify
from tilewright import pipeline
from tilewright.pipeline import Costs, build, search, simulate


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("placement", "microbatches", "in_order", "cases"),
    [
        ([0], 3, False, 3),
        ([0, 1], 2, False, 12),
        ([0, 1, 1, 0], 1, False, 10),
        ([0, 1, 2], 2, True, 5),
        ([0, 1], 3, True, 2),
        slow([0, 1, 2], 2, False, 4),
        slow([0, 1], 3, True, 16),
        slow([0, 1, 0], 2, True, 8),
    ],
    ids=str,
)
def test_tiny_cases_equal_enumeration(placement, microbatches, in_order, cases):
    generator, ranks = random.Random(cases), max(placement) + 1
    for _ in range(cases):
        costs, memory = random_costs(generator, ranks), generator.choice([1, 1.5, 2, 2.5, 3, 9])
        best = best_by_enumeration(placement, microbatches, costs, memory, in_order)
        for objective, score in best.items():
            found = search(ranks, microbatches, costs, memory, 1, objective, placement=placement)
            report = verify(found, costs)
            assert getattr(report, objective) == found.lower_bound == pytest.approx(score)
            assert max(report.peak_memory) <= memory and found.placement == placement


@pytest.mark.parametrize(
    "row", [row if row.microbatches <= 48 else slow(row) for row in ROWS], ids=str
)
def test_no_worse_than_the_published_searches(row):
    for _, memory, rate in row.searches():
        found = search(row.ranks, row.microbatches, row.costs(), memory, row.chunks, "span")
        report = simulate(pipeline.Schedule([*map(found.actions, range(row.ranks))]), row.costs())
        assert round(report.span_bubble, 4) <= rate
        assert max(report.peak_memory) <= memory and found.lower_bound <= report.span


@pytest.mark.parametrize("seed", [*range(24), *map(slow, range(24, 120))])
def test_no_worse_than_a_named_schedule_that_fits(seed):
    generator = random.Random(seed)
    ranks, microbatches, chunks = (generator.randint(1, most) for most in (5, 9, 3))
    costs = random_costs(generator, ranks, offload_bandwidth=generator.choice([None, None, 0.3, 3]))
    objective = generator.choice(["makespan", "span"])
    named = [
        build(name, ranks, microbatches, chunks=chunks if name == "interleaved" else None)
        for name in pipeline.NAMES
    ]
    reports = [simulate(each, costs) for each in named if ranks * chunks % each.stages == 0]
    memory = generator.choice(reports).peak_memory  # a cap for each rank, which one just fits
    found = search(ranks, microbatches, costs, memory, chunks, objective)
    report = verify(found, costs)

    def fits(report):
        return all(peak <= cap + 1e-9 for peak, cap in zip(report.peak_memory, memory, strict=True))

    best = min(getattr(each, objective) for each in reports if fits(each))
    assert found.lower_bound <= getattr(report, objective) <= best + 1e-9
    assert fits(report) and found.stages == ranks * chunks


def test_small_early_stages_leave_memory_for_a_large_later_one():
    costs = Costs(
        (1.8, 1.6, 1.7, 0.8, 1.3, 1.6),
        (0.5, 0.7, 0.4, 0.3, 0.4, 0.9),
        (0.7, 0.9, 0.6, 0.4, 0.8, 0.9),
        activations=(0.2, 0.1, 0.2, 1, 1, 1),
        per_stage=True,
    )
    found = search(3, 4, costs, memory=1.3, placement=[0, 1, 2, 0, 1, 2])
    assert max(verify(found, costs).peak_memory) <= 1.3


def test_the_result_is_always_the_same():
    costs = Costs([1, 1.3, 0.9, 1.1], 0.7, 0.4, transfer=0.2, offload_bandwidth=2)
    first, second = (search(4, 8, costs, memory=3, chunks=2) for _ in range(2))
    assert first == second and first.lower_bound == second.lower_bound


def test_offloading_buys_back_the_time_that_a_tight_cap_costs():
    costs = Costs(1, 1, 1, offload_bandwidth=2)
    found = search(4, 12, costs, memory=3)
    report = verify(found, costs)
    without = search(4, 12, costs.replace(offload_bandwidth=None), memory=3)
    assert found.offloads and max(report.peak_memory) <= 3
    assert report.makespan < without.lower_bound
    with pytest.raises(tw.ScheduleError, match="need an offload_bandwidth"):
        simulate(found)


def test_offloads_that_gain_nothing_are_left_out():
    assert not search(4, 8, Costs(offload_bandwidth=100), memory=8).offloads
    assert not search(4, 8, Costs(offload_bandwidth=0.001), memory=2).offloads


@pytest.mark.parametrize(
    ("costs", "chunks", "least"),
    [
        (Costs(), 1, 1),
        (Costs(held=3), 2, 1),
        (Costs(activations=[0.1, 0.7], resident=0.2, buffers=0.1), 3, 1.3),
        (Costs(offload_bandwidth=1), 3, 1 / 3),
    ],
)
def test_a_cap_that_nothing_fits_names_the_least_that_would(costs, chunks, least):
    with pytest.raises(tw.ScheduleError, match="no schedule fits") as caught:
        search(2, 4, costs, least * 0.999, chunks)
    named = float(re.search(r"the least that would do is (\S+)", str(caught.value))[1])
    assert named == pytest.approx(least)
    assert max(simulate(search(2, 4, costs, named, chunks), costs).peak_memory) <= named


def test_sizes_may_be_text():
    costs = Costs(
        activations=["1MiB", 2**21], resident="1 GB", buffers="1k", offload_bandwidth="2MiB/s"
    )
    assert costs == Costs(
        activations=[2**20, 2**21], resident=1e9, buffers=1024, offload_bandwidth=2**21
    )
    costs = Costs().replace(activations="1MiB")
    assert search(4, 8, costs, "2MiB") == search(4, 8, costs, 2**21) != search(4, 8, costs)
    assert search(2, 4, costs, ["1MiB", 2**21]) == search(2, 4, costs, [2**20, 2**21])
    with pytest.raises(tw.ScheduleError, match='resident is "much"; give a whole number of bytes'):
        Costs(resident="much")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "ranks is 0"),
        ({"microbatches": 2**20}, "the limit is 1048576"),
        ({"chunks": 65}, "the limit for a search is 64"),
        ({"memory": -1}, "the least that would do is 1"),
        ({"memory": [1, 0.5]}, r"the least that would do is \(1, 1\)"),
        ({"memory": math.nan}, "memory is nan"),
        ({"memory": [4, 4, 4]}, "one for each rank"),
        ({"memory": "1GiB"}, "the costs do not count bytes"),
        ({"memory": "plenty"}, 'memory is "plenty"'),
        ({"objective": "speed"}, "'makespan' or 'span'"),
        ({"placement": [0, 2]}, r"placement\[1\] is 2"),
        ({"placement": [0, 0]}, "gives rank 1 no stage"),
        ({"placement": [0, 1], "chunks": 2}, "ranks x chunks is 4"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(tw.ScheduleError, match=message):
        search(**{"ranks": 2, "microbatches": 4} | options)
