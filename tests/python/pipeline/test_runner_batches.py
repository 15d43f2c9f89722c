"""Batches in any container, with gradients, or edited in place; and sparse or scaled gradients."""

import collections
import dataclasses
import itertools
import types

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import tilewright as tw
from pipeline.ranks import on_ranks
from pipeline.split_models import (
    WIDTH,
    Custom,
    Unsplit,
    close,
    linear,
    perceptron,
    plan_for,
    samples,
    with_unsplit,
)
from tilewright import pipeline


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    note: str = "kept"


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Opaque:
    def __init__(self, x):
        self.x = x


Pair = collections.namedtuple("Pair", "x other")

# How to pack a tensor, and how to get it back.
CONTAINERS = [
    (lambda x: collections.UserDict(x=x), lambda box: box["x"]),
    (lambda x: types.MappingProxyType({"x": x}), lambda box: box["x"]),
    (lambda x: Attributes(x=x), lambda box: box.x),
    (lambda x: types.SimpleNamespace(x=x), lambda box: box.x),
    (lambda x: Pair(x, None), lambda box: box.x),
    (Frozen, lambda box: box.x),
    (lambda x: [Frozen({"x": x.numpy()})], lambda box: torch.from_numpy(box[0].x["x"])),
    (torch.Tensor.numpy, torch.from_numpy),
]


class Shifted(nn.Linear):
    def __init__(self, unpack=lambda shift: shift):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.unpack = unpack

    def forward(self, x, shift):
        return (super().forward(x) + self.unpack(shift)).tanh()


class Unpacking(Shifted):
    def forward(self, box, shift):
        return super().forward(self.unpack(box), shift)


@on_ranks(2)
def test_containers_are_divided():
    for pack, unpack in CONTAINERS:
        modules, (x, y) = [Unpacking(unpack), Shifted(unpack)], samples(5)
        runner, unsplit = with_unsplit(
            plan_for("1f1b"), modules, lambda output, box, get=unpack: mse_loss(output, get(box))
        )
        box = pack(x)
        unsplit.check_step(runner, box, target=pack(y), shift=pack(x * y))
        assert torch.equal(unpack(box), x)


@on_ranks(2)
def test_tables_go_whole_and_what_cannot_be_divided_is_refused():
    x, y = samples(5)
    for table in (numpy.ones((4, WIDTH)), Frozen(x[:4]), Opaque(x[:4])):
        modules = [Shifted(lambda t: torch.as_tensor(getattr(t, "x", t)).sum(0)) for _ in range(2)]
        runner, unsplit = with_unsplit(plan_for("1f1b"), modules)
        unsplit.check_step(runner, x, target=y, shift=table)
    with pytest.raises(tw.ArgumentError, match="shift, a Opaque, holds a tensor"):
        runner.step(x, target=y, shift=Opaque(x))
    with pytest.raises(tw.ArgumentError, match=r"shift\['b'\] has 4 on rank 0"):
        runner.step(x, target=y, shift=collections.UserDict(a=x, b=x[:4]))
    with pytest.raises(tw.ArgumentError, match="the inputs are plain values"):
        runner.step(x.tolist(), target=y, shift=1)


READERS = [
    lambda box: torch.tensor(box["items"]).sum(),
    lambda box: numpy.sum(box["items"]),
    lambda box: box["items"][0],
    lambda box: len(box["items"]),
    lambda box: sum(box["items"]) if isinstance(box["items"], list | tuple) else 0,
]


@on_ranks(2)
def test_a_list_as_long_as_the_batch_is_refused_if_it_is_read():
    (x, y), items = samples(5), [3, 1, 2, 5, 4]
    boxes = [{"items": items}, {"items": tuple(items)}, collections.UserDict(items=items, x=x)]
    for read, box in zip(READERS, itertools.cycle(boxes)):
        runner, unsplit = with_unsplit(plan_for("1f1b"), [Shifted(lambda _: 0), Shifted(read)])
        with pytest.raises(tw.ArgumentError, match=r"shift\['items'\] is a \w+ as long as the"):
            runner.step(x, target=y, shift=box)
        # Once it has stayed as long in another batch, it is known to be a setting.
        unsplit.check_step(runner, x[:4], target=y[:4], shift=box | {"x": x[:4]})
        unsplit.check_step(runner, x, target=y, shift=box | {"x": x})


