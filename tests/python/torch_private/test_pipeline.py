"""The private PyTorch API that the Runner uses behaves as assumed."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from tilewright._torch_private import (
    aliases,
    allocations,
    assumption,
    autograd_graph,
    dynamo,
    trees,
    version_counters,
)


def test_every_assumption_holds():
    autograd_graph.require_graphs()
    assert version_counters.edit_count(aliases.editable_alias(torch.ones(2)).add_(1)) == 1
    assert trees.flatten({"a": (1,)})[0] == [("['a'][0]", 1)]
    module = torch.nn.Identity()
    assert dynamo.uncompiled(torch.compile(module, backend="eager")) is module
    with allocations.counting_bytes(torch.device("cpu")) as changes:
        kept = torch.ones(100).neg()
    assert sum(changes) == kept.nbytes


def test_flattening_does_not_keep_the_predicate_alive():
    def is_leaf(_):
        return False

    reference = weakref.ref(is_leaf)
    gc.disable()
    try:
        trees.flatten([1], is_leaf)
        del is_leaf
        assert reference() is None
    finally:
        gc.enable()


def test_a_broken_assumption_names_the_version(monkeypatch):
    monkeypatch.setattr(torch.autograd.graph, "_engine_run_backward", lambda *_, **__: None)
    assumption.verified.clear()
    with pytest.raises(tw.Error, match="called by hand") as refusal:
        autograd_graph.require_graphs()
    assert str(torch.__version__) in str(refusal.value)


def test_kinds_of_checkpoint_are_told_apart():
    x = torch.ones(2, requires_grad=True)
    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for options, is_plain in (({}, True), ({"context_fn": selective}, False)):
        node = checkpoint(torch.sin, x, use_reentrant=False, **options).grad_fn
        (saved,) = autograd_graph.saves_under_hooks(node)
        assert autograd_graph.is_plain_checkpoint(saved.unpack_hook) == is_plain
    y = checkpoint(torch.sin, x, use_reentrant=True)  # in PyTorch 2.10 it keeps its node alive
    assert autograd_graph.runs_a_whole_pass(y.grad_fn)


def test_finishing_nodes_recomputes_a_checkpoint_once():
    x, a, b = (torch.full((2,), value, requires_grad=True) for value in (2.0, 3.0, 5.0))
    calls = []

    def product(x):
        calls.append(None)
        return x * a * b

    y = checkpoint(product, x, use_reentrant=False)
    second, first = y.grad_fn, y.grad_fn.next_functions[0][0]
    autograd_graph.finish_nodes([(second, [torch.ones(2)], [1]), (first, [b.detach()], [1])])
    assert (len(calls), x.grad, a.grad.tolist(), b.grad.tolist()) == (2, None, [10, 10], [6, 6])
