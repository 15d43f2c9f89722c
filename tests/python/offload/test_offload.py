"""Offloading changes no gradient, and keeps to its budget."""

import contextlib
import json
import math
import random
import sys
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from offload.helpers import (
    IMPORTABLE,
    UNIT,
    WIDTH,
    Storages,
    assert_identical,
    assert_same_gradients,
    batch,
    chain,
    gradients,
    needs_proc,
)
from support import processes
from tilewright import ops
from tilewright.offload import Offloader, plan

BUDGETS = [0, 3 * UNIT, 1 << 30]


@pytest.fixture(params=BUDGETS)
def offloader(request):
    return Offloader(request.param, min_bytes=0)


def test_the_smallest_case():
    def loss_of(w, v, tanh=math.tanh, x=1.3):
        return (v * tanh(w * x) - 0.25) ** 2 / 2

    w, v = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (0.6, -0.8))
    offloader = Offloader(0, min_bytes=0)
    with offloader:
        loss = loss_of(w, v, torch.tanh, torch.tensor(1.3, dtype=torch.float64))
    loss.backward()
    assert offloader.report().bytes_read == 3 * 8  # x, the tanh and the difference
    expected = 0.46093092146088016, -0.5039975116966988
    assert (w.grad.item(), v.grad.item()) == pytest.approx(expected, abs=2e-16)
    h = 1e-6
    assert abs(w.grad - (loss_of(0.6 + h, -0.8) - loss_of(0.6 - h, -0.8)) / (2 * h)) < 1e-9
    assert abs(v.grad - (loss_of(0.6, -0.8 + h) - loss_of(0.6, -0.8 - h)) / (2 * h)) < 1e-9


MODELS = {
    "transformer": lambda: (
        torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        torch.randn(3, 17, 16),
    ),
    "convolutions": lambda: (
        torch.nn.Sequential(
            torch.nn.Conv2d(3, 5, 3),
            torch.nn.BatchNorm2d(5),
            torch.nn.ReLU(inplace=True),
            torch.nn.MaxPool2d(2),
            torch.nn.Conv2d(5, 4, 3),
            torch.nn.RReLU(),  # whose noise is saved before it is drawn
            torch.nn.Dropout(),
        ),
        torch.randn(2, 3, 13, 11).contiguous(memory_format=torch.channels_last),
    ),
    "gru": lambda: (torch.nn.GRU(5, 7, 2), torch.randn(6, 3, 5)),
    "lstm": lambda: (torch.nn.LSTM(5, 7), torch.randn(6, 3, 5)),
}


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_bit_identical(name, budget, checksum):
    model, x = MODELS[name]()
    offloader = Offloader(budget, min_bytes=0, checksum=checksum)
    assert_same_gradients(lambda: model(x)[0].sin().sum(), model.parameters(), offloader, steps=3)
    assert budget > 0 or offloader.report().bytes_read > 0


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    """Views, reuse, dead branches and values that the program holds on to."""
    weights = [torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(3)]
    x = batch()

    def loss_of():
        choose, values = random.Random(seed).choice, [x @ weights[0]]
        for _ in range(50):
            a, b = choose(values), choose(values)
            options = (
                lambda a, b: (a @ choose(weights)).tanh(),
                lambda a, b: a * b.sigmoid(),
                lambda a, b: a[:, 3:4].expand_as(b).sin() * b,
                lambda a, b: (a.T.cos() * b.T).T,
                lambda a, b: torch.cat([a, b], 1)[:, ::2].softmax(-1),
            )
            values.append(choose(options)(a, b))
            if len(values) > 4:
                values.pop(choose(range(4)))
        return values[-1].sum() + values[0].sum()

    budget = random.Random(seed).choice([0, 1, 2, 5, 9, 20]) * UNIT
    assert_same_gradients(loss_of, weights, Offloader(budget, min_bytes=0), steps=3)


def test_complex_views_keep_their_meaning(offloader):
    z = torch.randn(5, 7, dtype=torch.complex64, requires_grad=True)
    loss_of = lambda: ((z.exp().conj() * z.sin()).real * (2 * z).conj().imag).sum()  # noqa: E731
    assert_same_gradients(loss_of, [z], offloader)


