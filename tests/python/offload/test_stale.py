"""A tensor that changes between forward and backward is refused."""

import pytest
import torch

import tilewright as tw
from offload.helpers import (
    UNIT,
    WIDTH,
    assert_identical,
    batch,
    chain,
    gradients,
    needs_proc,
    open_files,
)
from tilewright.offload import Offloader


@pytest.fixture(params=[0, "1GB"])
def offloader(request):
    return Offloader(request.param, min_bytes=0)


def test_changing_v_in_the_smallest_case(offloader):
    w, v = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (0.6, -0.8))
    with offloader:
        loss = (v * torch.tanh(w * 1.3) - 0.25) ** 2 / 2
    with torch.no_grad():
        v += 1
    expected = r"float64 \(\) has changed .* MulBackward0: .* version 0, and is now at version 1"
    with pytest.raises(tw.StaleTensorError, match=expected):
        loss.backward()


OPTIMIZERS = [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_step(offloader, kind, options):
    model, x = chain(3), batch()
    optimizer = kind(model.parameters(), lr=0.1, **options)
    for _ in range(2):  # steps in their proper place raise nothing
        with offloader:
            loss = model(x).sum()
        loss.backward()
        optimizer.step()
    with offloader:
        loss = model(x).sum()
    version = model[4].weight._version
    optimizer.step()
    expected = rf"parameter '4.weight'.* at version {version}, .* version \d"
    with pytest.raises(tw.StaleTensorError, match=expected):
        loss.backward()


def test_stepping_other_parameters_raises_nothing(offloader):
    flat = torch.randn(3, WIDTH, WIDTH)
    used, neighbour, frozen = (torch.nn.Parameter(part.data) for part in flat)
    neighbour.grad = torch.ones_like(neighbour)
    with offloader:
        loss = (batch().requires_grad_() @ used @ frozen).sum()
    torch.optim.SGD([neighbour, frozen], fused=True).step()
    loss.backward()
    assert used.grad is not None


@pytest.mark.parametrize("min_bytes", [0, "1GB"])
@pytest.mark.parametrize("budget", [0, "1GB"])
def test_an_activation_changed_in_place(budget, min_bytes):
    with Offloader(budget, min_bytes=min_bytes):
        y = batch().requires_grad_().exp()
        y[3].mul_(2)
        loss = y.sum()
        del y
    with pytest.raises(tw.StaleTensorError, match=r"\(33, 31\) from ExpBackward0.* version 1"):
        loss.backward()


def test_a_backward_that_overwrites_what_it_saved(offloader):
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(2 * x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return context.saved_tensors[0].mul_(gradient).clone()

    with offloader:
        loss = Thrifty.apply(batch().requires_grad_()).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(tw.StaleTensorError):
        loss.backward()


WRITES = {"data": lambda t: t.data[2].add_(1), "numpy": lambda t: t.detach().numpy().fill(0)}


@pytest.mark.parametrize("budget", [0, "1GB"])
@pytest.mark.parametrize("victim", ["weight", "activation"])
@pytest.mark.parametrize("write", WRITES)
def test_the_checksum_catches_writes_that_no_counter_sees(write, victim, budget):
    model = chain(2)
    with Offloader(budget, min_bytes=0, checksum=True):
        hidden = model[:2](batch())
        WRITES[write](hidden if victim == "activation" else hidden.clone())
        loss = model[2:](hidden).sum()
        del hidden
    if victim == "weight":
        WRITES[write](model[2].weight)
    with pytest.raises(tw.StaleTensorError, match="checksum differs"):
        loss.backward()


@pytest.mark.parametrize("budget", [0, 3 * UNIT])
@needs_proc
def test_the_checksum_catches_corruption_on_disk(tmp_path, budget):
    with Offloader(budget, tmp_path, min_bytes=0, checksum=True):
        loss = chain(8)(batch()).sum()
    (path,) = open_files(tmp_path)
    with path.open("r+b") as file:
        file.write(b"\x55" * 8192)
    with pytest.raises(tw.StaleTensorError, match=r"cannot reload .* \(33, 31\).* is corrupt"):
        loss.backward()


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("budget", [0, "1GB"])
def test_batch_norm_may_run_several_forwards(budget, checksum):
    model, x = torch.nn.Sequential(chain(1), torch.nn.BatchNorm1d(WIDTH), chain(1)), batch()
    loss_of = lambda: sum(model(k * x).sum() for k in (1, 2, 3))  # noqa: E731
    actual = gradients(
        loss_of, model.parameters(), Offloader(budget, min_bytes=0, checksum=checksum)
    )
    assert_identical(actual, gradients(loss_of, model.parameters()))


def test_running_statistics_that_backward_does_use_are_checked():
    norm = torch.nn.BatchNorm1d(WIDTH).eval()
    with Offloader(0, checksum=True):
        loss = norm(batch()).sum()
    norm.train()(batch())
    with pytest.raises(tw.StaleTensorError, match=r"buffer 'running_(mean|var)'"):
        loss.backward()
