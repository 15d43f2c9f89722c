"""Separate input and weight passes are right, and run nothing of the user's twice."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from gradients.kernels import rms_norm
from pipeline.ranks import on_ranks
from pipeline.split_models import WIDTH, Custom, linear, perceptron, samples, with_unsplit
from tilewright import pipeline

# Rank 1 runs stage 1, and leaves its weight passes to the end.
ROWS = [
    ["0F0", "0F1", "2F0", "2F1", "2I0", "2I1", "2W0", "2W1", "0I0", "0I1", "0W1", "0W0"],
    ["1F0", "1F1", "1I0", "1I1", "1W0", "1W1"],
]


class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight, x + 3 * weight

    @staticmethod
    def backward(context, first, second):
        x, weight = context.saved_tensors
        return first * weight + second, (first * x + 3 * second).sum(0)


def two_outputs(self, x):
    first, second = TwoOutputs.apply(x, self.a.bias)
    return first.sin() * second.cos()


class Overwriting(torch.autograd.Function):
    """Reuses its incoming gradient and its saved result, as fused kernels do."""

    @staticmethod
    def forward(context, x):
        context.result = x.exp()
        return context.result.view_as(x)

    @staticmethod
    def backward(context, gradient):
        gradient.mul_(context.result)
        context.result.data.zero_()
        return gradient


def selective(self, x):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(chain, self, x, use_reentrant=False, context_fn=contexts)


def unpacked_once(self, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box.pop()):
        return chain(self, x)


def with_a_node_hook(self, x):
    y = self.a(x)
    y.grad_fn.register_hook(lambda found, _: tuple(g if g is None else 3 * g for g in found))
    return self.b(y.tanh())


def with_a_hook(self, x):
    y = self.a(x)
    y.register_hook(lambda gradient: 3 * gradient)
    return self.b(y.tanh())


def added_weights(self, x):
    """In a microbatch, their gradients and the input's are all one tensor."""
    return x + self.c + self.d if len(x) == 2 else x + (self.c + self.d).repeat(2, 1)


def chain(self, x):
    return self.b(self.a(x).tanh())


# Whether the weight gradients can wait for the weight pass, and the stage.
STAGES = {
    "plain": (True, chain),
    "view": (True, lambda self, x: chain(self, x)[:, None].view_as(x)),
    "hook": (True, with_a_hook),
    "derived weight": (True, lambda self, x: x @ (self.a.weight @ self.b.weight).tanh()),
    "added weights": (True, added_weights),
    "checkpoint": (True, lambda self, x: checkpoint(chain, self, x, use_reentrant=False)),
    "reentrant": (False, lambda self, x: checkpoint(chain, self, x, use_reentrant=True)),
    "layer used twice": (False, lambda self, x: self.a(self.b(self.a(x).tanh()).tanh())),
    "two outputs": (False, two_outputs),
    "overwriting": (False, lambda self, x: self.b(Overwriting.apply(self.a(x)))),
    "selective checkpoint": (False, selective),
    "unpacked once": (False, unpacked_once),
    "node hook": (False, with_a_node_hook),
    "edited view": (False, lambda self, x: x[:, :2].mul_(self.a.bias[:2]).repeat(1, 3)),
    "input unused": (False, lambda self, x: self.a.bias.expand(x.shape)),
    "recurrent": (False, lambda self, x: self.lstm(x[:, None].expand(-1, 3, -1))[0][:, -1]),
}


