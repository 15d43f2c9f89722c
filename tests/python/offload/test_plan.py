"""The planner."""

import json
import math
import xml.etree.ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.offload import Activation, plan

MB, MS = 10**6, 1e-3


def stack(count, forward=10 * MS, backward=20 * MS):
    """Layers that each save a megabyte."""
    turn = count * forward
    needs = [turn + (count - 1 - layer) * backward for layer in range(count)]
    return [
        Activation(MB, layer * forward, need, idle=(layer + 1) * forward, freed=need + backward)
        for layer, need in enumerate(needs)
    ]


def test_backward_waits_for_the_transfer_less_the_lead():
    cases = enumerate([(8, 3), (8, 10), (16, 12)], 1)
    activations = [Activation(ms * MB, 0, need, lead=lead * MS) for need, (ms, lead) in cases]
    result = plan(activations, budget="1GB", bandwidth="1GB/s")
    assert [each.wait / MS for each in result.decisions] == pytest.approx([5, 0, 4])
    assert [each.reload for each in result.decisions] == pytest.approx([0.997, 1.990, 2.988])
    assert (result.forward_wait, result.backward_wait) == pytest.approx((0, 9 * MS))
    assert result.seconds == pytest.approx(3.009)


def test_reloads_queue_behind_each_other():
    activations = [Activation(8 * MB, 0, 1, lead=10 * MS), Activation(8 * MB, 0, 1, lead=9 * MS)]
    assert plan(activations, budget="1GB", bandwidth=1e9).backward_wait == pytest.approx(6 * MS)


def test_only_the_excess_moves_and_the_last_needed_moves_first():
    result = plan(stack(10), budget=4 * MB, bandwidth="1GB/s")
    assert [each.moved for each in result.decisions] == [True] * 6 + [False] * 4
    assert (result.peak_resident, result.bytes_moved) == (4 * MB, 6 * MB)
    assert result.seconds == pytest.approx(300 * MS)
    assert plan(stack(10), budget=10 * MB, bandwidth=1).bytes_moved == 0


def test_without_a_budget_nothing_overlaps():
    result = plan(stack(10), budget=0, bandwidth="1GB/s", read_bandwidth="500MB/s")
    assert (result.forward_wait, result.backward_wait) == pytest.approx((9 * MS, 18 * MS))
    assert result.peak_resident == MB


def test_a_slow_disk_sets_the_pace():
    result = plan(stack(10), budget=4 * MB, bandwidth="10MB/s")
    assert result.forward_wait == pytest.approx((10 + 6 * 100 - 90) * MS)


def test_an_activation_that_is_never_needed_is_not_reloaded():
    result = plan([Activation(MB, 0, math.inf), Activation(MB, 1, 2)], budget=MB, bandwidth=1e9)
    assert [(each.moved, each.reload) for each in result.decisions] == [
        (True, math.inf),
        (False, math.inf),
    ]


@st.composite
def activations(draw):
    saved, idle, needed, freed = sorted(draw(st.tuples(*[st.integers(0, 12)] * 4)))
    lead = draw(st.none() | st.integers(0, 12))
    needed = draw(st.sampled_from([needed, needed, math.inf]))
    return Activation(draw(st.integers(0, 9)), saved, needed, idle=idle, freed=freed, lead=lead)


@settings(max_examples=300)
@given(st.lists(activations(), max_size=8), st.integers(0, 30), st.sampled_from([0.5, 4, 100]))
def test_only_what_compute_is_using_exceeds_the_budget(activations, budget, bandwidth):
    def in_use(time):
        busy = (a for a in activations if a.saved <= time <= a.idle or a.needed <= time <= a.freed)
        return sum(a.bytes for a in busy)

    result = plan(activations, budget=budget, bandwidth=bandwidth)
    assert result.peak_resident <= max(budget, *map(in_use, range(13)))
    span = max((a.freed for a in activations), default=0)
    span -= min((a.saved for a in activations), default=0)
    assert result.seconds == pytest.approx(span + result.forward_wait + result.backward_wait)


def test_pictures():
    result = plan(stack(4), budget=2 * MB, bandwidth="200MB/s")
    assert "Move 2 of 4 activations" in repr(result)
    assert "compute" in result.timeline()
    xml.etree.ElementTree.fromstring(result.svg())
    assert "read 0" in {event["name"] for event in json.loads(result.trace())["traceEvents"]}


@pytest.mark.parametrize(
    ("activation", "options", "problem"),
    [
        (Activation(-1, 0, 1), {}, "activation 0: bytes is -1"),
        (Activation(1 << 62, 0, 1), {}, "hold more than"),
        (Activation(1, math.nan, 1), {}, "saved is nan"),
        (Activation(1, 2, 1), {}, "needed is 1, but saved is 2"),
        (Activation(1, 0, 1, idle=2), {}, "idle is 2"),
        (Activation(1, 0, 0.3, idle=0.1 + 0.2), {}, "idle is 0.30000000000000004"),
        (Activation(1, 0, math.inf, idle=math.inf), {}, "idle is inf"),
        (Activation(1, 0, 1, freed=0.5), {}, "freed is 0.5"),
        (Activation(1, 0, 1, lead=-1), {}, "lead is -1"),
        ((1, 0, 1), {}, "not an offload.Activation"),
        (Activation(1, 0, 1), {"bandwidth": 0}, "bandwidth is 0"),
        (Activation(1, 0, 1), {"bandwidth": None}, "bandwidth is None"),
        (Activation(1, 0, 1), {"read_bandwidth": "fast"}, "read_bandwidth is"),
        (Activation(1, 0, 1), {"budget": -1}, "budget is"),
    ],
)
def test_invalid_input_is_refused(activation, options, problem):
    with pytest.raises(tw.ArgumentError, match=problem):
        plan([activation], **{"budget": 0, "bandwidth": 1} | options)


