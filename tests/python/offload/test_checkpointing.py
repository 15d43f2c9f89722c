"""Selective checkpointing in the block."""

import contextlib
import functools
import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from offload.helpers import UNIT, assert_identical, batch, chain, gradients
from tilewright.offload import Offloader

PRODUCTS = [torch.ops.aten.addmm.default]
HOOKS_SEE_THE_CACHE = "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters
needs_the_choice = pytest.mark.skipif(not HOOKS_SEE_THE_CACHE, reason="PyTorch is too old")


def selectively(function, x, policy=PRODUCTS, may_change=False, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy, may_change)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts, **options)


@pytest.mark.parametrize(
    "choice", [None, *(pytest.param(each, marks=needs_the_choice) for each in (True, False))]
)
@pytest.mark.parametrize("budget", [0, 3 * UNIT])
def test_what_the_policy_saves_is_offloaded(choice, budget):
    model, x, offloader = chain(6), batch(), Offloader(budget, min_bytes=0)
    options = {} if choice is None else {"respect_saved_tensors_hooks": choice}

    def loss_of():
        return selectively(model[6:], selectively(model[:6], x, **options), **options).sum()

    expected = gradients(lambda: model(x).sum(), model.parameters())
    for _ in range(2):
        assert_identical(gradients(loss_of, model.parameters(), offloader), expected)
        report = offloader.report()
        assert (
            report.bytes_saved == (7 if HOOKS_SEE_THE_CACHE and choice is not False else 1) * UNIT
        )
        assert report.bytes_read >= report.bytes_saved - budget


@pytest.mark.parametrize("min_bytes", [0, "1GB"])
@pytest.mark.parametrize("where", ["outside", "inside", "nested"])
def test_a_policy_that_saves_everything(where, min_bytes):
    """Views, random numbers and operators with several results are cached too."""
    model = torch.nn.Sequential(chain(1), torch.nn.LayerNorm(31), chain(1))
    x, offloader = torch.randn(2, 17, 31), Offloader(0, min_bytes=min_bytes)
    noisy = lambda x: (model(x) * torch.rand_like(x)).sin()  # noqa: E731
    everything = functools.partial(selectively, policy=lambda *_, **__: True)
    region = functools.partial(everything, noisy) if where == "nested" else noisy
    run = functools.partial(checkpoint, use_reentrant=False) if where == "nested" else everything
    expected = gradients(lambda: noisy(x).sum(), model.parameters())
    if where == "inside":
        offloader.attach(model[0])
    block = None if where == "inside" else offloader
    assert_identical(gradients(lambda: run(region, x).sum(), model.parameters(), block), expected)


@pytest.mark.parametrize("min_bytes", [0, "1GB"])
def test_a_cached_tensor_that_changes(min_bytes):
    model, x = chain(1), batch()

    def slopes(block, may_change):
        changing = lambda x: model[0](x).mul_(2).sin()  # noqa: E731
        loss_of = lambda: selectively(changing, x, may_change=may_change).sum()  # noqa: E731
        return gradients(loss_of, model.parameters(), block)

    offloader = Offloader(0, min_bytes=min_bytes)
    with pytest.raises(tw.StaleTensorError if HOOKS_SEE_THE_CACHE else RuntimeError):
        slopes(offloader, False)
    assert_identical(slopes(offloader, True), slopes(contextlib.nullcontext(), True))


@needs_the_choice
def test_other_hooks_are_left_as_pytorch_has_them():
    refusal = pytest.raises(RuntimeError, match="respect_saved_tensors_hooks")
    with Offloader(0), torch.autograd.graph.save_on_cpu(), refusal:
        selectively(chain(1), batch())
