"""Whatever is done with lazy logits gives what it gives with real ones."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from patching.tiny_models import expect_fusion


@pytest.fixture
def head():
    return torch.nn.Linear(5, 11, dtype=torch.float64)


def hidden():
    return torch.linspace(-2, 3, 120, dtype=torch.float64).sin().view(4, 6, 5).requires_grad_()


def results(head, use):
    x = hidden()
    result = use(head(x))
    (result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum().backward()
    found = result.detach(), x.grad, head.weight.grad, head.bias.grad
    head.zero_grad()
    return found


def loss_of(logits):
    logits = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1], reduction="none")


FUSED_STEPS = [
    lambda z: z * 1.7,
    lambda z: -2 * z,
    lambda z: z / 3,
    lambda z: z.contiguous(),
    lambda z: z.to(device=z.device, dtype=z.dtype),
    lambda z: z[None],
    lambda z: z[..., 1:, :] if z.shape[-2] > 1 else z,
    lambda z: z[..., :-1],
    lambda z: z[..., ::2] if z.shape[-1] > 8 else z,
    lambda z: z[-1] if z.ndim > 2 else z,
    lambda z: z.flatten(0, -2),
]
OTHER_STEPS = [
    torch.tanh,
    lambda z: z.mT.contiguous().mT,
    torch.Tensor.clone,
    lambda z: z + 1,
    lambda z: z * 0,
    lambda z: z.mul(z),
    lambda z: z[[0, 0]],
    lambda z: z.reshape(z.shape[-1], -1).repeat(1, 2),
    lambda z: torch.cat([z, z], -1),
    lambda z: z.div(2, rounding_mode="floor") + z,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_steps(head, seed):
    generator = random.Random(seed)
    steps = generator.choices(FUSED_STEPS + OTHER_STEPS * (seed % 2), k=5)
    if seed % 4 == 0:
        steps.insert(generator.randrange(5), torch.tanh)

    def use(logits):
        for step in steps:
            logits = step(logits)
        return loss_of(logits)

    expected = results(head, use)
    tw.patch(head)
    with expect_fusion(classes=11) if seed % 2 == 0 else torch.enable_grad():
        assert_close(results(head, use), expected, rtol=1e-10, atol=1e-12)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, make):
        return make(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def written_through_a_view(z):
    doubled, view = z * 2, z[1]
    view[:, 3] = 5
    return loss_of(z) + loss_of(doubled)


def hooked(z):
    z.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return loss_of(z)


def partly_without_grad(z):
    with torch.no_grad():
        frozen = z * 2
    return loss_of(frozen) * loss_of(z)


def read_without_grad(z):
    with torch.inference_mode():
        z.sum()
    return loss_of(z)


USES = {
    "function": lambda z: loss_of(Reverse.apply(z.tanh(), lambda x: x + 1)),
    "function that returns it": lambda z: loss_of(Reverse.apply(z, lambda x: x)),
    "function that returns a clone": lambda z: loss_of(Reverse.apply(z, lambda x: x.clone())),
    "function that returns a view": lambda z: loss_of(Reverse.apply(z, lambda x: x.view(x.shape))),
    "checkpoint": lambda z: torch.utils.checkpoint.checkpoint(loss_of, z, use_reentrant=False),
    "reentrant": lambda z: torch.utils.checkpoint.checkpoint(loss_of, z, use_reentrant=True),
    "written through a view": written_through_a_view,
    "in place": lambda z: loss_of(z.mul_(3)) + loss_of(z),
    "hooked": hooked,
    "partly without grad": partly_without_grad,
    "read without grad": read_without_grad,
    "twice": lambda z: loss_of(z) * loss_of(z / 2),
    "soft targets": lambda z: F.cross_entropy(z[0], z[1].softmax(-1)),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), torch.ones(4, 6).long()),
    "class weights": lambda z: F.cross_entropy(z[0], torch.arange(6), torch.arange(11.0).double()),
    "one row": lambda z: F.cross_entropy(z[0, 0], torch.tensor(3)),
    "by keyword": lambda z: torch.sum(input=z, dim=-1),
    "operator": lambda z: tw.ops.gelu(z),
    "compiled": lambda z: torch.compile(loss_of, backend="aot_eager")(z),
    "distribution": lambda z: torch.distributions.Categorical(logits=z).entropy(),
}


@pytest.mark.parametrize("name", USES)
def test_a_use(head, name):
    expected = results(head, USES[name])
    tw.patch(head)
    assert_close(results(head, USES[name]), expected, rtol=1e-10, atol=1e-12)


def test_a_tied_weight_gets_its_gradient_once_through_a_function(head):
    def gradient():
        return torch.autograd.grad(
            Reverse.apply(head(head.weight * 2), torch.sin).sum(), head.weight
        )

    expected = gradient()
    tw.patch(head)
    assert_close(gradient(), expected)


def test_a_function_after_a_write_is_refused(head):
    tw.patch(head)
    logits = head(hidden())
    logits.mul_(2)
    with pytest.raises(tw.StaleTensorError, match="changed in place"):
        Reverse.apply(logits, torch.sin).sum().backward()


def test_finite_differences_agree(head):
    tw.patch(head)
    assert torch.autograd.gradcheck(head, hidden()[0, :2])


def test_a_hidden_write_to_the_input_is_refused(head):
    tw.patch(head)
    logits = head(x := hidden())
    x.data += 1
    with pytest.raises(tw.StaleTensorError, match="have changed"):
        logits.sum()


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, z: z.retain_grad(),
        lambda loss, z: z.register_hook(print),
        lambda loss, z: torch.autograd.grad(loss, z, materialize_grads=True),
        lambda loss, z: loss.backward(inputs=[z]),
    ],
)
def test_the_gradient_of_fused_logits_is_refused(head, ask):
    tw.patch(head)
    logits = head(hidden())
    with pytest.raises(tw.ArgumentError, match="never exists"):
        ask(loss_of(logits).sum(), logits)


@tw.kernel
def first_row(x, out):
    out[:] = x[0, 0, :]


def through_a_kernel(logits):
    first_row(logits.detach(), out := torch.empty(11))
    return out.tolist()


@pytest.mark.parametrize(
    "read",
    [
        repr,
        torch.Tensor.tolist,
        lambda z: z.data.numpy().tolist(),
        lambda z: np.from_dlpack(z.detach()).tolist(),
        lambda z: torch.as_tensor(z, dtype=torch.float32).tolist(),
        lambda z: [row.tolist() for row in z],
        lambda z: copy.copy(z).tolist(),
        lambda z: (z.shape, z.stride(), z.dtype, z.requires_grad, len(z), z[:, 1:].is_contiguous()),
        through_a_kernel,
    ],
)
def test_reading(head, read):
    expected = read(head(hidden()))
    tw.patch(head)
    assert read(head(hidden())) == expected


def test_nothing_waits_for_the_collector(head):
    tw.patch(head)
    gc.disable()
    try:
        x = hidden() * 2
        logits = head(x)
        loss_of(logits).sum().backward()
        watched = weakref.ref(x), weakref.ref(logits.source)
        del x, logits
        assert [each() for each in watched] == [None, None]
        assert not head.weight._backward_hooks
    finally:
        gc.enable()


@pytest.mark.parametrize("use", [loss_of, torch.sin])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_is_as_frozen_as_it_was_at_the_call(head, use, is_trained):
    def toggled(layer):
        def use_later(logits):
            layer.weight.requires_grad_(not is_trained)
            result = use(logits)
            assert layer.weight.requires_grad != is_trained
            layer.weight.requires_grad_()
            return result

        layer.weight.requires_grad_(is_trained)
        return results(layer, use_later)

    expected = toggled(head)
    tw.patch(head)
    assert_close(toggled(head), expected)
