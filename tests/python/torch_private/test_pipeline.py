"""The private PyTorch API that the Runner uses behaves as assumed."""

import functools
import gc
import weakref

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from pipeline.ranks import on_ranks
from tilewright._torch_private import (
    aliases,
    allocations,
    assumption,
    autograd_graph,
    dynamo,
    module_calls,
    sharded_gradients,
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


def test_earlier_garbage_is_not_taken_off_a_count():
    cpu = torch.device("cpu")
    with allocations.counting_bytes(cpu):
        cycle = [torch.ones(1000)]
    cycle.append(cycle)
    with allocations.counting_bytes(cpu) as changes:
        del cycle
        many = [[] for _ in range(100_000)]  # enough to start a collection
    assert many and sum(changes) == 0 and gc.isenabled()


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


def test_a_call_is_taken_over_ahead_of_hooks_and_of_compiled_code():
    module = torch.nn.Identity()
    module.register_forward_hook(lambda _module, _arguments, output: output + 1)
    for compiles in (False, True):
        if compiles:
            module.compile(backend="eager")
        before = dict(vars(module))
        with module_calls.intercepted([module], lambda _, call, args, kwargs: (call(*args), args)):
            assert module(torch.zeros(())) == (1, (0,))
        assert vars(module) == before


@on_ranks(2)
def test_sharded_gradients_wait_until_the_pass_is_finished():
    layer, rank = torch.nn.Linear(1, 2, bias=False), torch.distributed.get_rank()
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    layer.set_requires_gradient_sync(False)
    for _ in range(2):
        layer(torch.full((1,), 1.0 + rank)).sum().backward()
    assert layer.weight.grad is None
    layer.set_requires_gradient_sync(True)
    sharded_gradients.finish_backward(layer)
    assert layer.weight.grad.full_tensor().tolist() == [[3], [3]]  # the mean of 2 and 4