def test_double_backward(offloader):
    model, x = chain(4), batch().requires_grad_()

    def penalty():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_same_gradients(penalty, model.parameters(), offloader)
    with offloader:
        y = model(x).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)  # this time outside the block
    actual = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
    assert_identical(actual, gradients(penalty, model.parameters()))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_several_forwards_outstanding(offloader, order):
    model, batches = chain(), [batch() for _ in order]
    expected = [gradients(lambda x=x: model(x).sum(), model.parameters()) for x in batches]
    for _ in range(3):
        losses = []
        for x in batches:
            with offloader:
                losses.append(model(x).sum())
        for index in order:
            actual = torch.autograd.grad(losses[index], list(model.parameters()))
            assert_identical(actual, expected[index])
    assert offloader.report().step == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(offloader, reentrant):
    model, x = chain(), batch().requires_grad_()
    results = []
    for block in contextlib.nullcontext(), offloader, offloader:
        model.zero_grad()
        with block:
            y = x
            for start in range(0, len(model), 4):
                y = checkpoint(model[start : start + 4], y, use_reentrant=reentrant)
        y.sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_identical(results[1:], [results[0]] * 2)
    assert offloader.report().bytes_saved == 3 * UNIT


def test_autocast_and_its_weight_copies():
    model, x, offloader = chain(4), batch(), Offloader(0, min_bytes=0)

    def loss_of():
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).sum()

    assert_same_gradients(loss_of, model.parameters(), offloader)
    report = offloader.report()
    assert report.stayed == {"autocast's weight copies": 3 * WIDTH * WIDTH * 2}
    assert report.bytes_written == 5 * UNIT // 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_models(backend):
    model, x = torch.nn.Sequential(chain(2), torch.nn.BatchNorm1d(WIDTH), chain(1)), batch()
    compiled = torch.compile(model, backend=backend)
    offloader = Offloader(0, min_bytes=0, checksum=True)
    loss_of = lambda: compiled(x).sum() + compiled(2 * x).square().sum()  # noqa: E731
    assert_same_gradients(loss_of, model.parameters(), offloader)
    assert offloader.report().bytes_read >= 6 * UNIT


def test_the_block_inside_a_compiled_function():
    model, x, offloader = chain(2), batch(), Offloader(0, min_bytes=0)

    @torch.compile(backend="aot_eager")
    def loss_of():
        with offloader:
            return model(x).sum()

    expected = gradients(lambda: model(x).sum(), model.parameters())
    assert_identical(gradients(loss_of, model.parameters()), expected)
    assert offloader.report().bytes_read == 2 * UNIT


def test_our_operators(offloader):
    model, x = chain(2), batch()
    assert_same_gradients(lambda: ops.gelu(2 * model(x)).sum(), model.parameters(), offloader)
    assert offloader.report().bytes_saved == 3 * UNIT


