"""Small models for the offloader's tests, and ways to watch it from outside."""

import contextlib
import os
import pathlib
import resource
import sys
import weakref

import pytest
import torch

ROWS, WIDTH = 33, 31
UNIT = ROWS * WIDTH * 4  # the bytes of one of `chain`'s activations

# For a script that imports this module.
IMPORTABLE = {"PYTHONPATH": os.pathsep.join(sys.path)}

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it looks in /proc")


def chain(layers=8):
    pairs = ((torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(layers))
    return torch.nn.Sequential(*(module for pair in pairs for module in pair))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def gradients(loss_of, leaves, block=None):
    """With the same random numbers each time."""
    torch.manual_seed(1)
    with block or contextlib.nullcontext():
        loss = loss_of()
    return torch.autograd.grad(loss, list(leaves), allow_unused=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_gradients(loss_of, leaves, offloader, steps=2):
    """The second step follows a plan."""
    leaves = list(leaves)
    expected = gradients(loss_of, leaves)
    for _ in range(steps):
        assert_identical(gradients(loss_of, leaves, offloader), expected)


@contextlib.contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Storages:
    """Sees which storages are alive, without keeping them so."""

    def __init__(self):
        self._references = []

    def watch(self, tensor):
        self._references.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def alive(self):
        storages = {id(each): each for reference in self._references if (each := reference())}
        return sum(storage.nbytes() for storage in storages.values())


def _entries(folder, read):
    found = {}
    for entry in pathlib.Path(folder).iterdir():
        with contextlib.suppress(OSError):
            found[entry] = read(entry)
    return found


def open_files(folder, process="self"):
    """Paths by which the nameless files in `folder` can be opened."""
    targets = _entries(f"/proc/{process}/fd", os.readlink)
    return [path for path, target in targets.items() if target.startswith(f"{folder}/")]


def worker_threads():
    names = _entries("/proc/self/task", lambda task: (task / "comm").read_text())
    return list(names.values()).count("tw-offload\n")
