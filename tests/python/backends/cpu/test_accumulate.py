"""`accumulate` keeps lists of terms or copies of its target, and `atomic_add` takes vectors."""

import pytest
import torch

import tilewright as tw
from offload.helpers import needs_proc
from support.kernel_samples import assert_same, sample
from support.processes import run_script
from support.threads import assert_same_on_any_threads, threads


@tw.kernel
def add_rows(rows, ids, add: tw.Const, table):
    for i in tw.tiles(ids.shape[0], 8):
        add(table, (ids[i], slice(None)), rows[i, :], where=(ids[i] >= 0)[:, None])


# As (rows added, rows of the table, width): sparse, dense, and dense for only some groups.
SHAPES = [
    (300, 5000, 70),
    (5000, 70, 130),
    (3000, 40, 1031),
    (0, 9, 4),
    (50, 9, 0),
    (2000, 90000, 1),
]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int16], ids=str
)
def test_the_total_is_rounded_once(dtype):
    for count, height, width in SHAPES:
        # Multiples of 1/16, so that sums in float64 are exact in any order.
        rows = torch.randint(-2000, 2000, (count, width)).div(16).to(dtype)
        ids = torch.randint(height, (count,))
        ids[: count // 2 : 3] = -1
        table = sample((height, width), dtype)
        sums = (
            torch.zeros(height, width).double().index_add(0, ids[ids >= 0], rows[ids >= 0].double())
        )
        total = table.double() + sums
        expected = total.to(dtype) if dtype.is_floating_point else total.long().to(dtype)
        add_rows(rows, ids, tw.accumulate, table)
        assert_same(table, expected, (count, height, width))


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_no_bit_depends_on_the_threads(shape):
    count, height, width = shape
    scales = 10.0 ** torch.randint(-8, 8, (count, 1))
    rows, ids = sample((count, width), torch.float64) * scales, torch.randint(height, (count,))

    def gradient():
        table = torch.zeros(height, width, dtype=torch.float64)
        add_rows(rows, ids, tw.accumulate, table)
        return table

    assert_same_on_any_threads(gradient)


@pytest.mark.parametrize("add", [tw.accumulate, tw.atomic_add], ids=["accumulate", "atomic_add"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 1:71], lambda x: x[:, 1:141:2], lambda x: x.view(-1, 400).T[:, :70]],
    ids=["columns", "spaced", "transposed"],
)
def test_nothing_between_the_elements_of_a_view_is_touched(add, view):
    memory = torch.full((400, 150), -0.0)
    rows, ids = torch.randint(9, (900, 70)).float(), torch.randint(399, (900,))
    expected = memory.clone()
    view(expected).index_add_(0, ids, rows)
    add_rows(rows, ids, add, view(memory))
    assert torch.equal(memory.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.int32], ids=str
)
def test_atomic_rows_lose_no_term(dtype):
    rows, table = torch.ones(2000, 301, dtype=dtype), torch.zeros(2, 301, dtype=dtype)
    with threads(4):
        add_rows(rows, torch.arange(2000) % 2, tw.atomic_add, table)
    assert_same(table, torch.full_like(table, 1000))


def test_each_iteration_adds_to_one_tile_of_a_large_tensor():
    @tw.kernel
    def into_a_part(x, layer, out):
        for i in tw.tiles(x.shape[0], 2):
            tw.accumulate(out, (layer, slice(None, None, -1)), tw.sum(x[i, :], axis=0))

    x, out = torch.randint(9, (9001, 37)).float(), torch.ones(50000, 37)
    into_a_part(x, 777, out)
    assert_same(out[777], 1 + x.sum(0).flip(0))
    assert out.sum(dtype=torch.float64) == out.numel() + x.sum(dtype=torch.float64)


SPARSE = """
import numpy as np
import tilewright as tw

def peak():  # getrusage would give the parent's, which is larger
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

@tw.kernel
def add_rows(rows, ids, table):
    for i in tw.tiles(ids.shape[0]):
        tw.accumulate(table, (ids[i], slice(None)), rows[i, :])

rows, ids = np.ones((64, 256), np.float32), np.arange(64)
add_rows(rows, ids, np.zeros((64, 256), np.float32))
table = np.zeros((1 << 18, 256), np.float32)
before = peak()
add_rows(rows, ids, table)
assert table[:65].sum() == rows.size
print((peak() - before) >> 10)
"""


@needs_proc
def test_memory_follows_what_is_touched(tmp_path):
    assert int(run_script(tmp_path, SPARSE)) < 32  # MiB, where one copy would take 512
