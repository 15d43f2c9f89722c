"""A loss's own weights and means are those of the unsplit model, or the step is refused."""

import contextlib
import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import tilewright as tw
import tilewright.ops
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

CLASS_WEIGHTS = torch.arange(1, WIDTH + 1, dtype=torch.float64)


def padded_batch(rows=7, length=4):
    """The second of three microbatches has no labels."""
    labels = torch.randint(WIDTH, (rows, length))
    labels[0, 1:] = labels[3:5] = -100
    return torch.randn(rows, length, WIDTH, dtype=torch.float64), labels


def flat(loss, **options):
    return lambda output, labels: loss(output.flatten(0, 1), labels.flatten(), **options)


def shifted(output, labels):
    labels = F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous()
    return F.cross_entropy(output.view(-1, WIDTH), labels.view(-1))


def relabelled(output, labels):
    labels = labels.clone()
    labels[labels == 2] = -100
    return flat(F.cross_entropy)(output, labels)


def selected(output, labels):
    kept = labels >= 0
    return F.mse_loss(output[kept][:, 0], labels[kept].double())


def each_token(output, labels):
    return flat(F.cross_entropy, reduction="none")(output, labels)


def with_a_metric(output, labels):
    accuracy = (output.argmax(-1) == labels).sum() / (labels >= 0).sum()
    assert not accuracy > 1
    return output.square().mean()


def row_by_row(output, labels):
    labels = labels.index_fill(1, torch.tensor([0]), 1)
    return torch.stack([F.cross_entropy(*row) for row in zip(output, labels, strict=True)]).mean()


def total(output, labels):
    return each_token(output, labels).sum()


def with_a_log(output, labels):
    assert (labels >= 0).sum().item() < 100
    return 0.5 * (output / 2).square().sum() / len(labels)


def with_a_branch(output, labels):
    """Only some microbatches have the second term."""
    loss = output.square().sum()
    if (labels >= 0).any():
        loss = loss + 0.5 * total(output, labels)
    return loss / len(labels)


def each_row_by_its_length(output, labels):
    lengths = (labels >= 0).sum(1).clamp(min=1).tolist()
    return sum(row[:n].sum() / n for row, n in zip(output, lengths, strict=True)) / len(labels)


