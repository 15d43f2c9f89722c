"""Offloading to pinned memory. The order of its streams is also tested in C++, without a GPU."""

import contextlib
import weakref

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


class DeviceMemory:
    """An allocator for the driver's double, with the counters of PyTorch's."""

    def __init__(self):
        self.blocks, self.current, self.peak, self.total = [], 0, 0, 0
        self.gauge = _core.offload.Gauge.of_allocator(lambda: (self.current, self.peak, self.total))

    def allocate(self, size):
        self.blocks.append(bytearray(size))  # queued work may use it after it is freed
        storage = torch.frombuffer(self.blocks[-1], dtype=torch.uint8).untyped_storage()
        self.current, self.total = self.current + size, self.total + size
        self.peak = max(self.peak, self.current)
        weakref.finalize(storage, self.free, size)
        return storage

    def free(self, size):
        self.current -= size


def test_a_cap_on_a_devices_allocator_holds_from_the_first_step(double):
    unit, memory = 1 << 20, DeviceMemory()
    cap = 20 * unit
    engine = _core.offload.Engine.in_pinned_memory(cap, 0, memory.allocate, memory.gauge)
    moved = []
    for _ in range(3):
        engine.begin_forward(None, None)
        engine.describe_forward([unit], 0, 0)
        graph = [engine.save(memory.allocate(unit), "", 0) for _ in range(24)]
        engine.end_forward(0)
        memory.allocate(3 * unit)  # the loss's temporary
        while graph:
            graph.pop().load(0)
        engine.end_backward(0)
        report = engine.fit_report()
        moved.append(report.activations.bytes_moved)
        assert report.temporary == 3 * unit and report.peak <= cap
    assert 10 * unit < memory.peak <= cap
    assert 0 < moved[-1] < moved[0]


def test_optimizer_state_goes_through_the_driver_and_returns(double):
    memory = DeviceMemory()
    store = _core.offload.StateStore.in_pinned_memory(0, memory.gauge, 0, memory.allocate)
    items = [store.adopt(memory.allocate(100).fill_(value)) for value in range(4)]
    for item in items:
        store.move_out(item, 0)
    store.flush(0)
    assert (store.bytes_moved, memory.current) == (400, 0)
    store.prefetch(items[:2], 0, items[2:], 0)
    assert memory.current == 200
    found = [store.get(item, 0) for item in items]
    double.synchronize()
    assert [set(storage.tolist()) for storage in found] == [{n} for n in range(4)]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_fit_holds_its_cap_with_the_same_weights(fused, autocast):
    def train(cap):
        torch.manual_seed(0)
        nn = torch.nn
        kinds = lambda: (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU(), nn.Dropout(0.1))  # noqa: E731
        model = nn.Sequential(*(each for _ in range(16) for each in kinds())).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fitted = cap and tw.fit(model, before + cap, optimizer)
        for _ in range(4):
            with torch.autocast("cuda", enabled=autocast):
                model(torch.randn(4096, 1024, device="cuda")).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        growth = torch.cuda.max_memory_allocated() - before
        assert not fitted or fitted.report().activations.bytes_read > 0
        return [each.detach().cpu() for each in model.parameters()], growth

    expected, plain = train(None)
    found, growth = train(plain // 2)
    assert growth <= plain // 2
    assert_identical(found, expected)


@pytest.mark.gpu
def test_recomputation_replays_the_devices_random_numbers():
    x = torch.randn(LARGE // 8, device="cuda", requires_grad=True)

    def loss_of():
        y = x
        for _ in range(24):
            y = torch.nn.functional.dropout(y.sin(), 0.1)
        return y.sum()

    offloader = Offloader(10 * x.nbytes, recompute=True)
    assert_same_gradients(loss_of, [x], offloader, steps=4)
    assert offloader.report("cuda").bytes_recomputed > 0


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
