"""The named schedules, and the simulator, against formulas, published figures and the oracle."""

import json
import math
import pickle
import random
import re
from xml.etree import ElementTree

import pytest

import tilewright as tw
from pipeline.published_rows import ROWS
from pipeline.schedule_oracle import programs_of, random_costs, runs_with_blocking_transfers, verify
from tilewright import pipeline
from tilewright.pipeline import Costs, build, simulate

UNIT_CHUNKS = Costs(2, 2, 2)  # with two chunks a rank, every pass takes 1


def slots(report, rank):
    """Counting microbatches from 1, as papers do."""
    cells = ["."] * int(report.makespan)
    for action, start, _ in report.times(rank):
        cells[int(start)] = f"{action.kind}{action.microbatch + 1}"
    return " ".join(cells)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_gpipe_and_1f1b_follow_their_formulas(ranks):
    for m in (1, 2, 4, 8, 16):
        gpipe, alternating = (simulate(build(name, ranks, m)) for name in ("gpipe", "1f1b"))
        assert gpipe.makespan == alternating.makespan == 2 * (m + ranks - 1)
        assert gpipe.bubble == pytest.approx((ranks - 1) / (m + ranks - 1))
        assert gpipe.peak_memory == [m] * ranks
        assert alternating.peak_memory == [min(ranks - rank, m) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("name", "first", "second", "peaks"),
    [
        ("gpipe", "F1 F2 F3 F4 . . B4 B3 B2 B1", ". F1 F2 F3 F4 B4 B3 B2 B1 .", [4, 4]),
        ("1f1b", "F1 F2 . B1 F3 B2 F4 B3 . B4", ". F1 B1 F2 B2 F3 B3 F4 B4 .", [2, 1]),
    ],
)
def test_two_ranks_and_four_microbatches(name, first, second, peaks):
    report = simulate(build(name, 2, 4))
    assert (slots(report, 0), slots(report, 1), report.peak_memory) == (first, second, peaks)
    assert (report.spans, report.busy, report.span) == ([10, 8], [8, 8], 10)


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_the_published_bubble_rates(row):
    for name, rate in (("1f1b", row.one_f_one_b), ("zb-h1", row.zb_h1), ("zb-h2", row.zb_h2)):
        report = simulate(build(name, row.ranks, row.microbatches), row.costs())
        assert round(report.span_bubble, 4) == rate


def test_the_span_is_not_the_makespan():
    report = simulate(build("zb-h2", 16, 48), ROWS[4].costs())
    assert (round(report.span_bubble, 4), round(report.bubble, 4)) == (0.0672, 0.1065)


def test_zb_v_has_the_rates_of_pytorch_s_order():
    reports = [simulate(build("zb-v", r.ranks, r.microbatches), r.costs()) for r in ROWS[8::2]]
    assert [round(report.span_bubble, 4) for report in reports] == [0.0712, 0.0623, 0.0582]


@pytest.mark.parametrize("p", [2, 3, 8])
def test_idle_time_and_memory_follow_the_papers(p):
    m, costs = 4 * p, Costs(5, 4, 2, held=0.25)

    def figures(name, costs, **options):
        report = simulate(build(name, p, m, **options), costs)
        return pytest.approx([report.span - report.busy[0], *report.peak_memory])

    assert figures("zb-h1", costs) == [(p - 1) * 7, *(p - r + r / 4 for r in range(p))]
    assert figures("zb-h2", costs) == [(p - 1) * 5, *(2 * (p - r) - 1 + r / 2 for r in range(p))]
    for v in (2, 3):
        peaks = ((v * p + p - 1 - 2 * r) / v for r in range(p))
        assert figures("interleaved", costs, chunks=v) == [(p - 1) * 11 / v, *peaks]
    assert figures("zb-v", UNIT_CHUNKS) == [0, *[p] * p]
    assert simulate(build("dualpipe-v", p, m)).peak_memory == [p + 0.5] * p


@pytest.mark.parametrize(
    ("p", "v_min", "v_half"), [(4, 11, 5), (6, 17, 11), (8, 27, 17), (12, 41, 29)]
)
def test_v_min_and_v_half_are_as_good_as_their_authors(p, v_min, v_half):
    for name, idle, peak in (("v-min", v_min, (p + 2) / 3), ("v-half", v_half, (p + 1) / 2)):
        report = simulate(build(name, p, 3 * p), UNIT_CHUNKS)
        assert report.makespan - report.busy[0] <= idle
        assert max(report.peak_memory) == math.ceil(peak)


@pytest.mark.parametrize("name", pipeline.NAMES)
def test_any_counts_and_costs(name):
    generator = random.Random(name)
    for ranks in range(1, 8):
        for microbatches in {1, 2, 3, ranks, ranks + 1, 2 * ranks - 1, 2 * ranks + 3}:
            chunks = generator.randint(1, 4) if name == "interleaved" else None
            schedule = build(name, ranks, microbatches, chunks=chunks)
            assert (schedule.ranks, schedule.microbatches) == (ranks, microbatches)
            verify(schedule, random_costs(generator, ranks))
            assert runs_with_blocking_transfers(programs_of(schedule, training=False))


