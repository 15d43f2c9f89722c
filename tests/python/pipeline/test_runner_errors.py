"""Mistakes are refused on every rank, and failures do not leave ranks waiting."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import tilewright as tw
from pipeline.ranks import on_ranks
from pipeline.split_models import (
    Custom,
    language_pipeline,
    linear,
    perceptron,
    plan_for,
    samples,
    sentences,
    with_unsplit,
)
from tilewright import pipeline


def test_a_process_group_is_needed():
    with pytest.raises(tw.ArgumentError, match="torchrun"):
        pipeline.Runner(pipeline.build("1f1b", 1, 1), [linear()])


@on_ranks(2)
def test_one_rank_makes_the_runner_wrongly():
    plan, modules = plan_for("1f1b"), perceptron(2)
    alone, _ = dist.new_subgroups(1)
    wrapped = nn.parallel.DistributedDataParallel(linear(), process_group=alone)
    mistakes = {
        "on rank 1: schedule must come from pipeline.build": {"schedule": "1f1b"},
        "is for 3 ranks, but the group has 2": {"schedule": pipeline.build("1f1b", 3, 3)},
        "different schedules": {"schedule": plan_for("gpipe")},
        r"this rank runs \[1\], but it was given modules for \[0\]": {"stages": modules[1:]},
        r"has 2 stages, .* modules for \[0, 1, 2\]": {"stages": perceptron(3)},
        "stages must be a list .* not a Linear": {"stages": linear()},
        "stage 1 is a str": {"stages": {1: "head"}},
        "'1' names none": {"stages": {"1": linear()}},
        "weight of stage 1 is on meta": {"stages": {1: linear().to("meta")}},
        "wrapped in DistributedDataParallel.*data_group": {"stages": {1: wrapped}},
        "reduction must be": {"reduction": "none"},
        'so give reduction="sum"': {"loss": nn.MSELoss(reduction="sum")},
        "count weights means": {"reduction": "sum", "count": len},
        "costs is a dict": {"costs": {}},
        "on rank 1: forward is a list of 3": {"costs": pipeline.Costs([1, 2, 3])},
        "different schedules or costs": {"costs": pipeline.Costs(transfer=1)},
        "offloader is a str": {"offloader": "1GiB"},
        "each entry of tied": {"tied": ["0.weight"]},
        "tied names stage 2": {"tied": [{0: "0.weight", 2: "0.weight"}]},
        "stage 0 has no parameter 'w'": {"tied": [{0: "w", 1: "0.weight"}]},
        r"are tied, but .*\[6, 6\] and .*\[6\]": {"tied": [{0: "0.bias", 1: "0.weight"}]},
    }
    for message, mistake in mistakes.items():
        arguments = {"schedule": plan, "stages": modules, "loss": mse_loss}
        with pytest.raises(tw.Error, match=message):
            pipeline.Runner(**arguments | (mistake if dist.get_rank() == 1 else {}))


@on_ranks(2)
def test_replicas_must_run_the_same_stages():
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(tw.ArgumentError, match="must all run the same stages"):
        plan, modules = pipeline.build("1f1b", 1, 2), [linear(3 + dist.get_rank())]
        pipeline.Runner(plan, modules, group=alone, data_group=dist.group.WORLD)


@on_ranks(2)
def test_one_rank_steps_wrongly_and_training_goes_on():
    runner, unsplit = language_pipeline(plan_for("zb-h1"))
    tokens, keywords = sentences(5, 4)
    target, mask = keywords["target"], keywords["mask"]
    mistakes = {
        "on rank 1: step needs a target": {"target": None},
        "target must be a tensor": {"target": target.tolist()},
        r"inputs\[0\] has 5 rows on rank 0, but target has 4 on rank 1": {"target": target[:4]},
        "but target has 1 on rank 1": {"target": target[:1]},
        "but mask has 4 on rank 1": {"mask": mask.T},
        "loss_scale must be positive": {"loss_scale": float("nan")},
    }
    for message, mistake in mistakes.items():
        unsplit.check_step(runner, tokens, **keywords)
        with pytest.raises(tw.ArgumentError, match=message):
            runner.step(tokens, **keywords | (mistake if dist.get_rank() == 1 else {}))

    with pytest.raises(tw.ArgumentError, match="rank 1 was not given the keyword 'lengths'"):
        runner.step(tokens, **({"target": target} if dist.get_rank() else keywords))
    with pytest.raises(tw.ArgumentError, match="not step on rank 0, evaluate on rank 1"):
        (runner.evaluate if dist.get_rank() else runner.step)(tokens, **keywords)
    with pytest.raises(tw.ArgumentError, match="needs the inputs"):
        runner.step(target=target)
    with pytest.raises(tw.ArgumentError, match="the batch is empty"):
        runner.step(tokens[:0], target=target[:0])
    with pytest.raises(tw.ArgumentError, match="needs gradients enabled"), torch.no_grad():
        runner.step(tokens, **keywords)
    with pytest.raises(tw.ArgumentError, match="on rank 0: IndexError"):
        runner.step(tokens[:4] + 1000, target=target[:4])
    unsplit.check_step(runner, tokens, **keywords)

    runner.stages[dist.get_rank()].table.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(tw.ArgumentError, match=r"one is frozen .* and one trained"):
        runner.step(tokens, **keywords)


@on_ranks(2)
def test_what_the_model_cannot_do_is_refused():
    plan, (x, y) = plan_for("1f1b"), samples(3)
    with pytest.raises(tw.ArgumentError, match="no stage takes the keyword 'labels'"):
        pipeline.Runner(plan, perceptron(2), mse_loss).step(x, target=y, labels=y)
    with pytest.raises(tw.ArgumentError, match="a Runner that was given a loss"):
        pipeline.Runner(plan, perceptron(2)).step(x, target=y)
    with pytest.raises(tw.ArgumentError, match="count must be finite and not negative"):
        pipeline.Runner(plan, perceptron(2), mse_loss, count=lambda _: -1).step(x, target=y)
    with pytest.raises(tw.ArgumentError, match="stage 0 returned a dict"):
        pipeline.Runner(plan, [Custom(lambda _, x: {"x": x}), linear()]).predict(x)
    with pytest.raises(tw.ArgumentError, match="max_norm"):
        pipeline.Runner(plan, perceptron(2)).clip_grad_norm(-1)
    with pytest.raises(tw.ArgumentError, match="norm_type"):
        pipeline.Runner(plan, perceptron(2)).grad_norm(0)


@pytest.mark.parametrize("name", ["interleaved", "zb-v"])
@on_ranks(4)
def test_any_stage_may_refuse_a_new_shape_and_training_goes_on(name):
    def fail(*_):
        raise tw.ArgumentError("not this batch")

    plan = plan_for(name, 5)
    modules = perceptron(plan.stages)
    runner, unsplit = with_unsplit(plan, modules)
    for stage, module in enumerate(modules):
        x, y = samples(3 + stage)
        for call in (runner.step, runner.evaluate):
            message = f"on rank {plan.placement[stage]}: not this batch"
            with module.register_forward_hook(fail), pytest.raises(tw.Error, match=message):
                call(x, target=y)
        unsplit.check_step(runner, x, target=y)


@on_ranks(1)
def test_a_loss_must_be_one_number():
    runner = pipeline.Runner(plan_for("1f1b"), [linear()], torch.sub)
    x, y = samples(3)
    with pytest.raises(tw.ArgumentError, match=r"one number, not shape \(1, 6\)"):
        runner.step(x, target=y)


@on_ranks(2, breaks_group=True)
def test_shapes_that_depend_on_the_data():
    trim = Custom(lambda self, x: self.layer(x)[:, : int(x[0, 0])], layer=linear())
    runner = pipeline.Runner(plan_for("1f1b", 2), [trim, nn.Identity()], lambda y, _: y.sum())
    x = torch.tensor([[2.0] * 6, [3.0] * 6], dtype=torch.float64)
    kind, message = [(tw.ArgumentError, "must not depend on the data"), (RuntimeError, None)][
        dist.get_rank()
    ]
    with pytest.raises(kind, match=message):
        runner.step(x, target=x)


def fail_in_the_second_step(failure):
    """The ranks stay alive afterwards, so none is released by another's exit."""
    modules = perceptron(4)
    runner, unsplit = with_unsplit(plan_for("1f1b", 6), modules)
    x, y = samples(6)
    unsplit.check_step(runner, x, target=y)
    calls = iter([lambda: None, lambda: None, failure])
    modules[2].register_forward_hook(lambda *_: next(calls)())
    with pytest.raises(MemoryError if dist.get_rank() == 2 else RuntimeError):
        runner.step(x, target=y)
    with pytest.raises(RuntimeError, match="an earlier call failed"):
        runner.step(x, target=y)


@on_ranks(4, breaks_group=True)
def test_an_error_in_a_stage_reaches_all_ranks():
    def run_out_of_memory():
        raise MemoryError

    fail_in_the_second_step(run_out_of_memory)


@on_ranks(4, breaks_group=True, victim=2)
def test_a_killed_rank_makes_the_others_fail():
    fail_in_the_second_step(lambda: os.kill(os.getpid(), signal.SIGKILL))