def test_distributed_data_parallel(tmp_path):
    source = """
    import os, torch, torch.distributed as dist
    from offload.helpers import assert_identical, batch, chain
    from tilewright.offload import Offloader

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{os.environ['MEET']}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model, x = torch.nn.parallel.DistributedDataParallel(chain()), batch()
    offloader = Offloader(10_000, min_bytes=0)
    results = []
    for step in range(4):
        if step == 1:
            offloader.attach(model.module)
        model.zero_grad()
        model(x).sum().backward()
        results.append([parameter.grad.clone() for parameter in model.parameters()])
    assert_identical(results[1:], [results[0]] * 3)
    assert offloader.report().bytes_read > 0
    dist.destroy_process_group()
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"MEET": tmp_path / "meet", "GLOO_SOCKET_IFNAME": loopback} | IMPORTABLE
    for rank in [processes.start(tmp_path, source, RANK=rank, **settings) for rank in (0, 1)]:
        processes.finish(rank)


def test_threads_can_share_an_offloader(offloader):
    model, x, results = chain(), batch(), []
    loss_of = lambda: model(x).sum()  # noqa: E731

    def train():
        results.extend(gradients(loss_of, model.parameters(), offloader) for _ in range(5))

    threads = [threading.Thread(target=train) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(results, [gradients(loss_of, model.parameters())] * 15)


@pytest.mark.parametrize("units", [0, 2, 3, 5, 9])
def test_the_budget_holds_in_forward_and_backward(units):
    """Seen from outside: by which storages are alive while each node runs."""
    storages, levels = Storages(), []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            levels.append(storages.alive())
            context.save_for_backward(storages.watch(x + 1))
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            storages.watch(*context.saved_tensors)
            levels.append(storages.alive())
            return 2 * gradient

    offloader, x = Offloader(units * UNIT, min_bytes=0), batch().requires_grad_()
    for _ in range(3):
        with offloader:
            y = x
            for _ in range(20):
                y = Double.apply(y)
        assert storages.alive() <= units * UNIT
        y.sum().backward()
        assert max(levels) <= offloader.report().peak_resident == max(units, 1) * UNIT
        assert storages.alive() == 0


def test_nothing_moves_if_everything_fits():
    model, x, offloader = chain(8), batch(), Offloader(9 * UNIT, min_bytes=0)
    for _ in range(2):
        gradients(lambda: model(x).sum(), model.parameters(), offloader)
        assert offloader.report().bytes_written == 0


def test_the_first_step_is_prefetched_and_later_ones_are_planned():
    model, x, offloader = chain(20), batch(), Offloader(6 * UNIT, min_bytes=0)
    reports = []
    for _ in range(3):
        gradients(lambda: model(x).sum(), model.parameters(), offloader)
        reports.append(offloader.report())
        assert reports[-1].prefetched >= 14
        assert reports[-1].misses == 0
        assert reports[-1].peak_resident <= 6 * UNIT
    assert [report.predicted_backward_wait is None for report in reports] == [True, False, False]
    assert reports[-1].bytes_written == reports[-1].bytes_read


def test_a_dead_branch_is_not_reloaded():
    """That it does not block prefetching depends on timing, and is tested in C++."""
    model, side, x, offloader = chain(12), chain(12), batch(), Offloader(4 * UNIT, min_bytes=0)
    for _ in range(2):
        with offloader:
            loss = model(x).sum()
            dead = side(x).sum()
        loss.backward()
    assert 0 < offloader.report().bytes_read <= 12 * UNIT
    assert dead.grad_fn


def test_the_recorded_order_is_followed():
    """Oldest first, which is not what a first step expects."""
    model, x, offloader = chain(6), batch(), Offloader(5 * UNIT, min_bytes=0)
    misses = []
    for _ in range(2):
        losses = []
        for _ in range(4):
            with offloader:
                losses.append(model(x).sum())
        for loss in losses:
            loss.backward()
        misses.append(offloader.report().misses)
    assert misses[0] > misses[1] == 0


@pytest.mark.parametrize("reload_at", [None, 0])
def test_a_schedule_gives_the_order_from_the_first_step(reload_at):
    planned = reload_at is not None
    model, x, offloader = chain(6), batch(), Offloader((100 if planned else 8) * UNIT, min_bytes=0)
    expected, losses = gradients(lambda: model(x).sum(), model.parameters()), []
    for position in range(4):
        offloader._reach(position)
        with offloader._forward(position + 4, position + 3 if planned else None):
            losses.append(model(x).sum())
    for position, loss in enumerate(losses, 4):
        offloader._reach(position)
        assert_identical(torch.autograd.grad(loss, list(model.parameters())), expected)
    report = offloader.report()
    assert report.misses == 0
    assert report.peak_resident <= offloader.budget
    assert report.prefetched >= (1 if planned else 16)


def test_shapes_and_depths_that_change():
    model, offloader = chain(12), Offloader(5 * UNIT, min_bytes=0)
    for rows, depth in (33, 24), (33, 24), (50, 24), (20, 10), (33, 24), (40, 16), (3, 24):
        part, x = model[:depth], batch(rows)
        assert_same_gradients(lambda p=part, x=x: p(x).sum(), part.parameters(), offloader, steps=1)
        assert offloader.report().peak_resident <= 5 * UNIT
    assert offloader.report().bytes_written == 0


def test_one_block_around_a_whole_loop():
    model, x, offloader = chain(), batch(), Offloader(3 * UNIT, min_bytes=0)
    with offloader:
        for _ in range(3):
            model(x).sum().backward()
    assert offloader.report().step == 3


def test_a_storage_is_moved_once_and_returns_with_its_views():
    def views(base):
        return base[3:, 5::2], base.T, base[7].expand(4, -1), base.view(torch.int16)

    def layouts(tensors):
        return [(t.shape, t.stride(), t.storage_offset(), t.data_ptr() % 64) for t in tensors]

    class Save(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(*views(x + 1))
            return x.sum()

    offloader, x = Offloader(0, min_bytes=0), batch(33)[:, :30].contiguous().requires_grad_()
    with offloader:
        y = Save.apply(x)
    restored, expected = y.grad_fn.saved_tensors, views(x.detach() + 1)
    assert_identical(restored, expected)
    assert layouts(restored) == layouts(expected)
    assert len({tensor.untyped_storage()._cdata for tensor in restored}) == 1
    assert offloader.report().bytes_written == offloader.report().bytes_read == x.nbytes


@pytest.mark.filterwarnings("ignore:.*(nested tensors|[Ss]parse)")
def test_the_report_says_why_tensors_stayed():
    layer, offloader = torch.nn.Linear(WIDTH, WIDTH), Offloader(0, min_bytes=100)
    x, sparse = batch(), torch.eye(33).to_sparse()
    borrowed = torch.from_numpy(batch().numpy())

    def loss_of():
        y = layer(torch.sparse.mm(sparse, layer(x) * borrowed))
        nested = torch.nested.as_nested_tensor([y[:2], y[2:5]]).sin()
        return nested.to_padded_tensor(0.0).sum().exp()

    assert_same_gradients(loss_of, layer.parameters(), offloader)
    stayed = offloader.report().stayed
    assert stayed.pop("sparse, nested and other special tensors") >= 33 * 4 + 5 * WIDTH * 4
    assert stayed == {
        "parameters": layer.weight.nbytes,
        "held elsewhere": 2 * UNIT,
        "small tensors": 4,
    }
    assert offloader.report().bytes_written == 2 * UNIT


def test_a_slice_of_a_large_data_set_does_not_use_up_the_budget():
    model, data, offloader = chain(4), batch(3300), Offloader(6 * UNIT, min_bytes=0)
    gradients(lambda: model(data[:33]).sum(), model.parameters(), offloader)
    assert offloader.report().bytes_written == 0
    assert offloader.report().stayed["held elsewhere"] == data.nbytes


def test_a_storage_object_that_the_program_holds_keeps_its_memory():
    """Code that manages memory itself, as FSDP does, could free it in the middle of a write."""
    x, offloader = batch().requires_grad_(), Offloader(0, min_bytes=0)
    with offloader:
        y = x.exp()
        storage, loss = y.untyped_storage(), y.sum()
        del y
    assert offloader.report().bytes_written == 0
    assert offloader.report().stayed == {"held elsewhere": storage.nbytes()}
    assert_identical(torch.autograd.grad(loss, x)[0], x.exp())


def test_the_report_and_its_trace():
    model, x, offloader = chain(8), batch(), Offloader(3 * UNIT, min_bytes=0)
    assert "Nothing" in str(offloader.report())
    assert json.loads(offloader.report().trace())
    for _ in range(2):
        gradients(lambda: model(x).repeat(2, 1).exp().sum(), model.parameters(), offloader)
    with offloader, torch.no_grad():
        model(x)

    report = offloader.report()
    assert (report.step, report.bytes_saved) == (2, 10 * UNIT)
    assert report.largest[0].name == "float32 (66, 31) from ExpBackward0"
    assert report.write_bandwidth > 0 < report.read_bandwidth
    assert "of a budget of 12 KiB" in str(report)
    assert "(predicted " in str(report)
    assert offloader.report("cpu").bytes_read == report.bytes_read
    events = json.loads(report.trace())["traceEvents"]
    reads = [event for event in events if event["ph"] == "X" and event["name"].startswith("read")]
    assert len(reads) == report.prefetched + report.misses
    levels = [event["args"]["allocated"] for event in events if event["ph"] == "C"]
    assert max(levels) == report.peak_resident
    assert plan(report.activations, budget="1GB", bandwidth="1GB/s").bytes_moved == 0
    assert plan(report.activations, budget=0, bandwidth="1GB/s").bytes_moved == 10 * UNIT


@needs_proc
def test_resident_memory_really_falls(tmp_path):
    """Blocks of this size come from glibc's heap, where their holes would stay resident."""
    source = """
    import re, torch
    from tilewright.offload import Offloader

    def memory(field):
        return int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) << 10

    x = torch.randn(1 << 20, requires_grad=True)
    x.sin().sum().backward()
    offloader = Offloader("16MiB")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = memory("VmRSS")
    for _ in range(2):
        with offloader:
            y = x
            for _ in range(100):
                y = y.sin()
        y.sum().backward()
    print((memory("VmHWM") - before) / (100 * x.nbytes))
    """
    assert float(processes.run_script(tmp_path, source)) < 0.25