RIGHT = {
    "module": flat(nn.CrossEntropyLoss()),
    "class weights": flat(nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    "nll": flat(F.nll_loss, weight=CLASS_WEIGHTS),
    "another index": lambda o, y: F.cross_entropy(o.mT, y.clamp(min=0), ignore_index=0),
    "shifted": shifted,
    "relabelled": relabelled,
    "selected": selected,
    "weighted": lambda o, y: F.mse_loss(o[..., 0], y.double(), weight=(y >= 0).double()),
    "by hand": lambda o, y: each_token(o, y).sum() / (y >= 0).sum(),
    "by hand, guarded": lambda o, y: each_token(o, y).sum() / (y >= 0).sum().clamp(min=1),
    "over all positions": lambda o, y: each_token(o, y).mean(),
    "with a metric": with_a_metric,
    "with a penalty": lambda o, y: o.square().mean() + CLASS_WEIGHTS.mean(),
    "row by row": row_by_row,
    "item": lambda o, y: total(o, y) / (y >= 0).sum().item(),
    "int, guarded": lambda o, y: total(o, y) / max(int((y >= 0).sum()), 1),
    "float, nudged": lambda o, y: total(o, y) / (float((y >= 0).sum()) + 1e-30),
    "len": lambda o, y: total(o, y) / len(y[y != -100]),
    "shape": lambda o, y: total(o, y) / y[y != -100].shape[0],
    "reciprocal": lambda o, y: total(o, y) * (1 / max((y >= 0).sum().item(), 1)),
    "negated, float mask": lambda o, y: -total(o, y) / (y >= 0).double().sum().clamp(min=1),
    "several to a label": lambda o, y: o[y >= 0].sum() / ((y >= 0).sum() * WIDTH),
    "scaled": lambda o, y: 3 * shifted(o, y) / 2,
    "two alike": lambda o, y: flat(F.cross_entropy)(o, y) + 0.1 * selected(o, y),
    "a count undone": lambda o, y: shifted(o, y).nan_to_num() * (y[:, 1:] >= 0).sum() / len(y),
    "over sizes": lambda o, y: total(o, y) / y.size(1) / y.size(0),
    "with a log": with_a_log,
    "in place": lambda o, y: total(o, y).div_((y >= 0).sum()).mul_(2),
    "a norm": lambda o, y: o.norm() ** 2 / len(o),
    "over a new tensor": lambda o, y: o.sum() / torch.tensor(len(o)),
    "time first": lambda o, y: (o[..., 0].T.sum(0) / (1 + (y >= 0).T.sum(0))).mean(),
    "a sum of means": lambda o, y: o.square().mean(0).sum(),
    "a sum of fractions": lambda o, y: (o.square() * (1 / len(o))).sum(),
    "with a branch": with_a_branch,
    "each row by its length": each_row_by_its_length,
}
UNFORESEEN = {
    "in chunks": lambda o, y: sum(map(torch.sum, each_token(o, y).split(3))) / (y >= 0).sum(),
    "two kinds of mean": lambda o, y: (
        flat(F.cross_entropy)(o, y.clamp(min=0)) + o[y >= 0].sum() / (y >= 0).sum().clamp(min=1)
    ),
    "a plain mean of a selection": lambda o, y: o[y >= 0].mean(),
    "through NumPy": lambda o, y: total(o, y) / max((y.numpy() >= 0).sum(), 1),
    "through a list": lambda o, y: total(o, y) / max(sum((y >= 0).sum(1).tolist()), 1),
    "a selection's size": lambda o, y: total(o, y) / len(o[y >= 0]),
    "divided first": lambda o, y: (each_token(o, y) / max(int((y >= 0).sum()), 1)).sum(),
    "two means": lambda o, y: each_token(o, y).mean() / ((y >= 0).double().mean() + 1e-30),
    "labels and rows": lambda o, y: flat(F.cross_entropy)(o, y).nan_to_num() + o.sum() / len(y),
    "a mean along a selection": lambda o, y: o[y >= 0].mean(0).sum(),
    "a mean for each position": lambda o, y: (o[..., 0].sum(0) / (y + 101).sum(0)).mean(),
    "fixed sizes": lambda o, y: F.cross_entropy(o.view(-1, WIDTH), y.view(y.numel())),
}


@on_ranks(2)
def test_means_are_weighted_by_what_they_are_over():
    for name, loss in RIGHT.items():
        modules, (x, labels) = perceptron(2), padded_batch()
        unsplit, runner = Unsplit(modules, loss), pipeline.Runner(plan_for("zb-h1"), modules, loss)
        try:
            for _ in range(2):
                unsplit.check_step(runner, x, target=labels)
                labels = labels.flip(0)
            close(runner.evaluate(x, target=labels), loss(unsplit.predict(x), labels).detach())
        except Exception as error:
            raise AssertionError(name) from error


@on_ranks(2)
def test_means_that_cannot_be_foreseen_are_refused_only_when_uneven():
    for name, loss in UNFORESEEN.items():
        modules, (x, labels) = perceptron(2), padded_batch()
        unsplit, runner = Unsplit(modules, loss), pipeline.Runner(plan_for("1f1b"), modules, loss)
        with pytest.raises(tw.ArgumentError, match="give count="):
            runner.step(x, target=labels)
            pytest.fail(name)
        assert all(weight.grad is None for weight in runner.parameters())
        unsplit.check_step(runner, x[:1].repeat(7, 1, 1), target=labels[:1].repeat(7, 1))


@on_ranks(2)
def test_a_sum_is_not_taken_for_a_mean():
    (x, y), size = samples(5), torch.tensor(5 * WIDTH)
    for loss, inside, declared in (
        (functools.partial(F.mse_loss, reduction="sum"), "sum", "mean"),
        (lambda o, y: (o - y).square().sum(), "sum", "mean"),
        (lambda o, y: F.mse_loss(o, y, reduction="sum") / size, "sum", "mean"),
        (F.mse_loss, "mean", "sum"),
    ):
        runner = pipeline.Runner(plan_for("zb-v"), perceptron(4), loss, reduction=declared)
        with pytest.raises(tw.ArgumentError, match=f'give reduction="{inside}"'):
            runner.step(x, target=y)
        assert all(weight.grad is None for weight in runner.parameters())


class RootMeanSquare(nn.MSELoss):
    def forward(self, output, y):
        return super().forward(output, y).sqrt()


NOT_ADDITIVE = {
    "root of a mean": (lambda o, y: F.mse_loss(o, y).sqrt(), {}),
    "root of a mean, as a module": (RootMeanSquare(), {}),
    "root of a mean, counted": (lambda o, y: F.mse_loss(o, y).sqrt(), {"count": len}),
    "sum over a fixed number": (lambda o, y: (o - y).square().sum() / 7, {}),
    "contrastive": (lambda o, y: F.cross_entropy(o @ y.T, torch.arange(len(o))), {}),
    "largest": (lambda o, y: (o - y).abs().max(), {}),
    "centred": (lambda o, y: F.mse_loss(o - o.mean(0).detach(), y), {}),
    "mean over a fixed number": (lambda o, y: (o - y).square().mean() / 2, {"reduction": "sum"}),
    "sum and a penalty": (lambda o, y: o.square().sum() + 1, {"reduction": "sum"}),
}


@on_ranks(2)
def test_a_loss_that_does_not_add_up_over_microbatches_is_refused():
    for name, (loss, options) in NOT_ADDITIVE.items():
        modules, (x, y) = perceptron(2), samples(7)
        runner = pipeline.Runner(plan_for("zb-h1"), modules, loss, **options)
        for call in [runner.evaluate, *[runner.step] * 5]:
            with pytest.raises(tw.ArgumentError, match="check_loss=False"):
                call(x, target=y)
                pytest.fail(name)
        assert all(weight.grad is None for weight in runner.parameters())


@on_ranks(2)
def test_a_loss_may_be_taken_for_each_microbatch_on_request():
    modules, loss, (x, y) = perceptron(2), RootMeanSquare(), samples(6)
    runner = pipeline.Runner(plan_for("1f1b"), modules, loss, check_loss=False)
    Unsplit(modules, lambda o, y: sum(map(loss, o.split(2), y.split(2))) / 3).check_step(
        runner, x, target=y
    )


@on_ranks(1)
def test_the_loss_check_accepts_rounding_random_draws_and_shared_values():
    def cancelling(o, y):
        return ((o - o.detach()).exp() * (y - y.mean(1, keepdim=True))).mean()

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for loss in (
            F.mse_loss,
            cancelling,
            lambda o, y: F.cross_entropy(o, y.argmax(1)),
            lambda o, y: F.mse_loss(o.bfloat16(), y.bfloat16()).float(),
            lambda o, y: F.mse_loss(o.mul_(2), y.add_(1)),
            lambda o, y: F.mse_loss(F.dropout(o), y),
        ):
            modules, (x, y) = [each.to(dtype) for each in perceptron(2)], samples(1000)
            pipeline.Runner(plan_for("zb-v"), modules, loss).step(x.to(dtype), target=y.to(dtype))

    # With one row in each microbatch, a shared total looks like a row.
    modules, (x, y) = perceptron(2), samples(3)
    runner, unsplit = with_unsplit(
        plan_for("zb-v"),
        modules,
        lambda o, t: (o - t[0]).square().sum() / t[1].sum(),
        reduction="sum",
    )
    unsplit.check_step(runner, x, target=(y, torch.tensor([3.0])))


@on_ranks(1)
def test_the_loss_check_accepts_a_gradient_that_is_only_rounding():
    """A student that starts as a copy of its teacher."""

    def distillation(o, y):
        return F.kl_div(o.log_softmax(1), y.log_softmax(1), reduction="batchmean", log_target=True)

    for rows in (7, 11, 100):
        modules, x = [each.float() for each in perceptron(2)], samples(rows)[0].float()
        runner = pipeline.Runner(plan_for("zb-v"), modules, distillation)
        runner.step(x, target=runner.predict(x))


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, linear()

    def forward(self, x):
        return self.function(self.layer(x))


@on_ranks(1)
def test_the_loss_check_accepts_outputs_that_cannot_be_concatenated():
    def unsorted(o):
        order = o[:, 0].argsort()
        return o[order], order.argsort()

    for rows, function, loss in (
        (3, lambda o: (o, o.square().mean()[None]), lambda o, y: F.mse_loss(o[0], y) + o[1].sum()),
        (9, unsorted, lambda o, y: F.mse_loss(o[0][o[1]], y)),
    ):
        x, y = samples(rows)
        runner, unsplit = with_unsplit(plan_for("zb-v"), [linear(), Returning(function)], loss)
        unsplit.check_step(runner, x, target=y)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, output, y):
        self.calls.data.add_(1)
        return F.mse_loss(output, y)


