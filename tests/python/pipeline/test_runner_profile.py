"""`pipeline.profile`. Times come from a clock that only the stages advance."""

import copy
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from pipeline.ranks import on_ranks
from pipeline.split_models import (
    Custom,
    close,
    language_model,
    language_pipeline,
    linear,
    perceptron,
    samples,
    sentences,
    token_loss,
)
from tilewright import pipeline

ROWS, WIDTH = 512, 16
TENSOR = ROWS * WIDTH * 8  # bytes


def test_each_pass_is_charged_its_own_time(monkeypatch):
    now = 0

    def spend(seconds):
        nonlocal now
        now += seconds

    def costly(self, x):
        spend(self.cost)
        x, weight = x.clone(), self.weight.clone()
        if x.requires_grad:
            x.register_hook(lambda _: spend(10 * self.cost))
        weight.register_hook(lambda _: spend(100 * self.cost))
        return x * weight

    monkeypatch.setattr(time, "perf_counter", lambda: now)
    stages = [Custom(costly, cost=cost, weight=linear().bias) for cost in (1, 2, 3)]
    x, y = samples(2)
    costs = pipeline.profile(stages, mse_loss, x, target=y, seconds=0)
    assert costs.per_stage and not dist.is_initialized()
    assert costs.forward == (1, 2, 3)
    assert costs.backward_input == (0, 20, 30)
    assert costs.backward_weight == (100, 200, 300)
    assert costs.backward == (100, 220, 330)


def layers(count):
    return nn.Sequential(*(part for _ in range(count) for part in (linear(WIDTH), nn.Tanh())))


def memory_of(middle, **options):
    x, y = samples(ROWS, WIDTH)
    stages = [layers(1), middle, layers(1)]
    return pipeline.profile(stages, mse_loss, x, target=y, seconds=0, **options)


def test_memory_between_the_gradient_passes():
    # The input and four outputs of tanh; then a gradient for each linear layer, and the input's.
    costs = memory_of(layers(4), in_bytes=True)
    assert costs.activations[1] == 5 * TENSOR
    assert 9 * TENSOR <= costs.held[1] * costs.activations[1] <= 11 * TENSOR
    assert costs.resident[1] == 2 * 4 * (WIDTH + 1) * WIDTH * 8

    relative = memory_of(layers(4))
    assert relative.activations[:2] == (0.2, 1) and relative.held == costs.held
    assert not any(torch.tensor(relative.resident).reshape(-1))
    assert memory_of(layers(4), ranks=1).activations[1] == pytest.approx(1 / 3)


def test_a_checkpointed_stage_holds_more_after_its_input_pass_than_before():
    middle = Custom(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=layers(6))
    costs = memory_of(middle, in_bytes=True)
    assert 2 * TENSOR <= costs.activations[1] < 3 * TENSOR
    assert costs.held[1] > 3
    whole, split = (
        pipeline.simulate(pipeline.build(name, 3, 6), costs).peak_memory[1]
        for name in ("1f1b", "zb-h1")
    )
    assert split - whole > 6 * TENSOR


def test_the_model_is_left_as_it_was():
    stages = [nn.Sequential(linear(), nn.BatchNorm1d(6).double(), nn.Dropout()) for _ in range(2)]
    x, y = samples(4)
    stages[0](x).sum().backward()
    model = nn.ModuleList(stages)

    def state():
        return model.state_dict(), [w.grad for w in model.parameters()], torch.get_rng_state()

    before = copy.deepcopy(state())
    with torch.no_grad():
        pipeline.profile(model, mse_loss, x, target=y, seconds=0)
    close(state(), before)


def test_python_state_weights_and_the_batch_are_left_as_they_were():
    def restless(self, x):
        self.calls += 1
        self.history["sizes"].append(len(x))
        self.table = torch.rand(self.calls, generator=self.generator)
        self.layer.bias.data.add_(random.random())
        self.new = True
        return self.layer(x.mul_(2))

    table, generator, head = torch.ones(1), torch.Generator(), linear()
    members = {"calls": 0, "history": {"sizes": []}, "generator": generator, "table": table}
    stage, (x, y) = Custom(restless, layer=linear(), **members), samples(4)

    def state():
        return stage.state_dict(), x, y, generator.get_state(), random.getstate()

    before = copy.deepcopy(state())
    pipeline.profile([stage], lambda o, y: mse_loss(head(o), y.add_(1)), x, target=y, seconds=0)
    close(state(), before)
    assert (stage.calls, stage.history) == (0, {"sizes": []}) and stage.table is table
    assert not hasattr(stage, "new") and head.weight.grad is None


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ([], {}, "no rank was given a module for stage 0"),
        ({0: linear(), 2: linear()}, {}, "for stage 1"),
        (perceptron(2), {"target": None}, "needs a loss and a target"),
        (perceptron(2), {"seconds": float("nan")}, "seconds must be"),
        (perceptron(2), {"ranks": 0}, "ranks must be positive"),
        (perceptron(2), {"mask": None}, "no stage takes the keyword 'mask'"),
    ],
)
def test_bad_arguments(stages, options, message):
    x, y = samples(2)
    with pytest.raises(tw.ArgumentError, match=message):
        pipeline.profile(stages, mse_loss, x, **{"target": y} | options)
    assert not dist.is_initialized()


@pytest.mark.parametrize("chunks", [1, 2])
@on_ranks(2)
def test_profile_search_and_train(chunks):
    tokens, keywords = sentences(2, 4)
    costs = pipeline.profile(language_model(2 * chunks), token_loss, tokens, seconds=0, **keywords)
    others = [None, None]
    dist.all_gather_object(others, costs)
    assert others == [costs, costs] and min(costs.forward + costs.transfer) > 0
    runner, unsplit = language_pipeline(pipeline.search(2, 4, costs, memory=4, chunks=chunks))
    tokens, keywords = sentences(8, 4)
    unsplit.check_step(runner, tokens, **keywords)


@on_ranks(2)
def test_ranks_measure_their_own_stages():
    x, y = samples(ROWS, WIDTH)
    own = {index: layers(index + 1) for index in ([0, 3], [1, 2])[dist.get_rank()]}
    costs = pipeline.profile(own, mse_loss, x, target=y, seconds=0, in_bytes=True)
    assert costs.activations[:3] == (TENSOR, 3 * TENSOR, 4 * TENSOR)
    assert [each > 0 for each in costs.transfer] == [True, False, True, True]
