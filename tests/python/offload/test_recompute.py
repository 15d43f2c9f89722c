"""Recomputation gives plain training's bits, and repeats no side effect.

The scenarios with buffers, random numbers and autocast follow public reports: pytorch/pytorch
96136, 121212, 141896, 26546 and 36383, and facebookresearch/fairscale 1199.
"""

import contextlib
import copy
import ctypes
import gc
import pickle
import random
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from offload.helpers import (
    UNIT,
    Storages,
    assert_identical,
    assert_same_gradients,
    batch,
    chain,
    disk_of,
    gradients,
)
from tilewright.offload import Offloader, plan

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot create a file")


class Recomputing:
    """An offloader with no disk and no budget, which recomputes whatever it can."""

    def __init__(self, folder):
        folder.mkdir()
        self.offloader = Offloader(0, folder, min_bytes=0, recompute=True)
        folder.rmdir()

    def __enter__(self):
        self.offloader.__enter__()
        # What cannot leave bounds what one recomputation may bring back.
        self.ballast = torch.ones(1 << 19, requires_grad=True).cumsum(0).sin().sum()

    def __exit__(self, *details):
        self.offloader.__exit__(*details)
        del self.ballast

    @property
    def recomputed(self):
        return self.offloader.report().bytes_recomputed


@pytest.fixture
def block(tmp_path):
    return Recomputing(tmp_path / "gone")


def assert_exact(loss_of, leaves, block, at_least=1):
    leaves = list(leaves)
    expected = gradients(loss_of, leaves)
    following = torch.rand(3)
    for _ in range(2):
        assert_identical(gradients(loss_of, leaves, block), expected)
        assert_identical(torch.rand(3), following)
        assert block.recomputed >= at_least


def image_layers(norm):
    layers = (nn.Conv2d(6, 6, 3, padding=1), norm, nn.ReLU(inplace=True), nn.Dropout2d(0.2))
    return nn.Sequential(
        *layers, nn.MaxPool2d(2), nn.Conv2d(6, 5, 1), nn.SiLU(), nn.Conv2d(5, 3, 1)
    )


