"""Promotion, casts and rounding."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
from support.kernel_samples import DTYPES, INTEGERS, SPECIAL, assert_same, sample, widened


def ours(dtype):
    return getattr(tw, str(dtype).removeprefix("torch."))


def result_type(formula, *arguments):
    """The type of a formula's result, read without compiling anything."""

    @tw.kernel
    def probe(a, b):
        raise_with(formula(a[...], b[...] if isinstance(b, tw.Tensor) else b).dtype)

    with pytest.raises(tw.ArgumentError) as raised:
        probe(*arguments)
    return getattr(torch, str(raised.value).split("<")[1].split(">")[0])


def raise_with(dtype):
    assert dtype is None, f"<{dtype}>"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion_is_pytorchs_after_16_bit_floats_are_widened(dtype):
    a = sample(2, dtype)
    for b in [*(sample(2, other) for other in DTYPES), True, 3, 2.5]:
        operands = widened(a), widened(b) if torch.is_tensor(b) else b
        for formula in [lambda a, b: a + b, lambda a, b: b * a, lambda a, b: a / b]:
            assert result_type(formula, a, b) == formula(*operands).dtype, (a, b)
        assert result_type(lambda a, b: a < b, a, b) == torch.bool


def test_a_loaded_scalar_promotes_like_any_tile_and_a_size_like_a_python_number():
    narrow, wide = sample(2, torch.int8), sample(2, torch.int64)
    assert result_type(lambda a, b: a + b[0], narrow, wide) == torch.int64
    assert result_type(lambda a, b: a + b.shape[0], narrow, wide) == torch.int8
    assert result_type(lambda a, b: a * (1 / b.shape[0]), sample(2), wide) == torch.float32


def test_types_of_constructors_and_reductions():
    a, b = sample((2, 2), torch.int8), sample((2, 2), torch.bfloat16)
    for formula, expected in [
        (lambda a, b: tw.sum(a), torch.int64),
        (lambda a, b: tw.cumsum(a > 0), torch.int64),
        (lambda a, b: tw.max(a), torch.int8),
        (lambda a, b: tw.mean(a), torch.float32),
        (lambda a, b: tw.dot(a, a), torch.int32),
        (lambda a, b: tw.dot(b, b), torch.float32),
        (lambda a, b: b.T.reshape(-1), torch.bfloat16),
        (lambda a, b: tw.where(a > 0, 1.0, 0), torch.float32),
        (lambda a, b: tw.zeros(3), torch.float32),
        (lambda a, b: tw.full(3, 1), torch.int64),
        (lambda a, b: tw.arange(3, dtype=np.int16), torch.int16),
        (lambda a, b: a.to(torch.float16), torch.float16),
    ]:
        assert result_type(formula, a, b) == expected


@tw.kernel
def convert(x, f64, f32, f16, bf16, i64, i32, i16, i8, u8, flags):
    for i in tw.tiles(x.shape[0]):
        for out in (f64, f32, f16, bf16, i64, i32, i16, i8, u8, flags):
            out[i] = x[i]


