"""Offloading to pinned memory. The order of its streams is also tested in C++, without a GPU."""

import contextlib

import pytest
import torch

import tilewright as tw
from offload.helpers import UNIT, assert_identical, assert_same_gradients, batch, chain, gradients
from tilewright import _core
from tilewright.offload import Offloader

LARGE = 1 << 24  # elements, whose copy takes far longer than a kernel does


def sines(x, depth=8, delay=0):
    for _ in range(depth):
        if delay:
            torch.cuda._sleep(delay)
        x = x.sin()
    return x.sum()


def test_pytorchs_storages_go_through_the_driver_and_return(double):
    """To the driver's double, the host's memory is the device's."""
    memory = []  # a real allocator would keep a freed block until the queued work had run

    def allocate(size):
        memory.append(bytearray(size))
        return torch.frombuffer(memory[-1], dtype=torch.uint8).untyped_storage()

    engine = _core.offload.Engine.in_pinned_memory(200, 0, allocate)
    engine.begin_forward(None, None)
    graph = [engine.save(allocate(100).fill_(value), "", 0) for value in range(6)]
    engine.end_forward(0)
    loaded = [saved.load(0) for saved in reversed(graph)]
    assert engine.report().bytes_read == 400  # a report waits for the device
    assert [set(storage.tolist()) for storage in reversed(loaded)] == [{n} for n in range(6)]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("units", [0, 3, 100])
def test_gradients_are_bit_identical(units, autocast):
    model, x, offloader = chain(12).cuda(), batch().cuda(), Offloader(units * UNIT, min_bytes=0)

    def loss_of():
        with torch.autocast("cuda", enabled=autocast):
            return model(x).sum()

    assert_same_gradients(loss_of, model.parameters(), offloader, steps=3)
    report = offloader.report("cuda")
    assert (report.bytes_read > 0) == (units < 100)
    assert report.peak_resident <= max(units, 1) * UNIT


@pytest.mark.gpu
@pytest.mark.parametrize("delay", [0, 20_000_000], ids=["slow copies", "slow kernels"])
@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize("units", [0, 3])
def test_copies_and_kernels_wait_for_each_other(units, side, delay):
    offloader = Offloader(units * LARGE * 4)
    with torch.cuda.stream(torch.cuda.Stream()) if side else contextlib.nullcontext():
        for step in range(3):  # with new values, so that what a buffer held before is wrong
            x = torch.linspace(step, step + 1, LARGE, device="cuda").requires_grad_()
            (actual,) = gradients(lambda x=x: sines(x, delay=delay), [x], offloader)
            assert torch.equal(actual, torch.autograd.grad(sines(x), x)[0])
    assert offloader.report().bytes_read >= 4 * x.nbytes


@pytest.mark.gpu
def test_a_tensor_of_another_stream_is_not_reused_too_soon():
    x = torch.ones(LARGE, device="cuda", requires_grad=True)
    loader, offloader = torch.cuda.Stream(), Offloader(0)
    for _ in range(2):  # the first pins memory and loads kernels, which waits
        with torch.cuda.stream(loader):
            data = torch.full((LARGE,), 2.0, device="cuda")
        torch.cuda.current_stream().wait_stream(loader)
        with offloader:
            (x * x).sum()  # the step has begun
            torch.cuda._sleep(500_000_000)
            loss = (x * data).sum()
            del data
        with torch.cuda.stream(loader):
            torch.full((LARGE,), 3.0, device="cuda")
        assert (torch.autograd.grad(loss, x)[0] == 2).all()


@pytest.mark.gpu
def test_device_memory_really_falls():
    x = torch.randn(LARGE // 8, device="cuda", requires_grad=True)

    def peak_growth(block):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(lambda: sines(x, 60), [x], block)
        return torch.cuda.max_memory_allocated() - before

    offloader = Offloader(4 * x.nbytes)
    assert max(peak_growth(offloader), peak_growth(offloader)) < 0.25 * peak_growth(None)


@pytest.mark.gpu
def test_a_fused_optimizer_step_is_noticed():
    model, x = chain(3).cuda(), batch().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(x).sum().backward()
    with Offloader(0, min_bytes=0, checksum=True):
        loss = model(x).sum()
    optimizer.step()
    with pytest.raises(tw.StaleTensorError, match=r"parameter '4\.weight'"):
        loss.backward()


@pytest.mark.gpu
def test_nothing_moves_while_a_graph_is_captured():
    x = torch.randn(1000, device="cuda", requires_grad=True)
    offloader, graph = Offloader(0, min_bytes=0), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        expected = gradients(lambda: sines(x), [x], offloader)
    with torch.cuda.graph(graph, stream=stream):
        with offloader:
            loss = sines(x)
        actual = torch.autograd.grad(loss, x)
    graph.replay()
    assert_identical(actual, expected)
