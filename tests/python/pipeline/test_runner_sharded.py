"""Stages that FSDP2 shards, on a mesh of 2 replicas by 2 ranks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import tilewright as tw
from pipeline.ranks import on_ranks, shared_folder
from pipeline.split_models import (
    PADDING,
    WHOLE_AND_SPLIT,
    Unsplit,
    close,
    language_model,
    perceptron,
    samples,
    sentences,
    token_count,
    token_loss,
)
from pipeline.whole_models import LanguageModel, auto, text, whole_loss
from tilewright import pipeline


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "pipe"))


def groups():
    return {"group": mesh().get_group("pipe"), "data_group": mesh().get_group("data")}


def share(tokens, keywords, first=5):
    """The first replica gets that many rows, and the second the rest."""
    rows = slice(first, None) if mesh().get_local_rank("data") else slice(first)
    return tokens[rows], {name: value[rows] for name, value in keywords.items()}


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@pytest.mark.parametrize("name", WHOLE_AND_SPLIT)
@on_ranks(4)
def test_sharded_stages_train_as_the_unsplit_model(name):
    plan = pipeline.build(name, 2, 3)
    modules = language_model(plan.stages)
    unsplit, own = Unsplit(modules, token_loss), plan.stages_of(mesh().get_local_rank("pipe"))
    for index in own:
        modules[index] = copy.deepcopy(modules[index])
        fully_shard(modules[index].mix, mesh=mesh()["data"])
        fully_shard(modules[index], mesh=mesh()["data"])
    tied = [{0: "table.weight", -1: "table.weight"}]
    stages = {index: modules[index] for index in own}
    runner = pipeline.Runner(plan, stages, token_loss, count=token_count, tied=tied, **groups())
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (runner, unsplit.model)]

    for step in range(3):
        # Gradients add up over two batches. The second replica's may be short, or all padding.
        for rows in (9, 6):
            tokens, keywords = sentences(rows, 4)
            if step == 1:
                keywords["target"][5:] = PADDING
            own_tokens, own_keywords = share(tokens, keywords)
            close(runner.step(own_tokens, **own_keywords), unsplit.step(tokens, **keywords))
        norm = torch.nn.utils.clip_grad_norm_(unsplit.model.parameters(), 0.1)
        assert_close(runner.clip_grad_norm(0.1), norm)
        for ours, theirs in unsplit.pairs(runner):
            assert isinstance(ours, DTensor)
            close(full(ours.grad), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        expected = token_loss(
            unsplit.predict(tokens, mask=keywords["mask"], lengths=keywords["lengths"]),
            keywords["target"],
        )
        assert_close(runner.evaluate(own_tokens, **own_keywords), expected)


def sharded_run(original, sharded=True):
    model, (tokens, keywords) = copy.deepcopy(original), share(*text(9))
    runner = auto(model, tokens, starts=[0, 3], **keywords, **groups())
    for stage in runner.stages.values() if sharded else ():
        for block in stage.blocks.children():
            fully_shard(block, mesh=mesh()["data"])
        fully_shard(stage, mesh=mesh()["data"])
    return runner, torch.optim.Adam(runner.parameters(), lr=0.01)


@on_ranks(4)
def test_a_cut_model_is_sharded_saved_and_resumed_with_or_without_shards():
    whole, batches = LanguageModel(), [text(9) for _ in range(4)]

    def train(runner, optimizer, batches):
        losses = []
        for tokens, keywords in (share(*each) for each in batches):
            losses.append(runner.step(tokens, **keywords))
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses)

    runner, optimizer = sharded_run(whole)
    with shared_folder() as folder:
        losses = train(runner, optimizer, batches[:2])
        runner.save(folder, optimizer)
        later, state = train(runner, optimizer, batches[2:]), runner.gather()
        for sharded in (True, False):
            runner, optimizer = sharded_run(LanguageModel(), sharded)
            runner.load(folder, optimizer)
            assert_close(
                train(runner, optimizer, batches[2:]), later, rtol=0, atol=0 if sharded else 1e-12
            )

    optimizer, expected = torch.optim.Adam(whole.parameters(), lr=0.01), []
    for tokens, keywords in batches:
        expected.append(whole_loss(whole, tokens, **keywords))
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    close(torch.cat([losses, later]), torch.stack(expected))
    assert_close(state, None if dist.get_rank() else whole.state_dict())


@on_ranks(4)
def test_mixed_precision_and_an_overflow_in_one_shard():
    plan, rank = pipeline.build("1f1b", 2, 2), mesh().get_local_rank("pipe")
    modules, (x, y) = perceptron(2), samples(8)
    unsplit = Unsplit(modules)
    policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.float64)
    fully_shard(modules[rank], mesh=mesh()["data"], mp_policy=policy)
    # The mesh says who the replicas are.
    runner = pipeline.Runner(plan, modules, torch.nn.MSELoss(), group=mesh().get_group("pipe"))
    inputs, keywords = share(x, {"target": y.float()})
    runner.step(inputs, **keywords)
    unsplit.step(x, target=y)
    for ours, theirs in unsplit.pairs(runner):
        assert_close(full(ours.grad), theirs.grad, rtol=1e-4, atol=1e-6)
    if dist.get_rank() == 3:
        runner.parameters()[0].grad.to_local()[0] = torch.inf
    runner.step(inputs, loss_scale=2.0, **keywords)
    assert all(weight.grad.to_local().isnan().all() for weight in runner.parameters())


@on_ranks(4)
def test_shards_must_be_over_the_replicas():
    plan, rank = pipeline.build("1f1b", 2, 2), mesh().get_local_rank("pipe")
    modules = perceptron(2)
    fully_shard(modules[rank], mesh=mesh()["pipe"])
    with pytest.raises(tw.ArgumentError, match=r"sharded over the ranks .* data_group"):
        pipeline.Runner(plan, modules, torch.nn.MSELoss(), **groups())
    modules = language_model(2)
    if rank == 0:
        fully_shard(modules[0], mesh=mesh()["data"])
    with pytest.raises(tw.ArgumentError, match=r"are tied, but .* in shards"):
        pipeline.Runner(plan, modules, token_loss, **groups())