def converted(run, x):
    outputs = {dtype: torch.empty(len(x), dtype=dtype) for dtype in DTYPES}
    run(convert, x, *outputs.values())
    return outputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_cast(run, dtype):
    # Quarters below 128 are exact in float32, so PyTorch's two roundings do no harm.
    x = (torch.randint(0, 512, (131,)) / 4).to(dtype)
    for target, y in converted(run, x).items():
        assert_same(y, x.to(target), target)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap(run, dtype):
    x = sample(131, dtype)
    outputs = converted(run, x)
    for target in [*INTEGERS, torch.float64, torch.float32, torch.bool]:
        assert_same(outputs[target], x.to(target), target)


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
def test_floats_truncate_and_saturate_as_integers(run, dtype):
    values = [
        *SPECIAL,
        -2.75,
        2.75,
        127.5,
        128,
        -129,
        256,
        4e4,
        -4e4,
        2**31,
        -(2**31),
        2**63,
        -1e30,
    ]
    x = torch.tensor([float(value) for value in values], dtype=dtype)
    outputs = converted(run, x)
    for target in INTEGERS:
        low, high = torch.iinfo(target).min, torch.iinfo(target).max
        expected = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.tolist()]
        assert outputs[target].tolist() == expected, target
    assert_same(outputs[torch.bool], x != 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_and_every_tie_between_two(run, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same(converted(run, values)[torch.float32], values.float())

    steps = values[values.isfinite()].double().unique()
    below, above = steps[:-1], steps[1:]
    ties = (below + above) / 2
    for source in (torch.float32, torch.float64):
        assert_same(converted(run, ties.to(source))[dtype], ties.float().to(dtype))
        for side in (below, above):  # rounding a float64 to float32 first would lose the nudge
            nudged = torch.nextafter(ties.to(source), side.to(source))
            assert_same(converted(run, nudged)[dtype], side.to(dtype), source)


def test_bfloat16_rounds_to_nearest(run):
    @tw.kernel
    def product(a, b, out):
        out[:] = a[:] * b[:]

    a, b, out = torch.tensor([[1.5], [1.0078125], [0]], dtype=torch.bfloat16)
    run(product, a, b, out)
    assert out.item() == 1.515625
    integers = torch.tensor([259, 2**30 + 2**22 + 1], dtype=torch.int32)
    assert converted(run, integers)[torch.bfloat16].tolist() == [260, 2**30 + 2**23]
    quiet = torch.tensor([0x7F800001], dtype=torch.int32).view(torch.float32)
    assert converted(run, quiet)[torch.bfloat16].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_only_a_store_or_a_cast_rounds(run, dtype):
    @tw.kernel
    def chain(a, b, once, twice):
        for i in tw.tiles(a.shape[0]):
            once[i] = (a[i] + b[i]) - a[i]
            twice[i] = (a[i] + b[i]).to(a.dtype) - a[i]

    a, b = sample(301, dtype) * 100, sample(301, dtype)
    once, twice = torch.empty(2, 301, dtype=dtype)
    run(chain, a, b, once, twice)
    assert_same(once, (a.float() + b.float() - a.float()).to(dtype))
    assert_same(twice, a + b - a)
    assert not torch.equal(once, twice)


def test_a_python_float_keeps_its_digits_beside_float64(run):
    @tw.kernel
    def tenth(x, scale, y):
        y[:] = x[:] * 0.1 * scale

    x, y = sample((2, 9), torch.float64)
    run(tenth, x, 0.3, y)
    assert_same(y, x * 0.1 * 0.3)


def test_a_python_integer_is_compared_without_wrapping(run):
    @tw.kernel
    def below(x, limit, out):
        out[0, :] = x[:] < limit
        out[1, :] = x[:] > -1

    x, out = sample(40, torch.uint8), torch.zeros(2, 40, dtype=torch.bool)
    run(below, x, 256, out)
    assert out.all()


def test_a_bound_that_would_wrap_is_refused_before_the_launch(run):
    @tw.kernel
    def cap(x, limit, y):
        y[:] = tw.minimum(x[:], limit)

    x, y = sample(40, torch.int8), torch.zeros(40, dtype=torch.int8)
    with pytest.raises(tw.ArgumentError, match="200 does not fit in int8"):
        cap(x, 200, y)
    assert not y.any()
    run(cap, x, 100, y)
    assert_same(y, x.clamp(max=100))


def test_limits_of_a_tensors_type(run):
    @tw.kernel
    def limits(x, k):
        x[0], k[0] = torch.finfo(x.dtype).min, np.iinfo(k.dtype).max

    x, k = torch.zeros(1, dtype=torch.float16), torch.zeros(1, dtype=torch.int16)
    run(limits, x, k)
    assert (x.item(), k.item()) == (-65504, 32767)


def test_element_types_describe_themselves():
    for dtype in DTYPES:
        assert ours(dtype).itemsize == dtype.itemsize
        assert ours(dtype).is_floating_point == dtype.is_floating_point
        assert repr(ours(dtype)) == str(dtype).replace("torch", "tw")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_type_equals_pytorchs_and_numpys_of_that_name(dtype):
    name = str(dtype).removeprefix("torch.")
    numpys = [np.dtype(each) for each in tw.DType.__members__ if each != "bfloat16"]
    names = {each: str(each).removeprefix("torch.") for each in [*DTYPES, torch.complex64]}
    others = [*names.items(), *((each, each.name) for each in numpys)]
    others += [(each.type, each.name) for each in numpys]
    others += [(np.longlong, "int64"), (np.uint16, None), (np.dtype(">f4"), None)]

    @tw.kernel
    def compare(x, y):
        for row, (other, _) in enumerate(others):
            same = [x.dtype == other, other == x.dtype, x.dtype is other, x.dtype in (0, other)]
            different = [x.dtype != other, other != x.dtype, other not in [x.dtype]]
            y[row] = sum(same) - sum(different)

    y = torch.empty(len(others), dtype=torch.int32)
    compare.check(torch.zeros(1, dtype=dtype), y)
    assert y.tolist() == [4 if each == name else -3 for _, each in others]