@on_ranks(2)
def test_lists_in_the_target():
    modules, (x, y), names = perceptron(2), samples(5), list("abcde")
    runner, unsplit = with_unsplit(plan_for("1f1b"), modules, lambda o, t: mse_loss(o, t[0]))
    unsplit.check_step(runner, x, target=(y, names))

    def loss(output, target):
        return (output.sum(1) * torch.tensor(list(map(ord, target[1])))).mean()

    runner, unsplit = with_unsplit(plan_for("1f1b"), perceptron(2), loss)
    with pytest.raises(tw.ArgumentError, match=r"target\[1\] is a list"):
        runner.step(x, target=(y, names))
    unsplit.check_step(runner, x, target=(y, numpy.array(names)))


@on_ranks(2)
def test_settings_that_are_as_long_as_the_batch():
    x, y = samples(2)
    for setting, read in (
        (torch.Size([3, 4]), sum),
        ((x[:1], y[:1]), sum),
        (("scale", 2.0), lambda pair: pair[1]),
        (types.SimpleNamespace(sizes=[3, 4], name="small"), lambda box: sum(box.sizes)),
    ):
        runner, unsplit = with_unsplit(plan_for("1f1b"), [Shifted(read), Shifted(read)])
        unsplit.check_step(runner, x, target=y, shift=setting)


class Decoder(nn.Module):
    def forward(self, x, names):
        return {"names": names, "best": x.argmax(1).tolist(), "layers": [x, x], "version": 1}


@on_ranks(2)
def test_predictions_in_lists_are_joined():
    first, (x, _), names = linear(), samples(5), list("abcde")
    output = pipeline.Runner(plan_for("gpipe"), [first, Decoder()]).predict(x, names=names)
    if dist.get_rank():
        expected = Decoder()(first(x).detach(), names)
        close(output.pop("layers"), expected.pop("layers"))
        assert output == expected


@on_ranks(2)
def test_predictions_in_a_dataclass_are_joined():
    first, (x, _) = linear(), samples(5)
    output = pipeline.Runner(plan_for("gpipe"), [first, Custom(lambda _, x: Frozen(x))]).predict(x)
    if dist.get_rank():
        close(output.x, first(x).detach())


@pytest.mark.parametrize("name", ["1f1b", "zb-v"])
@on_ranks(2)
def test_a_batch_that_requires_gradients(name):
    """What made the batch has one backward pass, with the gradients from all ranks."""
    plan, (raw, _) = plan_for(name), samples(5)
    runner, unsplit = with_unsplit(plan, [Shifted() for _ in range(plan.stages)])
    for rows in (slice(None), slice(1)):
        gradients = []
        for trainer in (runner, unsplit):
            leaf = raw.clone().requires_grad_()
            x = leaf.exp()
            trainer.step(x, target=x.sin(), shift=leaf[rows])
            trainer.step(leaf, target=leaf, shift=raw)
            gradients.append(leaf.grad)
        close(*gradients)
        unsplit.check(runner)
    with pytest.raises(tw.ArgumentError, match="but not on rank 1"):
        runner.step(raw, target=raw, shift=raw.clone().requires_grad_(dist.get_rank() == 0))


def editing(self, x, scale):
    x[:, :2] = 0
    return self.layer(x.mul_(scale.mul_(2)))