def test_costs_for_each_stage():
    costs = Costs([1, 2, 3, 4], transfer=[10, 20, 30, 40], activations=[1, 2, 4, 8], per_stage=True)
    report = verify(build("zb-v", 2, 1), costs)
    assert report.peak_memory == [9, 6]
    assert report.makespan == (1 + 2 + 3 + 4) + (10 + 30) + 6 * 0.25 + (40 + 20)


def test_resident_memory_and_buffers_add_to_the_peak():
    report = simulate(build("1f1b", 2, 4), Costs(activations=100, resident=[10, 20], buffers=1))
    assert report.peak_memory == [214, 124]


def test_a_step_that_takes_no_time():
    schedule, free = build("zb-v", 3, 4), Costs(0, 0, 0)
    report = verify(schedule, free)
    assert (report.makespan, report.bubble, report.span_bubble) == (0, 0, 0)
    assert "nan" not in report.timeline() + report.svg() + report.trace()


def test_the_critical_path_has_no_slack():
    report = simulate(build("zb-h2", 4, 9), Costs([1, 3, 2, 1], 0.7, 0.9))
    times = {action: span for rank in range(4) for action, *span in report.times(rank)}
    starts, finishes = zip(*(times[action] for action in report.critical_path), strict=True)
    assert (*starts, report.makespan) == (0, *finishes)


def test_the_pictures():
    report = simulate(build("1f1b", 2, 4))
    assert report.timeline(60).splitlines()[1:3] == [
        "rank 0  F0==F1==....B0==F2==B1==F3==B2==....B3==   80% busy",
        "rank 1  ....F0==B0==F1==B1==F2==B2==F3==B3==....   80% busy",
    ]
    texts = {element.text for element in ElementTree.fromstring(report.svg()).iter()}
    assert {"B3: 9 to 10", "rank 0 memory", "peak 2", "peak 1"} <= texts
    events = json.loads(report.trace(microseconds_per_unit=10))["traceEvents"]
    passes = [event for event in events if event["ph"] == "X"]
    assert len(passes) == 16 and max(each["ts"] + each["dur"] for each in passes) == 100


def test_a_timeline_wraps_if_that_makes_it_legible():
    lines = simulate(build("zb-v", 4, 8)).timeline(80).splitlines()
    row = "".join(line.split()[2] for line in lines if line.startswith("rank 1"))
    shown = [label.upper() for label in re.findall(r"[A-Za-z]\d?", row)]
    assert shown == [f"{each.kind}{each.microbatch}" for each in build("zb-v", 4, 8).actions(1)]
    assert max(map(len, lines[:-2])) <= 80
    assert simulate(build("zb-v", 4, 64)).timeline(80).count("rank 1") == 1


def test_names_may_be_spelt_as_in_papers():
    assert build("ZBH1", 2, 4) == build("zb_h1", 2, 4) == build("zb-h1", 2, 4)
    assert build("DualPipeV", 2, 4).name == "dualpipe-v"


def test_values_can_be_pickled_and_hashed():
    found, costs = pipeline.search(2, 4), Costs([1, 2], backward=3)
    for value in (found, build("dualpipe-v", 2, 5), costs, pipeline.Action("1RECV_F3")):
        copy = pickle.loads(pickle.dumps(value))
        assert (copy, hash(copy), repr(copy)) == (value, hash(value), repr(value))
    assert pickle.loads(pickle.dumps(found)).lower_bound == found.lower_bound
    assert Costs(**json.loads(json.dumps(costs.to_dict()))) == costs != costs.replace(held=0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build("pipedream", 2, 4), "no schedule named .pipedream.; the names are gpipe"),
        (lambda: build("1f1b", 0, 4), "ranks is 0; it must be at least 1"),
        (lambda: build("1f1b", 2, -4), "microbatches is -4"),
        (lambda: build("1f1b", 2.0, 4), "ranks is 2.0; it must be a whole number"),
        (lambda: build("1f1b", True, 4), "ranks is True"),
        (lambda: build("1f1b", 2, 10**30), "microbatches is 1000000000000000"),
        (lambda: build("1f1b", 4097, 1), "ranks is 4097; the limit is 4096"),
        (lambda: build("zb-v", 4096, 4096), "stages x microbatches .* the limit is 8388608"),
        (lambda: build("interleaved", 2, 4, chunks=0), "chunks is 0"),
        (lambda: build("interleaved", 4096, 1, chunks=9), "the limit is 32768"),
        (lambda: build("zb-v", 2, 4, chunks=3), "zb-v always has 2"),
        (lambda: build("1f1b", 2, 4).actions(2), "has ranks 0 to 1"),
        (lambda: build("1f1b", 2, 4).program(-1), "has ranks 0 to 1"),
        (lambda: simulate(build("1f1b", 2, 4)).times(2), "has ranks 0 to 1"),
        (lambda: Costs(forward=-1), "forward is -1"),
        (lambda: Costs(transfer=[0, math.nan]), r"transfer\[1\] is nan"),
        (lambda: Costs(backward=math.inf), "backward is inf"),
        (lambda: Costs(held=[]), "held is empty"),
        (lambda: Costs(offload_bandwidth=0), "must be above 0"),
        (lambda: simulate(build("1f1b", 2, 4), Costs([1, 2, 3])), "or 2: one for each rank"),
        (lambda: simulate(build("zb-v", 2, 4), Costs([1, 2], per_stage=True)), "or 4: .* stage"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(tw.ScheduleError, match=message):
        call()
