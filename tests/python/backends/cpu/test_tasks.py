"""Stands in for the runtime, and counts the tasks that generated code offers 64 threads."""

import ctypes
import subprocess
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_double, c_int, c_int64, c_void_p

import pytest
import torch

import tilewright as tw
from tilewright import _core

THREADS = 64


class View(Structure):
    _fields_ = (("data", c_void_p), ("shape", c_int64 * 8), ("strides", c_int64 * 8))


class Argument(Structure):
    _fields_ = (("tensors", POINTER(View)), ("value", c_int64))


class Scratch(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64))


Grow = CFUNCTYPE(c_bool, c_void_p, c_int, c_int64)
Parallel = CFUNCTYPE(c_bool, c_void_p, c_int64, c_double, c_void_p, c_void_p)


class Worker(Structure):
    _fields_ = (
        ("scratch", POINTER(Scratch)),
        ("grow", Grow),
        ("poll", c_void_p),
        ("parallel", Parallel),
        ("report", c_void_p),
        ("print", c_void_p),
        ("threads", c_int64),
        ("streams", c_bool),
    )


def first_tasks(folder, kernel, *tensors):
    """How many tasks the first parallel loop may run at once. None of them is run."""
    (folder / "kernel.cpp").write_text(kernel.source(*tensors))
    flags = ["-std=c++20", "-w", "-O1", "-march=native", "-shared", "-fPIC"]
    subprocess.run(
        [*_core.compiler().split(), *flags, "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True
    )
    counts, memory, slots = [], [], (Scratch * 16)()

    def grow(_, slot, size):
        memory.append(torch.empty(size + 1, dtype=torch.uint8))
        slots[slot] = Scratch(memory[-1].data_ptr(), size + 1)
        return True

    def parallel(_, count, *rest):
        counts.append(count)
        return False

    worker = Worker(scratch=slots, grow=Grow(grow), parallel=Parallel(parallel), threads=THREADS)
    views = [View(x.data_ptr(), tuple(x.shape), x.stride()) for x in tensors]
    arguments = (Argument * len(views))(*(Argument(ctypes.pointer(view), 1) for view in views))
    ctypes.CDLL(str(folder / "kernel.so")).tilewright_kernel(ctypes.byref(worker), arguments)
    return counts[0]


@tw.kernel
def product(a, b, c):
    for i, j in tw.tiles(c.shape):
        c[i, j] = a[i, :] @ b[:, j]


@tw.kernel
def column_max(x, out):
    for j in tw.tiles(x.shape[1], 16):
        out[j] = tw.max(x[:, j], axis=0)


@tw.kernel
def row_sums(x, out):
    for i in tw.grid(x.shape[0]):
        out[i] = tw.sum(x[i, :])


@tw.kernel
def embedding_gradient(dy, ids, table):
    for i in tw.tiles(ids.shape[0]):
        tw.accumulate(table, (ids[i], slice(None)), dy[i, :])


@tw.kernel
def weight_gradient(x, dy, dw):
    for i in tw.tiles(x.shape[0]):
        tw.accumulate(dw, ..., x[i, :].T @ dy[i, :])


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (product, [(512, 512)] * 3),
        (product, [(4096, 64), (64, 4096), (4096, 4096)]),
        (column_max, [(1024, 1024), (1024,)]),
        (embedding_gradient, [(8192, 512), (8192,), (32000, 512)]),
        (weight_gradient, [(32768, 2048), (32768, 1024), (2048, 1024)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_thread_has_a_task(tmp_path, kernel, shapes):
    tensors = [torch.empty(shape) for shape in shapes]
    if kernel is embedding_gradient:
        tensors[1] = tensors[1].long()
    assert first_tasks(tmp_path, kernel, *tensors) >= THREADS


def test_rows_of_a_transposed_matrix_are_merged_only_as_far_as_a_vector(tmp_path):
    assert first_tasks(tmp_path, row_sums, torch.empty(99, 1024).T, torch.empty(1024)) == THREADS