@on_ranks(1)
def test_the_loss_check_leaves_no_trace():
    log, meter, calls, module, hooked = [], {"calls": 0}, 0, Counting(), nn.MSELoss()
    hooks = []
    hooked.register_forward_hook(lambda *_: hooks.append(1))

    def logging(o, y):
        log.append(1)
        return F.mse_loss(o, y)

    def metering(o, y):
        meter["calls"] += 1
        return F.mse_loss(o, y)

    def rebinding(o, y):
        nonlocal calls
        calls += 1
        return F.mse_loss(o, y)

    def printing(o, y):
        print(end="x")
        return F.mse_loss(o, y)

    def noisy(o, y):
        return F.mse_loss(o + torch.randn(()), y)

    (x, y), printed = samples(6), io.StringIO()
    with contextlib.redirect_stdout(printed):
        for loss in (logging, metering, rebinding, printing, module, hooked):
            pipeline.Runner(plan_for("zb-v"), perceptron(2), loss).step(x, target=y)
    counts = len(log), meter["calls"], calls, len(printed.getvalue()), module.calls, len(hooks)
    assert counts == (3,) * 6

    draws = []
    for check_loss in (True, False):
        torch.manual_seed(0)
        runner = pipeline.Runner(plan_for("zb-v"), perceptron(2), noisy, check_loss=check_loss)
        runner.step(x, target=y)
        draws.append(torch.rand(()))
    assert draws[0] == draws[1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@on_ranks(1)
def test_a_compiled_loss_is_checked(backend):
    """The labels are padded with 0, since -100 would arouse suspicion by itself."""
    stock = flat(F.cross_entropy, ignore_index=0)
    for loss in (stock, lambda o, y: (o[..., 0] * (y > 0)).sum() / (y > 0).sum()):
        modules, (x, labels) = perceptron(2), padded_batch(6)
        compiled = torch.compile(loss, backend=backend, fullgraph=True)
        runner = pipeline.Runner(plan_for("zb-v"), modules, compiled)
        unsplit = Unsplit(modules, loss)
        try:  # PyTorch 2.10 lets the Runner watch the eager back end, and then it is right
            unsplit.check_step(runner, x, target=labels.clamp(min=0))
        except tw.ArgumentError as refusal:
            assert "give count=" in str(refusal)
        unsplit.check_step(runner, x, target=labels.clamp(min=1))


class WithItsOwnLoss(nn.Sequential):
    def forward(self, x, labels):
        output = super().forward(x)
        return output if isinstance(self[-1], nn.Tanh) else shifted(output, labels)


@on_ranks(2)
def test_a_last_stage_that_takes_the_mean_itself():
    modules, (x, labels) = [WithItsOwnLoss(nn.Tanh()), WithItsOwnLoss(linear())], padded_batch()
    modules[0].insert(0, linear())
    runner, unsplit = with_unsplit(plan_for("zb-h1"), modules, lambda output, _: output / 2)
    with pytest.raises(tw.ArgumentError, match=r"untraced code.*give count="):
        runner.step(x, target=x, labels=labels)
    unsplit.check_step(runner, x, target=labels, labels=labels)
    unsplit.check_step(runner, x, target=x, labels=labels.clamp(min=0))


@on_ranks(1)
def test_a_network_that_only_the_loss_holds_is_not_the_optimiser_s():
    """Nothing clears its gradients, so they must not count in the norm, nor as an overflow."""
    modules, critic, (x, y) = perceptron(2), linear(), samples(4)
    runner, unsplit = with_unsplit(plan_for("zb-v"), modules, lambda o, y: F.mse_loss(critic(o), y))
    critic.weight.grad = torch.full_like(critic.weight, torch.inf)
    unsplit.check_step(runner, x, target=y, loss_scale=2)
    close(runner.grad_norm(), nn.utils.clip_grad_norm_(unsplit.model.parameters(), 1e9))


@on_ranks(1)
def test_a_transducer_s_mean_over_labels():
    def loss(logits, target):
        return tw.ops.rnnt_loss(logits, *target, blank=0, reduction="mean_volume")

    labels, frames = torch.randint(1, WIDTH, (5, 3)), torch.full((5,), 4)
    target = labels.int(), frames.int(), torch.tensor([3, 1, 2, 3, 1]).int()
    modules, x = perceptron(2), torch.randn(5, 4, 4, WIDTH, dtype=torch.float64)
    Unsplit(modules, loss).check_step(
        pipeline.Runner(plan_for("zb-v"), modules, loss), x, target=target
    )


def through(weight, hidden, y):
    return F.mse_loss(hidden @ weight, y)


class Criterion:
    def __init__(self, layer):
        self.layer = layer

    def loss(self, hidden, y):
        return self.helper(hidden, y)

    def helper(self, hidden, y):
        return through(self.layer.weight, hidden, y)

    __call__ = loss


HOLDERS = {
    "module": lambda layer: Custom(lambda self, *pair: through(self.w, *pair), w=layer.weight),
    "closure": lambda layer: lambda hidden, y: through(layer.weight, hidden, y),
    "default": lambda layer: lambda hidden, y, w=layer.weight: through(w, hidden, y),
    "partial": lambda layer: functools.partial(through, layer.weight),
    "method": lambda layer: Criterion(layer).loss,
    "object": Criterion,
}


@pytest.mark.parametrize("name", ["1f1b", "zb-v"])
@on_ranks(2)
def test_a_loss_shares_a_weight_with_a_stage(name):
    plan = plan_for(name)
    for holder in HOLDERS.values():
        for owner, gives_all in ((0, True), (0, False), (-1, True)):
            modules = perceptron(plan.stages)
            unsplit = Unsplit(modules)
            unsplit.loss = holder(unsplit.model[owner][0])
            own = {index: modules[index] for index in plan.stages_of(dist.get_rank())}
            runner = pipeline.Runner(plan, modules if gives_all else own, holder(modules[owner][0]))
            optimisers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (runner, unsplit.model)]
            for x, y in (samples(5), samples(5)):
                unsplit.check_step(runner, x, target=y)
                for optimiser in optimisers:
                    optimiser.step()
            close(runner.grad_norm(), nn.utils.clip_grad_norm_(unsplit.model.parameters(), 1e9))


