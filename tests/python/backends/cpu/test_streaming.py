"""A launch that is larger than the caches writes its outputs with streaming stores."""

import pytest
import torch

import tilewright as tw

BEYOND_THE_CACHE = 60 << 20  # bytes, among all of a launch's tensors


@tw.kernel
def scale_then_reverse(x, y, z):
    for rows in tw.tiles(x.shape[0]):
        y[rows, :] = 2 * x[rows, :]
    for row in tw.grid(x.shape[0]):
        z[row, :] = x[x.shape[0] - 1 - row, :]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_rows_at_every_alignment_are_written_and_their_neighbours_are_not(dtype):
    rows = BEYOND_THE_CACHE // 3 // 1021 // dtype.itemsize
    x = (torch.arange(1021) % 61).to(dtype) + (torch.arange(rows) % 3).to(dtype)[:, None]
    padded = torch.full((2, rows, 1023), 99, dtype=dtype)
    y, z = padded[:, :, 1:-1]
    scale_then_reverse(x, y, z)
    assert ".put(" in scale_then_reverse.source(x, y, z)
    assert torch.equal(y, 2 * x) and torch.equal(z, x.flip(0))
    assert (padded[:, :, [0, -1]] == 99).all()


def test_the_last_store_wins_whatever_its_kind_and_its_thread():
    @tw.kernel
    def overwrite(y):
        for row in tw.grid(y.shape[0]):
            y[row, :] = 1
            y[row, 3:] = 2  # not aligned, so not streamed
            y[row, 512:] = 3
        for row in tw.grid(y.shape[0]):
            y[y.shape[0] - 1 - row, 1000:] = 4

    y = torch.zeros(BEYOND_THE_CACHE // 4096, 1024)
    overwrite(y)
    assert ".put(" in overwrite.source(y)
    expected = torch.tensor([1.0] * 3 + [2] * 509 + [3] * 488 + [4] * 24)
    assert torch.equal(y, expected.expand_as(y))


def test_an_output_that_is_also_an_input_is_read_after_it_is_streamed():
    @tw.kernel
    def twice(x, y):
        for i in tw.tiles(x.shape[0]):
            y[i] = x[i] + 1
            y[i] = 2 * x[i]

    x = torch.arange(BEYOND_THE_CACHE // 8, dtype=torch.int32)
    expected = 2 * (x + 1)
    twice(x, x)
    assert ".put(" in twice.source(x, x)
    assert torch.equal(x, expected)


def test_an_output_that_is_read_again_stays_in_the_cache():
    @tw.kernel
    def double(x):
        for i in tw.tiles(x.shape[0]):
            x[i] = 2 * x[i]

    assert ".put(" not in double.source(torch.zeros(4))