@on_ranks(2)
def test_a_batch_that_is_edited_in_place():
    modules = [Custom(editing, layer=linear()), linear()]
    runner, unsplit = with_unsplit(plan_for("gpipe"), modules, lambda o, y: (o * y.add_(1)).mean())
    for needs_gradient in (False, True):
        raw, y = samples(5)
        batches = []
        for trainer in (runner, unsplit):
            leaf = raw.clone().requires_grad_(needs_gradient)
            x, scale, target = leaf + 1, torch.tensor(3.0), y.clone()
            trainer.step(x, scale, target=target)
            batches.append([(x.detach(), scale, leaf.grad), (target, leaf.grad)][dist.get_rank()])
        close(*batches)
        unsplit.check(runner)
    with pytest.raises(tw.ArgumentError, match="another rank reads that memory as target"):
        runner.step(raw[:4], torch.tensor(3.0), target=raw[:4])
    unsplit.check(runner)


class Lookup(nn.Embedding):
    def __init__(self, sparse):
        super().__init__(9, WIDTH, sparse=sparse, dtype=torch.float64)

    def forward(self, x, ids):
        return x * super().forward(ids)


def check_sparse(runner, unsplit):
    for ours, theirs in unsplit.pairs(runner):
        assert ours.grad.layout == theirs.grad.layout
        close(ours.grad.to_dense(), theirs.grad.to_dense())


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
@on_ranks(2)
def test_sparse_gradients_stay_sparse_unless_tied_to_dense_ones(name):
    for is_tied, is_sparse in ((False, True), (True, True), (True, False)):
        modules, (x, y), ids = [Lookup(True), Lookup(is_sparse)], samples(5), torch.randint(9, (5,))
        if is_tied:
            modules[1].weight = modules[0].weight
        runner, unsplit = with_unsplit(plan_for(name), modules)
        for _ in range(2):
            close(runner.step(x, target=y, ids=ids), unsplit.step(x, target=y, ids=ids))
            check_sparse(runner, unsplit)
        norm = torch.stack([w.grad.to_dense() for w in unsplit.model.parameters()]).norm()
        close(runner.clip_grad_norm(float(norm) / 2), norm)
        torch.testing.assert_close(runner.grad_norm(), norm / 2, rtol=1e-5, atol=0)


@on_ranks(2)
def test_replicas_add_up_sparse_gradients():
    alone, _ = dist.new_subgroups(1)
    modules, (x, y), ids = [Lookup(True), Lookup(False)], samples(5), torch.randint(9, (5,))
    plan, own = pipeline.build("zb-v", 1, 2), slice(dist.get_rank(), None, 2)
    runner, unsplit = with_unsplit(plan, modules, group=alone, data_group=dist.group.WORLD)
    for _ in range(2):
        close(runner.step(x[own], target=y[own], ids=ids[own]), unsplit.step(x, target=y, ids=ids))
        check_sparse(runner, unsplit)


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    modules, (x, y) = [each.float() for each in perceptron(2)], (t.float() for t in samples(4))
    runner, weight = pipeline.Runner(plan_for("1f1b"), modules, mse_loss), modules[0][0].weight
    optimiser, scaler = torch.optim.SGD(runner.parameters(), lr=0.1), torch.amp.GradScaler("cpu")

    def moves():
        before = runner.parameters()[0].clone()
        optimiser.zero_grad()
        runner.step(x, target=y, loss_scale=float(scaler.scale(torch.ones(()))))
        scaler.step(optimiser)
        scaler.update()
        return not torch.equal(before, runner.parameters()[0])

    with weight.register_hook(lambda gradient: gradient * torch.inf):
        assert not moves()
    assert moves() and scaler.get_scale() == 2**15
    with pytest.raises(tw.ArgumentError, match=r"different values of loss_scale, \[2.0, 3.0\]"):
        runner.step(x, target=y, loss_scale=2 + dist.get_rank())


@on_ranks(2)
def test_only_the_last_rank_needs_the_loss_scale():
    modules, (x, y) = perceptron(2), samples(4)
    unsplit, runner = Unsplit(modules), pipeline.Runner(plan_for("1f1b"), modules, mse_loss)
    runner.step(x, target=y, loss_scale=1 + dist.get_rank())
    unsplit.step(x, target=y, loss_scale=2)
    unsplit.check(runner)
