"""The Runner keeps NCCL's rules, as far as a double over gloo can show."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss

from pipeline.nccl_double import posing_as_nccl
from pipeline.ranks import on_ranks
from pipeline.split_models import (
    close,
    language_pipeline,
    perceptron,
    plan_for,
    samples,
    sentences,
    with_unsplit,
)
from tilewright import pipeline
from tilewright.pipeline._runner import profiling, stage
from tilewright.pipeline._runner.communicator import Communicator


@on_ranks(4)
def test_all_ranks_make_the_first_call_although_two_share_a_weight():
    with posing_as_nccl():
        runner, unsplit = language_pipeline(plan_for("1f1b"))
        tokens, keywords = sentences(5, 3)
        unsplit.check_step(runner, tokens, **keywords)
    with posing_as_nccl():
        x, y = samples(2)
        pipeline.profile(perceptron(4), mse_loss, x, target=y, seconds=0)


@pytest.mark.parametrize("name", ["interleaved", "zb-v"])
@on_ranks(4)
def test_no_transfer_queues_behind_one_on_another_link(name):
    plan, (x, y) = plan_for(name, 5), samples(7)
    with posing_as_nccl() as record:
        runner, unsplit = with_unsplit(plan, perceptron(plan.stages))
        unsplit.check_step(runner, x, target=y)
        unsplit.check_step(runner, x, target=y)
        made = len(record.made)
        pipeline.Runner(plan, perceptron(plan.stages))
    assert len(record.queues) >= 2 and all(len(each) == 1 for each in record.queues.values())
    assert len(record.made) == made


@on_ranks(4)
def test_groups_are_made_only_where_every_process_takes_part():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    data_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    plan, (x, y) = pipeline.build("1f1b", 2, 3), samples(6)
    with posing_as_nccl() as record:
        if dist.get_rank() < 2:
            runner, unsplit = with_unsplit(plan, perceptron(2), group=group)
            unsplit.check_step(runner, x, target=y)
    assert not record.made
    torch.manual_seed(1)
    with posing_as_nccl() as record:
        runner, unsplit = with_unsplit(plan, perceptron(2), group=group, data_group=data_group)
        own = slice(dist.get_rank() // 2, None, 2)
        close(runner.step(x[own], target=y[own]), unsplit.step(x, target=y))
        unsplit.check(runner)
    assert [len(each) for each in record.queues.values()] == [1, 1]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the setting is newer")
@on_ranks(2)
def test_pytorch_s_own_setting_for_links_changes_nothing():
    from torch.distributed import config

    with config.patch(pipeline_per_edge_p2p=True):
        runner, unsplit = language_pipeline(plan_for("interleaved"))
        tokens, keywords = sentences(5, 3)
        unsplit.check_step(runner, tokens, **keywords)


@pytest.mark.parametrize(
    ("config", "weights", "chosen"),
    [
        ("cuda:nccl", "cuda", "cuda"),  # also what a group without a named back end reports
        ("cpu:gloo,cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "cpu", "cpu"),
    ],
)
def test_the_device_follows_the_back_ends_and_the_stages(monkeypatch, config, weights, chosen):
    for name, result in (("is_initialized", True), ("get_rank", 0), ("get_world_size", 1)):
        monkeypatch.setattr(dist, name, lambda *_, result=result: result)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: config)
    monkeypatch.setattr(
        Communicator, "set_device", lambda self, to: setattr(self, "device", torch.device(to))
    )
    monkeypatch.setattr(Communicator, "connect", lambda _: None)
    module = types.SimpleNamespace(
        parameters=lambda: [types.SimpleNamespace(device=torch.device(weights))],
        named_parameters=list,
    )
    comm = Communicator(None, None)
    stage.choose_device(comm, [types.SimpleNamespace(module=module)], None)
    assert comm.device.type == chosen and comm.is_gloo == (chosen == "cpu")


def test_profile_s_clock_does_not_wait_for_a_pending_receive(monkeypatch):
    """Synchronising a device waits for all its streams, among them NCCL's."""
    now, finish = 0, {"compute": 3, "receive": 50}

    def wait_for(*streams):
        nonlocal now
        now = max(now, *(finish[each] for each in streams))

    compute = types.SimpleNamespace(synchronize=lambda: wait_for("compute"))
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "synchronize", lambda _=None: wait_for(*finish))
        monkeypatch.setattr(module, "current_stream", lambda _=None: compute)
    monkeypatch.setattr(profiling.time, "perf_counter", lambda: now)
    assert profiling.now(torch.device("cuda", 0)) == 3
