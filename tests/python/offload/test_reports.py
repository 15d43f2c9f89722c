"""Bugs that people have reported against other offloaders, each reduced to a test."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from offload.helpers import (
    UNIT,
    Storages,
    assert_identical,
    assert_same_gradients,
    batch,
    chain,
    gradients,
    needs_proc,
    open_files,
    worker_threads,
)
from support.processes import run_script
from tilewright.offload import Offloader


@pytest.mark.parametrize("units", [0, 2])
def test_a_view_of_a_reloaded_tensor_outlives_its_node(units):
    """meta-pytorch/torchtune#1867."""
    model, x = chain(6), batch()

    def loss_of():
        y = model[:2](x)
        for start in range(2, 12, 2):
            block = model[start : start + 2]
            y = checkpoint(lambda y, f=block: f(y) * y[:, :1] * y.T.T, y, use_reentrant=False)
        return y.sum()

    offloader = Offloader(units * UNIT, min_bytes=0)
    assert_same_gradients(loss_of, model.parameters(), offloader)
    with offloader:
        y = (2 * x.requires_grad_()).sin()
    view = y.grad_fn._saved_self[5:]
    del y
    gradients(loss_of, model.parameters(), offloader)
    assert_identical(view, 2 * x[5:])


def test_backward_starts_while_writes_are_running():
    """NVIDIA/Megatron-LM#7398. The C++ tests do the same with a store that is as slow as can be."""
    x = torch.randn(1 << 21, requires_grad=True)
    loss_of = lambda: (2 * x).sin().sin().sin().sin().sin().sum()  # noqa: E731
    assert_same_gradients(loss_of, [x], Offloader(3 * x.nbytes))


def test_a_padded_broadcast_mask_keeps_its_strides():
    """pytorch/pytorch#134995."""
    x = torch.randn(2, 3, 1, 361, requires_grad=True)
    padded = torch.randn(2, 1, 1, 368)
    offloader = Offloader(0, min_bytes=0)
    with offloader:
        y = x * padded.clone()[..., :361].expand_as(x)
    mask = y.grad_fn._saved_other
    assert (mask.stride(), mask.data_ptr() % 64) == ((368, 0, 368, 1), 0)
    assert_identical(mask, padded[..., :361].expand_as(x))
    assert offloader.report().bytes_read == padded.nbytes


def test_a_new_storage_at_an_old_address_is_no_duplicate(tmp_path):
    """huggingface/trl#6241. A new process maps a tensor this large, so its address recurs."""
    script = """
    import torch
    from tilewright.offload import Offloader

    x, offloader = torch.ones(10 << 20, requires_grad=True), Offloader(0)
    addresses = []

    def times(factor):
        other = torch.full_like(x, factor)
        addresses.append(other.data_ptr())
        return (x[:1] * other[:1] + x[:1] * other[1:2]).sum()

    with offloader:
        loss = sum(times(factor) for factor in range(1, 9))
    print(len(set(addresses)) < 8, offloader.report().bytes_written / x.nbytes)
    print(torch.autograd.grad(loss, x)[0][0].item())
    """
    assert run_script(tmp_path, script).split() == ["True", "8.0", "72.0"]


def test_a_view_that_is_the_last_holder_of_a_large_temporary():
    """deepspeedai/DeepSpeed#8387."""
    storages, x, offloader = Storages(), batch().requires_grad_(), Offloader(0, min_bytes=UNIT)
    with offloader:
        y = storages.watch(x.repeat(10, 1))[7, :2].expand(1000, 2).sin()
    assert storages.alive() == 0
    assert offloader.report().bytes_written == 10 * UNIT
    assert y.grad_fn._saved_self.stride() == (0, 1)


@pytest.mark.parametrize("units", [0, 4])
def test_unpacking_again(units):
    """pytorch/pytorch#82156."""
    model, x, offloader = chain(12), batch(), Offloader(units * UNIT, min_bytes=0)
    expected = gradients(lambda: model(x).sum(), model.parameters())
    with offloader:
        y = model(x)
        loss, node = y.sum(), y.grad_fn
        del y
    assert_identical([node._saved_result, node._saved_result], [model(x)] * 2)
    for _ in range(3):
        actual = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        assert_identical(actual, expected)
    assert offloader.report().peak_resident <= max(units, 1) * UNIT
    assert units == 0 or offloader.report().misses <= 4


@pytest.mark.parametrize("budget", [0, 2 * UNIT, "1GB"])
@needs_proc
def test_a_dropped_graph_frees_everything(tmp_path, budget):
    """pytorch/pytorch#115255. It needs no garbage collection."""
    gc.collect()
    storages, offloader = Storages(), Offloader(budget, tmp_path, min_bytes=0)
    with offloader:
        y = batch().requires_grad_()
        for _ in range(6):
            y = storages.watch(y.exp())
    assert len(open_files(tmp_path)) == (budget != "1GB")
    del y
    assert (storages.alive(), open_files(tmp_path), worker_threads()) == (0, [], 0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_input_of_a_compiled_function_changes(backend):
    """pytorch/pytorch#197887."""
    x, w = torch.randn(3, 4), torch.randn(4, 5, requires_grad=True)
    product = torch.compile(lambda x, w: x @ w, backend=backend)
    with Offloader(0, min_bytes=0):
        loss = product(x, w).sum()
    x.add_(1)
    with pytest.raises(tw.StaleTensorError, match=r"float32 .* version 0, and is now at version 1"):
        loss.backward()
