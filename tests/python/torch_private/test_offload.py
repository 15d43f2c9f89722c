"""What the offloader assumes of PyTorch holds, and a PyTorch that breaks it is refused by name."""

import re
import types

import pytest
import torch
from torch.utils import checkpoint

import tilewright as tw
from offload.helpers import UNIT, assert_same_gradients, batch, chain
from tilewright._torch_private import (
    aliases,
    assumption,
    checkpointing,
    compiled_code,
    nodes,
    operations,
    optimizers,
    saved_tensors,
    storages,
)
from tilewright.offload import Offloader

MODULES = (
    aliases,
    checkpointing,
    compiled_code,
    nodes,
    operations,
    optimizers,
    saved_tensors,
    storages,
)
ASSUMPTIONS = {
    name: value
    for module in MODULES
    for name, value in vars(module).items()
    if hasattr(value, "_dynamo_marked_constant")
}


@pytest.fixture(autouse=True)
def first_use():
    assumption.verified.clear()


def refused(claim):
    return pytest.raises(tw.Error, match=f"{claim}.* PyTorch {re.escape(torch.__version__)}")


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_an_assumption_holds_and_draws_no_random_numbers(name):
    state = torch.get_rng_state()
    ASSUMPTIONS[name]()
    assert torch.equal(torch.get_rng_state(), state)


def train():
    model, x = torch.nn.Sequential(chain(2), torch.nn.BatchNorm1d(31)), batch()
    offloader = Offloader(0, min_bytes=0, checksum=True)
    with offloader:
        for _ in range(2):
            model(x).sum().backward()
    return offloader


def test_tensors_move_and_return():
    model, x, offloader = chain(4), batch(), Offloader(0, min_bytes=0)
    assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader)
    assert offloader.report().bytes_read == 4 * UNIT
    assert train().report().step == 2


use_count = torch._C._storage_Use_Count
CHANGES = {
    "a higher use count": (torch._C, "_storage_Use_Count", lambda s: use_count(s) + 1, "use count"),
    "a lower use count": (torch._C, "_storage_Use_Count", lambda s: use_count(s) - 1, "use count"),
    "a constant use count": (torch._C, "_storage_Use_Count", lambda _: 1, "use count"),
    "no use count": (torch._C, "_storage_Use_Count", None, "use count"),
    "one identity": (torch.UntypedStorage, "_cdata", 1, "identity"),
    "a constant version": (torch.Tensor, "_version", 0, "version counter"),
    "no count of tensors": (torch.Tensor, "_use_count", lambda _: 2, "reference counts"),
    "no base": (torch.Tensor, "_base", property(lambda _: None), "base"),
    "nothing has storage": (torch._C, "_has_storage", lambda _: False, "memory of their own"),
    "no conjugate bit": (torch._C, "_set_conj", lambda *_: None, "conjugate"),
    "never in backward": (torch._C, "_current_graph_task_id", lambda: -1, "in backward"),
    "no running node": (torch._C, "_current_autograd_node", lambda: None, "which node"),
    "no packed objects": (torch._C._autograd.SavedTensor, "data", property(id), "what hooks made"),
    "no sequence numbers": (torch._C._autograd, "_get_sequence_nr", lambda: 0, "newest node"),
    "no skipping": (torch._C._dynamo.eval_frame, "set_code_exec_strategy", None, "skip"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_pytorch_is_an_error(monkeypatch, change):
    *where, claim = CHANGES[change]
    monkeypatch.setattr(*where)
    with refused(claim):
        train()


def test_a_custom_function_gets_its_parameter():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x * weight.scale

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].scale, None

    x, weight = torch.ones(1, requires_grad=True), torch.nn.Parameter(torch.ones(1))
    weight.scale = 3
    with Offloader(0):
        y = Scale.apply(x, weight)
        y = checkpoint.checkpoint(lambda y, w: y * (y * w.scale), y, weight, use_reentrant=False)
    y.backward()
    assert x.grad == 54  # of 27 x^2


def test_selective_checkpointing():
    model, x = chain(2), batch()
    policy = lambda: checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: True)  # noqa: E731
    loss_of = lambda: checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=policy).sum()  # noqa: E731
    assert_same_gradients(loss_of, model.parameters(), Offloader(0, min_bytes=0))


def with_args_renamed(code):
    names = tuple("renamed" if name == "args" else name for name in code.co_varnames)
    inner = (with_args_renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_varnames=names, co_consts=tuple(inner))


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_compiled_function_whose_input_changes(monkeypatch, is_renamed):
    """It saves a view of the input, whose counter is its own."""
    from torch._functorch._aot_autograd.utils import make_boxed_func

    if is_renamed:
        apply = getattr(torch.autograd.Function.apply, "__func__", None)  # C++ in newer releases
        for caller in filter(None, (make_boxed_func, apply)):
            monkeypatch.setattr(caller, "__code__", with_args_renamed(caller.__code__))
    torch.compiler.reset()
    x, weight = batch(), torch.ones(31, 2, requires_grad=True)
    with Offloader(0):
        loss = torch.compile(lambda x, w: x @ w, backend="aot_eager")(x, weight).sum()
    if not is_renamed:
        x += 1
    with refused("`args`") if is_renamed else pytest.raises(tw.StaleTensorError):
        loss.backward()
