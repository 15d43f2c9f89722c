"""`tw.sort` and `tw.topk`, against PyTorch's stable sort."""

import math

import pytest
import torch

import tilewright as tw
from support.kernel_samples import DTYPES, SPECIAL, assert_same, sample


@tw.kernel
def sort(x, values, indices, axis: tw.Const[int], descending: tw.Const[bool]):
    values[...], indices[...] = tw.sort(x[...], axis, descending)


@tw.kernel
def topk(x, k, values, indices):
    for i in tw.tiles(x.shape[0]):
        values[i, :], indices[i, :] = tw.topk(x[i, :], k)


def with_ties(shape, dtype):
    x = sample(shape, dtype)
    if dtype.is_floating_point:
        few = torch.tensor([*SPECIAL, -math.nan], dtype=dtype)
    elif dtype == torch.bool:
        return x
    else:
        few = torch.tensor([0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    return torch.where(torch.rand(shape) < 0.5, x, few[torch.randint(len(few), shape)])


def assert_sorted(x, values, indices, axis, descending):
    expected = x.sort(stable=True, dim=axis, descending=descending)
    count = indices.shape[axis]
    assert_same(indices, expected.indices.narrow(axis, 0, count), x.shape)
    assert_same(values, expected.values.narrow(axis, 0, count), x.shape)
    assert_same(
        values.double().nan_to_num().signbit(),
        x.gather(axis, indices).double().nan_to_num().signbit(),
    )


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sort(run, dtype, descending):
    for shape in [(2, 0), (0, 5), (2, 1), (3, 2), (3, 17), (2, 64), (1, 300)]:
        x = with_ties(shape, dtype)
        values, indices = torch.empty_like(x), torch.empty(shape, dtype=torch.int64)
        run(sort, x, values, indices, -1, descending)
        assert_sorted(x, values, indices, -1, descending)


@pytest.mark.parametrize("axis", [0, 1])
def test_sort_along_an_outer_axis_and_in_place(run, axis):
    x = with_ties((5, 19, 7), torch.float32)
    before, indices = x.clone(), torch.empty(x.shape, dtype=torch.int64)
    run(sort, x, x, indices, axis, True)
    assert_sorted(before, x, indices, axis, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_topk(run, dtype):
    for n, k in [
        (0, 0),
        (5, 0),
        (1, 1),
        (33, 1),
        (33, 33),
        (128, 8),
        (131, 9),
        (700, 50),
        (700, 150),
    ]:
        x = with_ties((3, n), dtype)
        x[1], x[2] = sample(n, dtype), sample(n, dtype).sort().values
        values, indices = x.new_empty(3, k), torch.empty(3, k, dtype=torch.int64)
        run(topk, x, k, values, indices)
        assert_sorted(x, values, indices, -1, True)


def test_k_may_be_a_literal_or_come_from_data(run):
    @tw.kernel
    def kernel(x, ks, best, sums):
        best[...] = tw.topk(x[...], 1, axis=0)[1]
        for i in tw.grid(x.shape[0]):
            sums[i] = tw.sum(tw.topk(x[i, :], k=ks[i])[0])

    x, ks = torch.randint(99, (4, 40)), torch.tensor([0, 1, 7, 40])
    best, sums = x.new_empty(1, 40), x.new_empty(4)
    run(kernel, x, ks, best, sums)
    assert_same(best[0], x.argmax(0))
    assert sums.tolist() == [row.topk(k).values.sum() for row, k in zip(x, ks, strict=True)]
    with pytest.raises(tw.Error, match=r"topk needs k between 0 and the axis's length, 40, not 41"):
        run(kernel, x, ks + 1, best, sums)


def test_a_wrong_k_is_refused_before_anything_is_written():
    for k in (-1, 4):
        with pytest.raises(tw.ArgumentError, match=f"the axis's length, 3, not {k}"):
            topk(torch.ones(2, 3), k, torch.ones(2, 4), torch.ones(2, 4))

    @tw.kernel
    def kernel(x):
        x[:] = tw.topk(tw.zeros(3), 4)[0]

    with pytest.raises(tw.KernelError, match=r"length, 3, not 4; pass min"):
        kernel(torch.ones(4))
