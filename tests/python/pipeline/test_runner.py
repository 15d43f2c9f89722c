"""Training on real processes gives the unsplit model's losses and gradients."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from pipeline.ranks import on_ranks
from pipeline.split_models import (
    PADDING,
    WHOLE_AND_SPLIT,
    Custom,
    Unsplit,
    close,
    language_model,
    language_pipeline,
    linear,
    perceptron,
    plan_for,
    samples,
    sentences,
    token_count,
    token_loss,
    with_unsplit,
)
from tilewright import pipeline

every_schedule = pytest.mark.parametrize("name", pipeline.NAMES)
some_schedules = pytest.mark.parametrize("name", WHOLE_AND_SPLIT)


def check_language_model(plan, **options):
    """Tied weights, token counts, masks, an uneven batch, a new length, and accumulation."""
    runner, unsplit = language_pipeline(plan, **options)
    for length in (5, 3):
        tokens, keywords = sentences(2 * plan.microbatches + 1, length)
        unsplit.check_step(runner, tokens, **keywords)


@every_schedule
@on_ranks(2)
def test_every_schedule_on_two_ranks(name):
    for microbatches in (1, 2, 5):
        check_language_model(plan_for(name, microbatches))


@every_schedule
@on_ranks(4)
def test_every_schedule_on_four_ranks(name):
    for microbatches in (3, 9):
        check_language_model(plan_for(name, microbatches))


@pytest.mark.parametrize("chunks", [1, 2, 3])
@on_ranks(4)
def test_searched_schedules(chunks):
    costs = pipeline.Costs([1, 2, 1, 3], 1.0, 0.7, transfer=0.2, backward=1.5)
    check_language_model(pipeline.search(4, 5, costs, memory=4, chunks=chunks), costs=costs)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(["0F0 0F1 0B0 0B1", "1F1 1F0 1B1 1B0"], id="losses out of order"),
        pytest.param(["0F1 0F0 0I0 0B1 0W0", "1F0 1B0 1F1 1I1 1W1"], id="B beside I and W"),
        pytest.param(["2F0 2B0", "0F0 1F0 3F0 3B0 1B0 0B0"], id="three stages and one"),
        pytest.param(
            [
                "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B1 0RECV_B0 0B0 0B1",
                "1RECV_F0 1RECV_F1 1F1 1F0 1B1 1SEND_B1 1B0 1SEND_B0",
            ],
            id="own transfers, and no REDUCE_GRAD",
        ),
    ],
)
@on_ranks(2)
def test_schedules_written_by_hand(rows):
    check_language_model(pipeline.Schedule([row.split() for row in rows]))


@on_ranks(1)
def test_one_rank():
    for name in ("interleaved", "zb-v"):
        check_language_model(plan_for(name))


@some_schedules
@on_ranks(2)
def test_training_with_an_optimiser_and_clipping(name):
    runner, unsplit = language_pipeline(plan_for(name))
    ours = torch.optim.SGD(runner.parameters(), lr=0.1, momentum=0.9)
    theirs = torch.optim.SGD(unsplit.model.parameters(), lr=0.1, momentum=0.9)
    for step, (limit, order) in enumerate([(0.1, 2), (1e9, 1), (0.01, math.inf)]):
        for rows in (4, 7):
            tokens, keywords = sentences(rows, 3 + step)
            unsplit.check_step(runner, tokens, loss_scale=0.5, **keywords)
        norm = nn.utils.clip_grad_norm_(unsplit.model.parameters(), limit, order)
        close(runner.grad_norm(order), norm)
        close(runner.clip_grad_norm(limit, order), norm)
        unsplit.check(runner)
        for optimiser in (ours, theirs):
            optimiser.step()
            optimiser.zero_grad(set_to_none=bool(step))


@pytest.mark.parametrize("rows", [1, 2, 3, 8])
@on_ranks(2)
def test_any_number_of_rows(rows):
    for name in WHOLE_AND_SPLIT:
        plan = plan_for(name, 3)
        runner, unsplit = with_unsplit(plan, perceptron(plan.stages))
        x, y = samples(rows)
        unsplit.check_step(runner, x, target=y)


@on_ranks(4)
def test_ranks_pass_only_what_they_use():
    modules, rank = perceptron(4), dist.get_rank()
    unsplit, (x, y) = Unsplit(modules), samples(7)
    runner = pipeline.Runner(plan_for("1f1b"), {rank: modules[rank]}, functional.mse_loss)
    loss = runner.step(*[x][rank:], target=y if rank == 3 else None)
    close(loss, unsplit.step(x, target=y))
    unsplit.check(runner)


@some_schedules
@on_ranks(4)
def test_declared_ties_among_three_stages(name):
    plan = plan_for(name)
    modules = perceptron(plan.stages)
    own = {index: copy.deepcopy(modules[index]) for index in plan.stages_of(dist.get_rank())}
    modules[2][0].weight = modules[-1][2].weight = modules[0][0].weight
    unsplit = Unsplit(modules)
    tied = [{0: "0.weight", -1: "2.weight"}, {-1: "2.weight", 2: "0.weight"}]
    runner = pipeline.Runner(plan, own, functional.mse_loss, tied=tied)
    for rows in (5, 6):
        x, y = samples(rows)
        unsplit.check_step(runner, x, target=y)
    close(runner.grad_norm(), nn.utils.clip_grad_norm_(unsplit.model.parameters(), 1e9))


@some_schedules
@on_ranks(2)
def test_a_microbatch_with_no_tokens(name):
    runner, unsplit = language_pipeline(plan_for(name))
    tokens, keywords = sentences(6, 4)
    keywords["target"][2:4] = PADDING
    unsplit.check_step(runner, tokens, **keywords)
    keywords["target"][:] = PADDING
    assert runner.step(tokens, **keywords) == 0
    unsplit.check(runner)


@on_ranks(2)
def test_a_summed_loss_with_its_own_weights_and_several_targets():
    def squares(self, y, target):
        return (self.head(y) - target["y"]).square().mul(target["weight"]).sum()

    modules, loss, (x, y) = perceptron(2), Custom(squares, head=linear()), samples(5)
    twin, target = copy.deepcopy(loss), {"y": y, "weight": torch.rand(1, 6, dtype=torch.float64)}
    unsplit = Unsplit(modules, twin)
    runner = pipeline.Runner(plan_for("zb-h1"), modules, loss, reduction="sum")
    unsplit.check_step(runner, x, target=target)
    if dist.get_rank() == 1:
        close(loss.head.weight.grad, twin.head.weight.grad)
        assert any(each is loss.head.weight for each in runner.parameters())


@some_schedules
@on_ranks(4)
def test_stages_freeze_and_thaw_between_steps(name):
    plan = plan_for(name)
    modules = perceptron(plan.stages)
    runner, unsplit = with_unsplit(plan, modules)
    x, y = samples(5)
    for frozen in ([0], [0, 1], [1], [plan.stages - 1], range(plan.stages - 1), []):
        for model in (modules, unsplit.model):
            for index, module in enumerate(model):
                module.requires_grad_(index not in frozen).zero_grad()
        unsplit.check_step(runner, x, target=y)


@some_schedules
@on_ranks(2)
def test_a_frozen_tied_weight(name):
    modules = language_model(plan_for(name).stages)
    modules[0].table.requires_grad_(False)
    runner, unsplit = with_unsplit(plan_for(name), modules, token_loss, count=token_count)
    tokens, keywords = sentences(4, 3)
    unsplit.check_step(runner, tokens, **keywords)


@some_schedules
@on_ranks(2)
def test_awkward_values_between_stages(name):
    """Transposed, integer, absent, empty, repeated, passed through, unused, changed in place."""

    def first(self, x):
        y = self.layer(x)
        return y.T, (x > 0).sum(1) + 1, None, x[:, :0], y, y, y.sin(), x > 0

    def middle(self, turned, lengths, nothing, empty, a, b, unused, mask):
        return turned, lengths, nothing, empty, self.layer(a), b, unused, mask

    def last(self, turned, lengths, nothing, empty, a, b, unused, mask):
        assert (nothing, empty.shape[1], mask.dtype) == (None, 0, torch.bool) and lengths.all()
        return self.layer(turned.T + a * b * mask) / lengths[:, None]

    plan = plan_for(name)
    functions = [first, *[middle] * (plan.stages - 2), last]
    runner, unsplit = with_unsplit(plan, [Custom(each, layer=linear()) for each in functions])
    x, y = samples(4)
    unsplit.check_step(runner, x, target=y)

    rest = [nn.Sequential(nn.ReLU(inplace=True), linear()) for _ in range(plan.stages - 1)]
    runner, unsplit = with_unsplit(plan, [linear(), *rest])
    unsplit.check_step(runner, x, target=y)


@some_schedules
@on_ranks(2)
def test_evaluation_between_steps(name):
    runner, unsplit = language_pipeline(plan_for(name))
    for rows in (7, 2):
        tokens, keywords = sentences(rows, 4)
        unsplit.check_step(runner, tokens, **keywords)
        target = keywords.pop("target")
        logits = unsplit.predict(tokens, **keywords).detach()
        close(runner.evaluate(tokens, target=target, **keywords), token_loss(logits, target))
        is_last = len(unsplit.model) - 1 in runner.stages
        close(runner.predict(tokens, **keywords), logits if is_last else None)
        unsplit.check(runner)


@on_ranks(2)
def test_predicting_several_outputs_without_a_loss():
    last = Custom(lambda self, x: {"sign": x > 0, "pair": (x, None)})
    first, (x, _) = linear(), samples(5)
    output = pipeline.Runner(plan_for("gpipe"), [first, last]).predict(x)
    close(output, last(first(x).detach()) if dist.get_rank() else None)


@some_schedules
@on_ranks(4)
def test_two_pipelines_share_a_batch(name):
    replica, position = divmod(dist.get_rank(), 2)
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    data_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    plan = pipeline.build(name, 2, 3)
    modules = language_model(plan.stages)
    modules[1].unused = linear()
    unsplit = Unsplit(modules, token_loss)
    for weight in nn.ModuleList(modules).parameters():
        weight.data += replica  # the first replica's values must win
    runner = pipeline.Runner(
        plan, modules, token_loss, count=token_count, group=group, data_group=data_group
    )
    assert list(runner.stages) == plan.stages_of(position)
    part = slice(7, None) if replica else slice(7)
    for length in (4, 5):
        tokens, keywords = sentences(9, length)
        own = {key: value[part] for key, value in keywords.items()}
        loss = unsplit.step(tokens, **keywords)
        close(runner.step(tokens[part], **own), loss)
        close(runner.evaluate(tokens[part], **own), loss)
        unsplit.check(runner)
    close(runner.grad_norm(), nn.utils.clip_grad_norm_(unsplit.model.parameters(), 1e9))
    with pytest.raises(ValueError, match="the batch is empty"):
        runner.step(tokens[:replica], target=keywords["target"][:replica])


@on_ranks(2)
def test_finding_the_shapes_leaves_no_trace():
    """Hooks, running means and dropout masks are those of the microbatches alone."""
    modules = [nn.Sequential(linear(), nn.BatchNorm1d(6).double(), nn.Dropout()), linear()]
    runner, unsplit = with_unsplit(plan_for("1f1b", 2), modules)
    x, y = samples(8)
    calls = []
    modules[dist.get_rank()].register_forward_hook(lambda *_: calls.append(None))
    torch.manual_seed(1)
    runner.step(x, target=y)
    torch.manual_seed(1)
    for half in (slice(4), slice(4, 8)):
        unsplit.step(x[half], target=y[half], loss_scale=0.5)
    unsplit.check(runner)
    for index, module in runner.stages.items():
        close(module.state_dict(), unsplit.model[index].state_dict())
    assert len(calls) == 2


@some_schedules
@on_ranks(2)
def test_autocast(name):
    plan = plan_for(name, 2)
    runner, unsplit = with_unsplit(plan, [each.float() for each in perceptron(plan.stages)])
    x, y = (each.float() for each in samples(4))
    runner.evaluate(x, target=y)
    with torch.autocast("cpu", torch.bfloat16):
        runner.step(x, target=y)
        outputs = [unsplit.predict(half) for half in x.chunk(2)]
    for output, half in zip(outputs, y.chunk(2), strict=True):
        (functional.mse_loss(output.float(), half) / 2).backward()
    for ours, theirs in unsplit.pairs(runner):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
@on_ranks(4)
def test_buffers_follow_the_microbatches_in_flight(name):
    """Counts the storages that a stage received or sent, with no help from the collector."""

    def peak_storages(microbatches):
        storages, counts = weakref.WeakSet(), []
        post = dist.batch_isend_irecv

        def watch(transfers):
            storages.update(transfer.tensor.untyped_storage() for transfer in transfers)
            counts.append(len(storages))
            return post(transfers)

        runner = pipeline.Runner(plan_for(name, microbatches), perceptron(4), functional.mse_loss)
        x, y = samples(microbatches)
        runner.step(x, target=y)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "batch_isend_irecv", watch)
            runner.step(x, target=y)
        assert len(counts) >= 2 * microbatches and not storages
        return max(counts)

    gc.disable()
    try:
        assert peak_storages(32) == peak_storages(16)
    finally:
        gc.enable()


@every_schedule
@on_ranks(4)
def test_transfers_are_posted_in_the_proven_order_and_may_block(name):
    plan, rank, posted = plan_for(name, 5), dist.get_rank(), []
    runner, unsplit = with_unsplit(plan, perceptron(plan.stages))
    x, y = samples(5)
    unsplit.check_step(runner, x, target=y)
    post = dist.batch_isend_irecv

    def block(transfers):
        posted.append(("SEND" if transfers[0].op is dist.isend else "RECV", transfers[0].peer))
        for work in post(transfers):
            work.wait()
        return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", block)
        unsplit.check_step(runner, x, target=y)
    towards = {"SEND_F": 1, "RECV_B": 1, "SEND_B": -1, "RECV_F": -1}
    assert posted == [
        (action.kind[:4], plan.placement[action.stage + towards[action.kind]])
        for action in plan.program(rank)
        if action.kind in towards
    ]
