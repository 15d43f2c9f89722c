"""The Runner and `profile` on real GPUs: one, and two joined by NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from pipeline.ranks import on_ranks
from pipeline.split_models import (
    Custom,
    language_model,
    perceptron,
    plan_for,
    samples,
    sentences,
    token_loss,
    with_unsplit,
)
from tilewright import pipeline
from tilewright.offload import Offloader

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

DEVICE = "cuda"
CYCLES = 40_000_000  # about 20 ms


def check_language_model(name, **options):
    """Tied weights, a mean over tokens, an uneven batch, a new length, and accumulation."""
    plan = plan_for(name, 4)
    modules = nn.ModuleList(language_model(plan.stages)).to(DEVICE)
    runner, unsplit = with_unsplit(plan, modules, token_loss, **options)
    for length in (5, 5, 3):
        tokens, keywords = sentences(9, length)
        keywords = {key: value.to(DEVICE) for key, value in keywords.items()}
        unsplit.check_step(runner, tokens.to(DEVICE), **keywords)


def check_overflow():
    plan = plan_for("zb-v")
    modules = nn.ModuleList(perceptron(plan.stages)).to(DEVICE, torch.float32)
    x, y = (each.to(DEVICE, torch.float32) for each in samples(6))
    runner, scaler = pipeline.Runner(plan, modules, mse_loss), torch.amp.GradScaler(DEVICE, 256.0)
    optimiser = torch.optim.SGD(runner.parameters(), lr=0.1)
    for factor in (torch.inf, 1.0):
        optimiser.zero_grad()
        scale = float(scaler.scale(torch.ones((), device=DEVICE)))
        hook = modules[0][0].weight.register_hook(lambda gradient, by=factor: gradient * by)
        with hook, torch.autocast(DEVICE, torch.float16):
            runner.step(x, target=y, loss_scale=scale)
        scaler.step(optimiser)
        scaler.update()
    assert scaler.get_scale() == 128


def profile_with_a_slow_first_stage():
    def slow(self, x):
        torch.cuda._sleep(CYCLES)
        return self.body(x)

    first, last = perceptron(2)
    stages = nn.ModuleList([Custom(slow, body=first), last]).to(DEVICE)
    x, y = (each.to(DEVICE) for each in samples(512))
    costs = pipeline.profile(stages, mse_loss, x, target=y, seconds=0, in_bytes=True)
    assert min(costs.activations) >= x.nbytes and min(costs.forward) > 0
    assert all(weight.grad is None for weight in stages.parameters())
    return costs


@pytest.mark.parametrize("name", ["interleaved", "zb-v"])
@on_ranks(1, backend="nccl")
def test_one_gpu(name):
    check_language_model(name)
    check_language_model(name, offloader=Offloader(0, min_bytes=1))


@on_ranks(1, backend=None)
def test_a_group_with_the_default_back_end():
    check_language_model("zb-v")


@on_ranks(1, backend="nccl")
def test_an_overflow_on_one_gpu():
    check_overflow()


def test_profile_on_one_gpu():
    assert not dist.is_initialized()
    assert not any(profile_with_a_slow_first_stage().transfer)


@two_gpus
@pytest.mark.parametrize("name", pipeline.NAMES)
@on_ranks(2, backend="nccl")
def test_two_gpus(name):
    check_language_model(name)


@two_gpus
@on_ranks(2, backend="cpu:gloo,cuda:nccl")
def test_a_mixed_group():
    check_language_model("zb-v")


@two_gpus
@on_ranks(2, backend="nccl")
def test_an_overflow_on_one_of_two_gpus():
    check_overflow()


@two_gpus
@on_ranks(2, backend="nccl")
def test_profile_does_not_charge_a_stage_for_waiting():
    """The second stage works for microseconds, and waits a hundred times as long for the first."""
    costs = profile_with_a_slow_first_stage()
    assert costs.forward[1] < costs.forward[0] / 2 and min(costs.transfer) > 0
