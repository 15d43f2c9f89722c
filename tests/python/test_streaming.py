"""A launch that is larger than the caches writes its outputs with streaming stores."""

import pytest
import torch

import tilewright as tw


@tw.kernel
def scale_then_reverse(x, y, z):
    for rows in tw.tiles(x.shape[0]):
        y[rows, :] = 2 * x[rows, :]
    for row in tw.grid(x.shape[0]):
        z[row, :] = x[x.shape[0] - 1 - row, :]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_rows_at_every_alignment_are_written_and_their_neighbours_are_not(dtype):
    x = torch.arange(1021).remainder(61).to(dtype).expand((20 << 20) // 1021 // dtype.itemsize, -1)
    x = x + torch.arange(len(x)).remainder(3).to(dtype)[:, None]
    padded = torch.full((2, len(x), 1023), 99, dtype=dtype)
    y, z = padded[:, :, 1:-1]
    scale_then_reverse(x, y, z)
    assert ".put(" in scale_then_reverse.source(x, y, z)
    assert torch.equal(y, 2 * x) and torch.equal(z, x.flip(0))
    assert (padded[:, :, [0, -1]] == 99).all()


def test_an_output_that_is_read_again_stays_in_the_cache():
    @tw.kernel
    def double(x):
        for i in tw.tiles(x.shape[0]):
            x[i] = 2 * x[i]

    assert ".put(" not in double.source(torch.zeros(4))