@on_ranks(2)
def test_only_what_a_loss_names_is_tied():
    modules, rank, (x, y) = perceptron(2), dist.get_rank(), samples(4)
    own = modules[rank]  # another module on each rank

    def loss(hidden, y):
        return through(modules[0][2].weight, hidden @ own[0].weight, y)

    unsplit = Unsplit(modules)
    first, last = unsplit.model
    unsplit.loss = lambda hidden, y: through(first[2].weight, hidden @ last[0].weight, y)
    runner = pipeline.Runner(plan_for("1f1b"), modules, loss)
    assert len(runner.parameters()) == 4 + rank
    unsplit.check_step(runner, x, target=y)


@on_ranks(2)
def test_a_declared_tie_with_the_loss():
    modules, rank, (x, y) = perceptron(2), dist.get_rank(), samples(4)
    unsplit = Unsplit(modules)
    unsplit.loss = HOLDERS["module"](unsplit.model[0][0])
    loss, tied = HOLDERS["module"](linear()), [{0: "0.weight", "loss": "w"}]
    runner = pipeline.Runner(plan_for("1f1b"), {rank: modules[rank]}, loss, tied=tied)
    unsplit.check_step(runner, x, target=y)


@on_ranks(2)
def test_a_weight_that_cannot_be_found_is_refused():
    modules, (x, y) = perceptron(2), samples(4)
    turned = modules[0][0].weight.T
    runner = pipeline.Runner(plan_for("1f1b"), modules, functools.partial(through, turned))
    with pytest.raises(tw.ArgumentError, match=r"uses 0\.weight of stage 0 without holding it"):
        runner.step(x, target=y)


@on_ranks(2)
def test_replicas_add_up_a_loss_s_own_weights_and_tokens():
    alone, _ = dist.new_subgroups(1)
    modules, head, (x, labels) = perceptron(2), linear(), padded_batch()
    twin, own = copy.deepcopy(head), [slice(3), slice(3, None)][dist.get_rank()]
    head.weight.data += dist.get_rank()
    unsplit = Unsplit(modules, lambda hidden, y: shifted(twin(hidden), y))
    runner = pipeline.Runner(
        pipeline.build("zb-v", 1, 2),
        modules,
        lambda hidden, y: shifted(head(hidden), y),
        group=alone,
        data_group=dist.group.WORLD,
    )
    for _ in range(2):
        close(runner.step(x[own], target=labels[own]), unsplit.step(x, target=labels))
        close(head.weight.grad, twin.weight.grad)
        unsplit.check(runner)
    # One replica's first stage fails on a new shape, which stops both before any backward pass.
    with pytest.raises(tw.ArgumentError, match="RuntimeError"):
        runner.step(x[own, :, dist.get_rank() :], target=labels[own])
    unsplit.check(runner)
