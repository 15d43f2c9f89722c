"""The staged GELU example, and the helper that plans its launch."""

import pytest
import torch
import torch.nn.functional as F

import gelu_staged as example
import tilewright as tw
from support.kernel_samples import FLOATS, assert_near
from support.paths import DOCS

DEVICES = [
    tw.Device(),
    tw.Device(3, copy_alignment=64, preferred_copy_bytes=2048),
    tw.Device(64, copy_alignment=48, local_bytes=4096),
    tw.Device(1, copy_alignment=1, preferred_copy_bytes=1, copy_latency=0),
]


def inputs(n, dtype=torch.float32):
    x = torch.linspace(-2, 2, n, dtype=dtype)
    return x, torch.full_like(x, torch.nan), F.gelu(x.double(), approximate="tanh")


@pytest.mark.parametrize("n", [0, 1, 63, 129, 16384, 1_000_003])
def test_lengths(run, n):
    x, y, exact = inputs(n)
    run(example.gelu_staged, x, y, *example.plan(n, 4, tw.Device(cores=8)))
    torch.testing.assert_close(y.double(), exact, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("dtype", "depth"), list(zip(FLOATS, [2, 1, 3, 2], strict=True)))
def test_types_and_depths(run, dtype, depth):
    x, y, exact = inputs(1031, dtype)
    run(example.gelu_staged, x, y, 64, 3, depth)
    assert_near(y, exact)


@pytest.mark.parametrize("device", DEVICES, ids=repr)
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_plan_passes_on_its_device_and_moves_no_padding(device, dtype):
    for n in [0, 1, 63, 129, 5000, 100_003]:
        x, y, exact = inputs(n, dtype)
        tile, cores = example.plan(n, x.itemsize, device)
        assert tile * x.itemsize % device.copy_alignment == 0
        assert 1 <= cores <= device.cores
        report = example.gelu_staged.check(x, y, tile, cores, device=device, expect={"y": exact})
        assert report.bytes_read == report.bytes_written == n * x.itemsize
        assert report.scratch_bytes <= device.local_bytes


@pytest.mark.parametrize("device", DEVICES[:3], ids=repr)
def test_short_inputs_get_smaller_copies_and_fewer_cores(device):
    short_tile, few_cores = example.plan(20, 4, device)
    long_tile, all_cores = example.plan(1_000_003, 4, device)
    assert (few_cores, all_cores) == (1, device.cores)
    assert 4 * short_tile < device.preferred_copy_bytes <= 4 * long_tile


def test_a_device_that_cannot_hold_the_buffers():
    with pytest.raises(tw.ArgumentError, match="159 local bytes cannot hold"):
        example.plan(100, 4, tw.Device(local_bytes=159))


def test_it_draws_the_pictures_of_the_manual(tmp_path, capsys):
    example.main(tmp_path)
    assert "Modelled timeline" in capsys.readouterr().out
    for name in ("gelu_staged_depth_1.svg", "gelu_staged_depth_2.svg"):
        shown = DOCS / "images" / name
        assert (tmp_path / name).read_bytes() == shown.read_bytes()
