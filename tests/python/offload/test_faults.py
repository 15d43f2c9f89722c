"""Bad settings, failing disks and interruptions."""

import contextlib
import gc
import os
import pathlib
import signal
import warnings

import numpy as np
import pytest
import torch

import tilewright as tw
from offload.helpers import (
    IMPORTABLE,
    UNIT,
    assert_identical,
    assert_same_gradients,
    batch,
    chain,
    disk_of,
    gradients,
    needs_proc,
    open_files,
    worker_threads,
)
from support import processes
from tilewright import _core
from tilewright.offload import Offloader

SIZES = {
    "2GB": 2_000_000_000,
    "2 gb": 2_000_000_000,
    "1.5 GiB": 3 << 29,
    "512m": 512 << 20,
    "512Mi": 512 << 20,
    " 64 kB\n": 64_000,
    ".5k": 512,
    "1e9": 10**9,
    "1_000 bytes": 1000,
    "512b": 512,
    "0": 0,
    "1TiB": 1 << 40,
    12345: 12345,
    2e9: 2_000_000_000,
    np.int64(7): 7,
}


@pytest.mark.parametrize("size", SIZES, ids=repr)
def test_sizes_as_people_type_them(size):
    assert Offloader(size).budget == SIZES[size]


NOT_SIZES = ["", "GB", "-1GB", "2 GB 3", "2 G B", "1,5GB", "50%", "2 gigs", "1.5", "0x10", "1e30"]
NOT_SIZES += ["٣GB", "\ud800", "1\0", -1, 0.5, float("nan"), float("inf"), 10**40, True, None, [1]]


@pytest.mark.parametrize("size", NOT_SIZES, ids=ascii)
def test_anything_else_is_refused_with_an_example(size):
    with pytest.raises(tw.ArgumentError, match=r'budget is .*"1.5 GiB"'):
        Offloader(size)
    with pytest.raises(tw.ArgumentError, match="min_bytes is"):
        Offloader(0, min_bytes=size)


def test_a_folder_that_cannot_be_used(tmp_path):
    (tmp_path / "file").touch()
    for folder in tmp_path / "absent", tmp_path / "file", "/proc":  # not even root writes there
        with pytest.raises(tw.ArgumentError, match=f"exists and is writable.*{folder}"):
            Offloader(0, folder)
    for nonsense in 3, "", "a\0b":
        with pytest.raises(tw.ArgumentError, match="give a folder"):
            Offloader(0, nonsense)


@pytest.mark.skipif(not _core.offload.is_in_memory(pathlib.Path("/dev/shm")), reason="no tmpfs")
def test_a_folder_in_ram_gets_a_warning_and_is_never_the_default(monkeypatch):
    model, x = chain(), batch()
    with pytest.warns(RuntimeWarning, match="held in RAM"):
        offloader = Offloader(0, "/dev/shm", min_bytes=0)
    assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader)
    before = open_files("/dev/shm")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    default = Offloader(0, min_bytes=0)
    gradients(lambda: model(x).sum(), model.parameters(), default)
    assert default.report().bytes_read > 0
    assert open_files("/dev/shm") == before != []


@needs_proc
def test_one_private_file_is_reused_and_goes_with_the_offloader(tmp_path):
    model, x, offloader = chain(), batch(), Offloader(0, tmp_path, min_bytes=0)
    for _ in range(10):
        gradients(lambda: model(x).sum(), model.parameters(), offloader)
    (path,) = open_files(tmp_path)
    status = path.stat()
    assert status.st_size <= 8 * 8192
    assert (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)
    del offloader
    assert open_files(tmp_path) == []


@pytest.mark.parametrize("budget", [0, 3 * UNIT])
@pytest.mark.parametrize("size", [0, 21_000])
def test_a_full_disk_keeps_tensors_in_memory_and_warns_once(size, budget):
    model, x, offloader = chain(12), batch(), Offloader(budget, min_bytes=0)
    with warnings.catch_warnings(record=True) as caught, disk_of(size):
        warnings.simplefilter("always")
        assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader, steps=3)
    (warning,) = caught
    assert "File too large" in str(warning.message)
    assert offloader.report().bytes_written <= size
    assert offloader.report().peak_resident > 6 * UNIT
    assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader)
    assert offloader.report().peak_resident <= max(budget, UNIT)


def test_a_folder_that_has_since_been_removed(tmp_path):
    (tmp_path / "gone").mkdir()
    model, x, offloader = chain(), batch(), Offloader(0, tmp_path / "gone", min_bytes=0)
    (tmp_path / "gone").rmdir()
    with pytest.warns(RuntimeWarning, match="cannot create a file"):
        assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader)


@pytest.mark.parametrize("planned", [False, True])
@needs_proc
def test_a_failed_read_raises_and_can_be_tried_again(tmp_path, planned):
    model, x, offloader = chain(12), batch(), Offloader(0, tmp_path, min_bytes=0)
    expected = gradients(lambda: model(x).sum(), model.parameters(), offloader if planned else None)
    with offloader:
        loss = model(x).sum()
    (path,) = open_files(tmp_path)
    contents = path.read_bytes()
    os.truncate(path, len(contents) // 2)
    with pytest.raises(tw.Error, match=r"cannot reload the tensor float32 .* ends early"):
        loss.backward(retain_graph=True)
    path.write_bytes(contents)
    assert_identical(torch.autograd.grad(loss, list(model.parameters())), expected)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("stop", [fail, lambda: signal.raise_signal(signal.SIGINT)])
@needs_proc
def test_an_interrupted_forward_leaves_nothing_behind(tmp_path, stop, attached):
    gc.collect()
    model, x, offloader = chain(), batch(), Offloader(2 * UNIT, tmp_path, min_bytes=0)
    if attached:
        offloader.attach(model)
    block = contextlib.nullcontext() if attached else offloader
    gradients(lambda: model(x).sum(), model.parameters(), block)
    trap = model[-1].register_forward_hook(lambda *_: stop())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with block:
            model(x)
    except (ZeroDivisionError, KeyboardInterrupt):
        assert worker_threads() == 0  # though the traceback still holds the graph
    finally:
        signal.signal(signal.SIGINT, previous)
        trap.remove()
    gc.collect()
    assert open_files(tmp_path) == []
    x.clone().requires_grad_().exp()
    assert offloader.report().step == 2  # the hooks are gone
    assert_same_gradients(lambda: model(x).sum(), model.parameters(), offloader)


@needs_proc
def test_forks_and_a_kill(tmp_path):
    source = """
    import os, warnings, torch
    from offload.helpers import *
    from tilewright.offload import Offloader

    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    model, x = chain(), batch()
    offloader = Offloader(2 * UNIT, os.environ["FOLDER"], min_bytes=0)
    with offloader:
        loss = model(x).sum()
    if os.fork() == 0:
        del loss
        with offloader:
            other = model(2 * x).sum()
        os._exit(offloader.report().bytes_written == 0)
    assert os.wait()[1] == 0
    actual = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_identical(actual, gradients(lambda: model(x).sum(), model.parameters()))
    print("ready")
    input()
    """
    folder = tmp_path / "spill"
    folder.mkdir()
    with processes.start(tmp_path, source, FOLDER=folder, **IMPORTABLE) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        assert len(open_files(folder, process.pid)) == 1
        process.kill()
    assert list(folder.iterdir()) == []