MODELS = {
    "chain": lambda: (chain(), batch()),
    "batch norm": lambda: (image_layers(nn.BatchNorm2d(6)), torch.randn(3, 6, 13, 11)),
    "frozen batch norm": lambda: (
        image_layers(nn.BatchNorm2d(6).eval()),
        torch.randn(3, 6, 13, 11),
    ),
    "instance norm": lambda: (
        image_layers(nn.InstanceNorm2d(6, track_running_stats=True)),
        torch.randn(3, 6, 13, 11),
    ),
    "channels last": lambda: (
        image_layers(nn.GroupNorm(2, 6)).to(memory_format=torch.channels_last),
        torch.randn(3, 6, 13, 11).to(memory_format=torch.channels_last),
    ),
    "transformer": lambda: (
        nn.Sequential(*(nn.TransformerEncoderLayer(24, 3, 40, activation="gelu") for _ in "ab")),
        torch.randn(17, 3, 24),
    ),
    "reparametrised": lambda: (
        nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(31, 40)),
            nn.RReLU(),
            nn.utils.spectral_norm(nn.Linear(40, 40)).eval(),
            nn.RMSNorm(40),
            tw.nn.GELU(),
            nn.Linear(40, 3),
        ),
        batch(),
    ),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_buffers_are_those_of_plain_training(name, autocast, block):
    stock, x = MODELS[name]()
    torch.manual_seed(0)
    model, _ = MODELS[name]()

    def loss_of(each):
        with torch.autocast("cpu", enabled=autocast):
            return each(x).float().square().sum()

    for _ in range(2):
        expected = gradients(lambda: loss_of(stock), stock.parameters())
        assert_identical(gradients(lambda: loss_of(model), model.parameters(), block), expected)
        assert_identical(model.state_dict(), stock.state_dict())
        assert block.recomputed > 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_decoders_cache_is_appended_to_once(family, attention, block):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(family, intermediate_size=48, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    tokens, caches = torch.randint(50, (2, 19)), []

    def loss_of():
        output = model.train()(tokens, labels=tokens, use_cache=True)
        caches.append(output.past_key_values)
        return output.loss

    assert_exact(loss_of, model.parameters(), block, at_least=100_000)
    assert [cache.get_seq_length() for cache in caches] == [19] * 3


@pytest.mark.parametrize("runs_backward", [False, True])
def test_statistics_move_once(runs_backward, block):
    norm, x = nn.BatchNorm1d(2000), torch.tensor([[9.0], [11.0]]).repeat(1, 2000)
    with block:
        loss = norm(x).sin().sum()
    if runs_backward:
        loss.backward()
    assert block.recomputed >= x.nbytes
    assert (norm.running_mean == 1).all() and norm.num_batches_tracked == 1


def test_a_module_that_replaces_its_buffer(block):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", torch.zeros(31))

        def forward(self, x):
            y = (x + self.table).sin()
            self.length += len(x)
            self.table = self.table + 1
            return y

    x, stock, model = batch().requires_grad_(), Rotary(), Rotary()
    expected = gradients(lambda: stock(stock(x.exp())).sum(), [x])
    assert_identical(gradients(lambda: model(model(x.exp())).sum(), [x], block), expected)
    assert (model.length, model.table[0], block.recomputed) == (66, 2, 3 * UNIT)


def test_dropout_of_ones_has_its_result_as_gradient(block):
    x = torch.ones(4096, requires_grad=True)
    with block:
        y = F.dropout(x, 0.5)
    y.sum().backward()
    assert block.recomputed == x.nbytes
    assert_identical(x.grad, y.detach())


def test_private_generators_and_pythons_random_numbers(block):
    layers, x, generator = chain(), batch(), torch.Generator()

    def loss_of():
        generator.manual_seed(5)
        chooser, y = random.Random(3), x
        for layer in layers:
            if chooser.random() < 0.8:
                y = layer(y) * torch.rand(y.shape, generator=generator) + torch.randn_like(y)
        return y.sum()

    gradients(loss_of, layers.parameters())
    state = generator.get_state()
    assert_exact(loss_of, layers.parameters(), block, at_least=10 * UNIT)
    assert_identical(generator.get_state(), state)


def test_autocast_ends_before_a_backward_on_another_thread(block):
    layer, x, found = nn.Linear(31, 31), batch() * 1e5, []

    def loss_of():
        with torch.autocast("cpu", torch.bfloat16):
            return layer(layer(x).sin()).float().cos().sum()

    expected = gradients(loss_of, layer.parameters())
    with block:
        loss = loss_of()

    def backward():
        found.extend(torch.autograd.grad(loss, list(layer.parameters())))

    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()
    assert block.recomputed > 0
    assert_identical(tuple(found), expected)


def doubled_in_place(x, w):
    return (x * w).mul_(2).sin() + (x * w).exp().sin()


def input_changed_afterwards(x, w):
    y = x + w
    z = (y + 1).sin()
    y.mul_(2)
    return z + y.sin()


def written_through_a_view(x, w):
    y = x + w
    y[3:9, ::2].mul_(3)
    y[0] = 7
    return y.sin()


def weight_changed_afterwards(x, w):
    y = (x.sin() + w).sin()
    w.data.neg_()
    z = (x.cos() + w).sin()
    w.data.neg_()
    return y * z


def source_changed_through_data(x, w):
    y = x * w
    z = (y + 1).sin() + y.cos()
    y.data.round_()
    return z


def written_through_numpy(x, w):
    y = x + w
    y.detach().numpy()[0] = 5
    return y.sin().sin()


@tw.kernel
def fill_first_row(y):
    for i in tw.tiles(y.shape[1]):
        y[0, i] = 5.0


def written_by_a_kernel(x, w):
    mask = torch.zeros_like(x)
    fill_first_row(mask)
    return (x * w * mask).sin()


def scribble(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 64)


class Scribbles(torch.autograd.Function):
    """As some fused kernels do, it overwrites its input and tells nobody."""

    @staticmethod
    def forward(ctx, y):
        other = y.clone()
        scribble(y), scribble(other)
        ctx.save_for_backward(y.detach(), other)
        return y + other

    @staticmethod
    def backward(ctx, gradient):
        return gradient * sum(ctx.saved_tensors)


def written_in_a_custom_function(x, w):
    return Scribbles.apply(x + w).sin().sin()


def partly_filled(x, w):
    y = torch.empty(66, 31)
    y[:34] = x + w
    return y[:34].sin().sin()


def conjugated(x, w):
    return (torch.complex(x, w).conj() / 8).sin().sin().imag


def checkpointed(x, w):
    return checkpoint(lambda y: F.dropout(y.sin(), 0.3) * w, x.exp(), use_reentrant=False).sin()


def with_a_gradient_inside(x, w):
    y = (x * w).sin().cumprod(1).prod(0)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return (slope + w).sin().sin()


@pytest.mark.parametrize(
    "function",
    [
        doubled_in_place,
        input_changed_afterwards,
        written_through_a_view,
        weight_changed_afterwards,
        source_changed_through_data,
        written_through_numpy,
        written_by_a_kernel,
        written_in_a_custom_function,
        partly_filled,
        conjugated,
        checkpointed,
        with_a_gradient_inside,
    ],
    ids=lambda function: function.__name__,
)
def test_writes_are_replayed_exactly_or_not_at_all(function, block):
    x, w = (nn.Parameter(batch(34)) for _ in "xw")  # just too large to be copied at each use
    assert_exact(lambda: function(x, w).sum(), [x, w], block)


def test_a_weight_that_is_gathered_for_each_use(block):
    x, shard, w = batch(99).requires_grad_(), batch(99), nn.Parameter(batch(99))

    def loss_of():
        w.untyped_storage().resize_(shard.nbytes)
        with torch.no_grad():
            w.copy_(shard)
        y = (x.exp() + w).sin().sin()
        w.untyped_storage().resize_(0)
        return y.sum()

    assert_exact(loss_of, [x], block)


SENSITIVE = {
    "matmul": lambda: torch.randn(1, 5, 50) @ torch.randn(7, 50, 5),
    "batched matmul": lambda: torch.randn(7, 5, 50) @ torch.randn(1, 50, 5),
    "svdvals": lambda: torch.linalg.matrix_norm(torch.randn(4, 9, 9), "nuc"),
    "eigvals": lambda: torch.linalg.eigvals(torch.randn(9, 9)),
    "eigvalsh": lambda: torch.linalg.eigvalsh(torch.randn(9, 9)),
    "cross entropy": lambda: F.cross_entropy(
        torch.randn(999, 7),
        torch.randint(7, [999]),
        torch.rand(7),
        ignore_index=2,
        label_smoothing=0.3,
    ),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_operations_that_choose_another_algorithm_when_watched(name, block):
    results = []
    for each in contextlib.nullcontext(), block:
        torch.manual_seed(0)
        with each:
            results.append([SENSITIVE[name]() for _ in range(5)])
    assert_identical(*results)


def test_other_modes_still_see_those_operations(block):
    with block:
        pass
    with FlopCounterMode(display=False) as counter, torch.inference_mode():
        SENSITIVE["matmul"]()
    assert counter.get_total_flops() == 2 * 7 * 5 * 50 * 5


def test_a_change_that_nothing_can_see_is_refused(block):
    x = batch().requires_grad_()
    with block:
        y = x.exp() + 1
        scribble(y)
        loss = y.sin().sum()
        del y
    with pytest.raises(
        tw.StaleTensorError, match=r"float32 \(33, 31\).*other bits.*recompute=False"
    ):
        loss.backward()


@pytest.mark.parametrize(
    "change", [lambda w: w.data.add_(1), lambda w: w.untyped_storage().resize_(0)]
)
def test_a_weight_that_changes_before_backward_is_refused(change, block):
    x, w = batch(99).requires_grad_(), nn.Parameter(batch(99))
    with block:
        loss = (x.exp() + w).sin().sum()
    change(w)
    with pytest.raises(tw.StaleTensorError, match="other bits"):
        loss.backward()


def test_a_retained_graph_and_a_second_derivative(block):
    model, x = chain(), batch().requires_grad_()

    def results(each):
        with each:
            loss = model(x).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(first.square().sum() + loss, x), first

    assert_identical(results(block), results(contextlib.nullcontext()))
    assert block.recomputed >= 7 * UNIT


def test_one_block_round_the_whole_loop(block):
    stock, x = chain(), batch()
    model = copy.deepcopy(stock)
    for each, context in (stock, contextlib.nullcontext()), (model, block.offloader):
        optimizer = torch.optim.Adam(each.parameters())
        with context:
            for _ in range(3):
                each(x).prod(1).sum().backward()
                optimizer.step()
    assert block.recomputed > 0
    assert_identical(model.state_dict(), stock.state_dict())


def test_reloads_may_start_while_forward_is_recorded():
    model, x = chain(), batch().requires_grad_()

    def loss_of():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return model(slope).sum()

    offloader = Offloader(4 * UNIT, min_bytes=0, recompute=True)
    assert_same_gradients(loss_of, model.parameters(), offloader, steps=3)


def test_compiled_parts_stay_compiled(block):
    calls, model, x = [], chain(), batch()

    def counting(graph, _inputs):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    part = torch.compile(lambda y: y.sin() * 2, backend=counting)
    assert_exact(lambda: model(part(model(x))).sum(), model.parameters(), block)
    assert len(calls) == 3


def test_a_product_that_three_tensors_share_runs_once(block, monkeypatch):
    from tilewright.offload._replay import Replayer

    layer, x, replayed, run = nn.Linear(31, 93), batch(), [], Replayer._run
    monkeypatch.setattr(
        Replayer,
        "_run",
        lambda self, call, *rest: (replayed.append(call.operation), run(self, call, *rest)),
    )
    loss_of = lambda: sum((part * 2).sin() for part in layer(x).chunk(3, 1)).sum()  # noqa: E731
    assert_exact(loss_of, layer.parameters(), block, at_least=3 * UNIT)
    assert replayed.count(torch.ops.aten.addmm.default) == 2  # once a step


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_outlives_the_graph_or_waits_for_the_collector(runs_backward, block):
    model, x, storages = chain(), batch(), Storages()
    for layer in model:
        layer.register_forward_hook(lambda *call: storages.watch(call[-1]))
    gc.disable()
    try:
        with block:
            loss = model(x).sum()
        assert storages.alive() == 0
        source = weakref.ref(x.untyped_storage())
        if runs_backward:
            loss.backward()
        del loss, x
        assert source() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("units", [0, 2, 5, 11, 100])
def test_with_a_disk_the_budget_holds(units):
    model, x = chain(12), batch()
    offloader = Offloader(units * UNIT, min_bytes=0, recompute=True)
    expected = gradients(lambda: model(x).sum(), model.parameters())
    for _ in range(4):
        assert_identical(gradients(lambda: model(x).sum(), model.parameters(), offloader), expected)
        assert offloader.report().peak_resident <= max(units, 1) * UNIT


@pytest.mark.filterwarnings("ignore:.*File too large")
def test_a_plan_for_a_full_disk_recomputes_within_the_budget():
    model, x, offloader = chain(24), batch(), Offloader(14 * UNIT, min_bytes=0, recompute=True)
    with disk_of(0):
        for _ in range(3):
            gradients(lambda: model(x).sum(), model.parameters(), offloader)
    report = offloader.report()
    assert report.peak_resident <= report.budget < report.bytes_saved
    assert "recomputed" in repr(report) and "recompute" in report.trace()
    assert plan(report.activations, budget=14 * UNIT, bandwidth=1).bytes_moved == 0


def test_a_copy_keeps_the_setting():
    assert "recompute=True" in repr(pickle.loads(pickle.dumps(Offloader(0, recompute=True))))
