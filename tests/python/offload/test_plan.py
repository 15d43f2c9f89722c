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