def test_an_activation_takes_its_size_as_text():
    assert Activation("1.5MiB", 0, 1).bytes == 3 << 19


def blocks(count, cheap=1 * MS, costly=8 * MS):
    """In each, a costly activation is made from the block before, and two cheap ones follow."""
    activations = []
    for index, plain in enumerate(stack(3 * count)):
        times = {"idle": plain.idle, "freed": plain.freed}
        recipe = {"recompute": cheap if index % 3 else costly, "sources": [index - 1]}
        activations.append(
            Activation(MB, plain.saved, plain.needed, **times, **(recipe if index else {}))
        )
    return activations


def test_a_fast_disk_recomputes_nothing():
    result = plan(blocks(8), budget=6 * MB, bandwidth="1GB/s")
    assert (result.bytes_recomputed, result.bytes_moved) == (0, 18 * MB)


def test_without_a_disk_the_cheap_activations_are_recomputed():
    result = plan(blocks(8), budget=12 * MB, bandwidth=1)
    recomputed = [index for index, each in enumerate(result.decisions) if each.recomputed]
    assert all(index % 3 for index in recomputed) and 12 <= len(recomputed) <= 14
    assert (result.bytes_moved, result.bytes_recomputed) == (0, len(recomputed) * MB)
    assert result.recompute_seconds == pytest.approx(len(recomputed) * MS)
    assert result.seconds == pytest.approx(24 * 30 * MS + result.recompute_seconds)
    assert result.peak_resident <= 12 * MB
    assert f"recompute {len(recomputed)}" in repr(result)


def test_a_slow_disk_and_recomputation_share_the_work():
    activations = blocks(16)
    result = plan(activations, budget=10 * MB, bandwidth="25MB/s")
    assert result.bytes_moved > 0 and result.bytes_recomputed > 0
    assert (
        result.seconds
        < 1.05 * 48 * 30 * MS
        < plan(stack(48), budget=10 * MB, bandwidth="25MB/s").seconds
    )


def test_a_source_returns_before_what_is_made_from_it():
    source = Activation(MB, 0, 9, idle=1, lead=0)
    made = Activation(MB, 1, 5, idle=2, recompute=0.25, sources=[0], workspace="3MB")
    result = plan(
        [source, made, Activation(5 * MB, 2, 4, idle=4)], budget=5 * MB, bandwidth="1MB/s"
    )
    first, second, _ = result.decisions
    assert (first.moved, first.needed, first.wait, second.recomputed) == (True, 5, 1, True)
    assert (result.seconds, result.peak_resident) == (10.25, 5 * MB)


@settings(max_examples=60)
@given(st.data())
def test_recomputation_never_makes_a_plan_slower_or_larger(data):
    count = data.draw(st.integers(2, 14))
    plain = [
        Activation(
            data.draw(st.integers(1, 4)) * MB,
            each.saved,
            each.needed,
            idle=each.idle,
            freed=each.freed,
        )
        for each in stack(count)
    ]
    recipes = [
        Activation(
            each.bytes,
            each.saved,
            each.needed,
            idle=each.idle,
            freed=each.freed,
            recompute=data.draw(st.sampled_from([None, 0, MS, 50 * MS])),
            sources=data.draw(st.lists(st.integers(0, index - 1), max_size=2)) if index else [],
            workspace=data.draw(st.integers(0, 2)) * MB,
        )
        for index, each in enumerate(plain)
    ]
    limits = {
        "budget": data.draw(st.integers(0, 20)) * MB,
        "bandwidth": data.draw(st.sampled_from([1e6, 1e8])),
    }
    without, result = plan(plain, **limits), plan(recipes, **limits)
    assert result.seconds <= without.seconds * 1.002
    assert result.peak_resident <= max(without.peak_resident, limits["budget"])
    assert not any(each.moved and each.recomputed for each in result.decisions)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"recompute": -1}, "recompute is -1"),
        ({"recompute": math.nan}, "recompute is nan"),
        ({"sources": [2]}, "source 2 is not the index"),
        ({"sources": [0]}, "sources form a cycle"),
        ({"sources": [1]}, "needed before its source 1 is saved"),
        ({"workspace": -1}, "workspace is -1"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, message):
    with pytest.raises(tw.ArgumentError, match=f"activation 0: .*{message}"):
        plan([Activation(1, 0, 1, **recipe), Activation(1, 2, 3)], budget=0, bandwidth=1)
