"""An Offloader changes no gradient, and fetches activations back in the schedule's order."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tilewright as tw
from pipeline.ranks import on_ranks
from pipeline.split_models import linear, plan_for, samples, with_unsplit
from tilewright import pipeline
from tilewright.offload import Offloader

ROWS, WIDTH, MICROBATCHES, LAYERS = 64, 16, 6, 4
TENSOR = ROWS * WIDTH * 8  # bytes


def train(plan, budget, recompute=False):
    """Returns the report of each of two steps."""
    stages = [
        nn.Sequential(*(part for _ in range(LAYERS) for part in (nn.Tanh(), linear(WIDTH))))
        for _ in range(plan.stages)
    ]
    offloader = Offloader(budget, min_bytes=TENSOR, recompute=recompute)
    runner, unsplit = with_unsplit(plan, stages, offloader=offloader)
    reports = []
    for _ in range(2):
        x, y = samples(ROWS * MICROBATCHES, WIDTH)
        unsplit.check_step(runner, x, target=y)
        reports.append(offloader.report())
    runner.evaluate(x, target=y)
    return reports


@pytest.mark.parametrize("name", ["gpipe", "zb-h2", "zb-v", "first in, first out"])
@on_ranks(2)
def test_reloads_are_ahead_of_their_use_from_the_first_step(name):
    if name in pipeline.NAMES:
        plan = plan_for(name, MICROBATCHES)
    else:
        order = [f"{kind}{index}" for kind in "FB" for index in range(MICROBATCHES)]
        plan = pipeline.Schedule([[f"{stage}{each}" for each in order] for stage in range(2)])
    budget = 10 * TENSOR
    for report in train(plan, budget):
        assert report.peak_resident <= budget
        if dist.get_rank() == 0:
            assert report.prefetched > 0 and report.misses == 0


@on_ranks(2)
def test_planned_offloads_leave_whatever_the_budget():
    costs = pipeline.Costs(transfer=3.0, offload_bandwidth=4.0)
    plan = pipeline.search(2, MICROBATCHES, costs, memory=2)
    planned = sum(action.kind == "OFFLOAD" for action in plan.program(dist.get_rank()))
    assert plan.offloads
    for report in train(plan, "1GiB"):
        assert report.bytes_written == report.bytes_read == planned * LAYERS * TENSOR
        assert report.misses == 0
    with pytest.raises(tw.ScheduleError, match="needs an offloader"):
        pipeline.Runner(plan, [linear(), linear()])


@on_ranks(1)
def test_a_rank_waits_for_an_offload_where_its_schedule_does():
    """The reload follows at once, so without the wait it would overtake the writes."""
    plan = pipeline.Schedule([["0F0", "0OFFLOAD0", "0WAIT_OFFLOAD0", "0RELOAD0", "0B0"]])
    offloader, x = Offloader("1GiB"), torch.randn(1 << 12, 1 << 10, requires_grad=True)
    stage = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool1d(1))
    runner = pipeline.Runner(plan, [stage], lambda y, _: y.mean(), offloader=offloader)
    runner.step(x, target=x)
    assert offloader.report().bytes_read == x.nbytes


@on_ranks(2)
def test_recomputation_changes_no_gradient_of_a_split_backward():
    for report in train(plan_for("zb-h2", MICROBATCHES), 10 * TENSOR, recompute=True):
        assert report.peak_resident <= report.budget