def check_middle_stage(middle, *, splits, compile_with=None):
    first, last = perceptron(2)
    runner, unsplit = with_unsplit(pipeline.Schedule(ROWS), [first, middle, last])
    if compile_with:
        middle.compile(backend=compile_with)
    x, y = samples(4)
    for _ in range(2):
        runner.step(x, target=y)
        unsplit.step(x, target=y)
    for ours, theirs in unsplit.pairs(runner):
        ours, theirs = (torch.zeros_like(w) if w.grad is None else w.grad for w in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)

    # Once the last input gradient is sent, either no weight gradient has been added, or all.
    middle.zero_grad()
    post, done_early = dist.batch_isend_irecv, []

    def watch(transfers):
        done_early.append(any(w.grad is not None and w.grad.any() for w in middle.parameters()))
        return post(transfers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", watch)
        runner.step(x, target=y)
    assert dist.get_rank() == 0 or done_early[-1] != splits


@pytest.mark.parametrize("name", STAGES)
@on_ranks(2)
def test_awkward_graphs(name):
    splits, function = STAGES[name]
    c, d = (nn.Parameter(each) for each in samples(2))
    lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True, dtype=torch.float64)
    middle = Custom(function, a=linear(), b=linear(), c=c, d=d, lstm=lstm)
    check_middle_stage(middle, splits=splits)


@on_ranks(2)
def test_hooks_after_accumulation_still_run():
    middle, calls = linear(), []
    middle.weight.register_post_accumulate_grad_hook(calls.append)
    check_middle_stage(middle, splits=False)
    assert len(calls) == 6 * dist.get_rank()


@on_ranks(2)
def test_a_compiled_stage():
    check_middle_stage(
        Custom(chain, a=linear(), b=linear()), splits=False, compile_with="aot_eager"
    )


def one_rank_runner(last):
    plan = pipeline.Schedule([["0F0", "1F0", "1I0", "0B0", "1W0"]])
    return with_unsplit(plan, [linear(), last])


@on_ranks(1)
def test_hooks_run_once_and_retained_gradients_are_not_doubled():
    calls, kept = [], []

    def watched(self, x):
        y = self.a(x)
        y.retain_grad()
        kept.append(y)
        y.register_hook(lambda _: calls.append("tensor"))
        y.grad_fn.register_prehook(lambda _: calls.append("node"))
        return self.b(y.tanh())

    last, (x, y) = Custom(watched, a=linear(), b=linear()), samples(3)
    runner, unsplit = one_rank_runner(last)
    last.b.register_full_backward_hook(lambda *_: calls.append("module"))
    last.a.weight.register_hook(lambda _: calls.append("weight"))
    runner.step(x, target=y)
    assert calls == ["module", "tensor", "node", "weight"]
    unsplit.step(x, target=y)
    unsplit.check(runner)
    torch.testing.assert_close(kept[0].grad, kept[1].grad)


@tw.kernel
def scale_kernel(x, weight, y):
    for rows in tw.tiles(x.shape[0]):
        y[rows, :] = x[rows, :] * weight[:]


@on_ranks(1)
def test_our_own_operators_run_their_backward_once_and_let_other_weights_wait():
    calls = []

    @tw.operator(scale_kernel)
    def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    @scaled.backward
    def _(x, weight, grad_y):
        calls.append("operator")
        return {"weight": (grad_y * x).sum(0), "x": grad_y * weight}

    last = Custom(lambda self, x: self.b(scaled(x, self.a.bias)), a=linear(), b=linear())
    runner, unsplit = one_rank_runner(last)
    last.b.weight.register_hook(lambda _: calls.append("weight"))
    x, y = samples(3)
    unsplit.check_step(runner, x, target=y)
    assert calls == ["operator", "weight", "operator"]  # the last is the unsplit model's


@on_ranks(1)
def test_a_kernel_that_returns_its_result():
    last = Custom(lambda self, x: self.b(rms_norm(x, self.a.bias)), a=linear(), b=linear())
    runner, unsplit = one_rank_runner(last)
    x, y = samples(3)
    unsplit.check_step(runner, x, target=y)


@on_ranks(1)
def test_a_hook_that_overwrites_a_waiting_gradient_is_refused():
    def overwritten(self, x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient.mul_(2))
        return x + self.a.bias

    runner, _ = one_rank_runner(Custom(overwritten, a=linear()))
    x, y = samples(3)
    with pytest.raises(tw.StaleTensorError, match="return a new tensor from the hook"):
        runner.step(x, target=y)
