"""`bitcast` against PyTorch's `view`, and `stack` against PyTorch's."""

import pytest
import torch

import tilewright as tw
from support.kernel_samples import assert_same, sample

INTEGER_OF_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PAIRS = [
    (torch.float16, torch.int16),
    (torch.bfloat16, torch.int16),
    (torch.float16, torch.bfloat16),
    (torch.float32, torch.int32),
    (torch.float64, torch.int64),
    (torch.uint8, torch.int8),
]


def patterns(dtype):
    """Random bits after infinities, and quiet and signalling NaNs with payloads."""
    integer = INTEGER_OF_WIDTH[dtype.itemsize]
    bits = sample(1031, integer)
    if dtype.is_floating_point:
        infinities = torch.tensor([torch.inf, -torch.inf], dtype=dtype).view(integer)
        quiet = torch.tensor(torch.nan, dtype=dtype).view(integer)
        special = torch.cat([infinities + 1, infinities, infinities + 21, infinities | quiet | 5])
        bits[:8] = bits[-8:] = special
    return bits


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_bit_is_kept(run, a, b):
    @tw.kernel
    def kernel(x, y, z, scalars):
        for i in tw.tiles(x.shape[0]):
            y[i] = x[i].bitcast(y.dtype)
        z[:] = tw.concat([y[:3], y[3:]]).bitcast(z.dtype)[::-1]
        for k in range(8):
            scalars[k] = y[k].bitcast(scalars.dtype)

    bits = patterns(a)
    y, z, scalars = (torch.empty(n, dtype=dtype) for n, dtype in [(1031, b), (1031, a), (8, a)])
    run(kernel, bits.view(a), y, z, scalars)
    assert_same(y.view(bits.dtype), bits)
    assert_same(z.view(bits.dtype), bits.flip(0))
    assert_same(scalars.view(bits.dtype), bits[:8])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_constants_and_arguments_keep_their_bits(run, dtype):
    bits = patterns(dtype)[:8]
    integer, constants = bits.dtype, bits.tolist()

    @tw.kernel
    def kernel(given, y, tile):
        for k, constant in enumerate([*constants, given]):
            y[k] = tw.full((), constant, integer).bitcast(dtype)
        tile[:] = tw.full((), given, integer).bitcast(dtype)

    y, tile = torch.empty(9, dtype=dtype), torch.empty(37, dtype=dtype)
    run(kernel, constants[0], y, tile)
    assert y.view(integer).tolist() == [*constants, constants[0]]
    assert tile.view(integer).tolist() == [constants[0]] * 37


def test_a_kernel_that_looks_at_bits_still_rounds(run):
    @tw.kernel
    def kernel(x, bits):
        bits[:] = x[:].to(tw.float16).bitcast(tw.int16)

    x = torch.cat([sample(100) * 10 ** torch.linspace(-9, 6, 100), torch.tensor([torch.nan])])
    bits = torch.empty(101, dtype=torch.int16)
    run(kernel, x, bits)
    assert_same(bits.view(torch.float16), x.half())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack(run, axis):
    @tw.kernel
    def kernel(a, b, y, numbers):
        y[...] = tw.stack((a[...], b[...], -a[...]), axis)
        numbers[:] = tw.stack([a.shape[0], 0.5, tw.sum(b[...])])

    for shape in [(0, 3), (1, 1), (5, 17)]:
        a, b = sample(shape), torch.randint(9, shape, dtype=torch.int32)
        expected = torch.stack((a, b, -a), axis)
        y, numbers = torch.empty_like(expected), torch.empty(3)
        run(kernel, a, b, y, numbers)
        assert_same(y, expected)
        assert numbers.tolist() == [shape[0], 0.5, b.sum()]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: v.bitcast(tw.int64), "float32 has 32 bits and int64 has 64"),
        (lambda v: (v.to(tw.float16) * 2).bitcast(tw.int16), "16-bit floats gives float32"),
        (lambda v: v.to(tw.uint8).bitcast(tw.bool), "a bool cannot keep every bit"),
        (lambda v: tw.stack([]), "at least one tile"),
        (lambda v: tw.stack([v, v[None]]), "tiles of one shape"),
        (lambda v: tw.stack([v[:2], v[:1]]), "tiles of one shape"),
        (lambda v: tw.stack([v], 2), "no axis 2"),
    ],
)
def test_refusals(function, message):
    @tw.kernel
    def kernel(x):
        function(x[:])

    with pytest.raises(tw.KernelError, match=message):
        kernel(torch.ones(3))
