"""Operators and element-wise functions, against PyTorch and Python."""

import itertools
import math

import pytest
import torch

import tilewright as tw
from support.kernel_samples import FLOATS, INTEGERS, SIZES, SPECIAL, assert_same, sample, widened


@tw.kernel
def apply(formulas: tw.Const[object], a, b, out):
    for i in tw.tiles(a.shape[0]):
        for row, result in enumerate(formulas(tw, a[i], b[i])):
            out[row, i] = result


def compare(launch, formulas, a, b):
    """Each formula is written once, for both libraries."""
    expected = torch.stack([x.to(a.dtype) for x in formulas(torch, widened(a), widened(b))])
    out = torch.empty_like(expected)
    launch(apply, formulas, a, b, out)
    for row in range(len(out)):
        assert_same(out[row], expected[row], f"formula {row}")


def all_pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).T.contiguous()


def ordered(lib, a, b):
    return [
        *(a == b, a != b, a < b, a <= b, a > b, a >= b),
        *(lib.minimum(a, b), lib.maximum(a, b), lib.clamp(a, 1, 5), lib.clamp(a, max=2)),
        *(lib.where(a < b, a, b), a + b, a - b, a * b, -a, +a, abs(a), lib.abs(b), 3 - a, a**2),
    ]


def of_floats(lib, a, b):
    return [*ordered(lib, a, b), a / b, a // b, a % b, lib.floor(a), a * 0.1, a**3, a**-1]


def of_integers(lib, a, b):
    divisor = lib.where((b == 0) | (b + 1 == 0), 7, b)
    count = b & 7
    return [
        *ordered(lib, a, b),
        *(a // divisor, a % divisor, a // 8, a % 8, a // 7, a % 7, a**count),
        *(a & b, a | b, a ^ b, ~a, a << count, a >> count, a << 3, a >> 3),
    ]


def of_booleans(lib, a, b):
    return [a & b, a | b, a ^ b, ~a, a + b, a * b, a == b, a < b, lib.maximum(a, b)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(run, dtype):
    for n in SIZES:
        compare(run, of_floats, sample(n, dtype), sample(n, dtype))
    subnormal = torch.finfo(dtype).tiny / 4
    compare(run, of_floats, *all_pairs([*SPECIAL, 2.5, -7.0], dtype))
    compare(run, ordered, *all_pairs([subnormal, -subnormal, 0.5], dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(run, dtype):
    for n in SIZES:
        compare(run, of_integers, sample(n, dtype), sample(n, dtype))
    limits = torch.iinfo(dtype)
    compare(run, of_integers, *all_pairs([limits.min, 0, 1, 2, 7, limits.max], dtype))


def test_booleans(run):
    for n in SIZES:
        compare(run, of_booleans, sample(n, torch.bool), sample(n, torch.bool))


def test_division_rounds_down_for_constants_arguments_and_data(run):
    def results(seven, two, minus_36):
        return [-seven // two, -seven % two, seven // -two, seven % -two, tw.cdiv(minus_36, 5)]

    @tw.kernel
    def divide(data, seven, two, minus_36, out):
        i = tw.span(0, 1)
        for row, operands in enumerate(
            [(7, 2, -36), (seven, two, minus_36), (data[i], data[i + 1], data[i + 2])]
        ):
            for column, result in enumerate(results(*operands)):
                out[row, i + column] = result

    out = torch.zeros(3, 5, dtype=torch.int32)
    run(divide, torch.tensor([7, 2, -36], dtype=torch.int32), 7, 2, -36, out)
    assert out.tolist() == [[-4, 1, -4, -1, -7]] * 3


def divisions(lib, a, b):
    return [a // b, a % b, lib.cdiv(a, b)]


@pytest.mark.parametrize("dtype", INTEGERS[:4], ids=str)
def test_no_division_traps(dtype):
    least = torch.iinfo(dtype).min
    a = torch.tensor([5, -5, 0, least, least, 7], dtype=dtype)
    b = torch.tensor([0, 0, 0, -1, 3, -2], dtype=dtype)
    out = torch.ones(3, 6, dtype=dtype)
    apply(divisions, a, b, out)
    assert out.tolist() == [
        [0, 0, 0, least, least // 3, -4],
        [0, 0, 0, 0, least % 3, -1],
        [0, 0, 0, least, -(-least // 3), -3],
    ]


def shifts(lib, a, b):
    return [a << b, a >> b]


@pytest.mark.parametrize("dtype", INTEGERS[:4], ids=str)
def test_a_count_outside_the_width_shifts_every_bit_out(run, dtype):
    width = torch.iinfo(dtype).bits
    a = torch.tensor([5, -5] * 3, dtype=dtype)
    b = torch.tensor([width, width, 100, 100, -1, -1], dtype=dtype)
    out = torch.ones(2, 6, dtype=dtype)
    run(apply, shifts, a, b, out)
    assert out.tolist() == [[0] * 6, [0, -1] * 3]


def test_python_builtins_and_math_take_run_time_numbers(run):
    def formulas(n, x):
        return [
            *(min(n, 3), max(n, 3, -1), abs(n), *divmod(n, 4), int(x), float(n), bool(n), n / 8),
            *(math.floor(x), math.ceil(x), math.sqrt(abs(x)), math.isnan(x), math.isfinite(x)),
            *(n and 5, n or 5, not n, 0 <= n < 5, n in (0, 9), 2 ** abs(n), 2.0**n, x * 0.1),
            *(isinstance(n, int), isinstance(x, float), isinstance(x, int), sum([n, x, 1])),
            *(math.prod((n, n, 3)), any([n, x > 1]), all([n, x]), type(n) is int, [n, 1] == [3, 1]),
        ]

    @tw.kernel
    def scalars(n, x, out):
        for k, result in enumerate(formulas(n, x)):
            out[k] = result

    for n, x in [(0, 2.25), (-7, -6.25), (9, 4.0), (3, 0.0)]:
        expected = torch.tensor(formulas(n, x), dtype=torch.float64)
        out = torch.empty_like(expected)
        run(scalars, n, x, out)
        assert_same(out, expected)


def test_a_negative_power_of_a_python_integer_is_not_silently_zero():
    @tw.kernel
    def halvings(out):
        for k in range(out.shape[0]):
            out[k] = 2**-k

    with pytest.raises(tw.ArgumentError, match="write the base as a float"):
        halvings(torch.zeros(3))


@tw.kernel
def draw(seed, offset, size: tw.Const[int], out):
    for i in tw.tiles(out.shape[0], size):
        out[i] = tw.random(seed, i.index + offset)


def test_random_is_splitmix64_of_its_arguments_alone(run):
    def scramble(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    golden = 0x9E3779B97F4A7C15
    assert scramble(golden) == 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0
    for seed, offset, size in [(0, 0, 1), (-3, 2**40, 1), (12345, -20, 32)]:
        out = torch.empty(77)
        run(draw, seed, offset, size, out)
        words = [scramble(scramble(seed + golden) + (offset + i + 1) * golden) for i in range(77)]
        assert out.tolist() == [(word >> 40) / 2**24 for word in words]


def test_random_is_uniform_and_seeds_are_unrelated():
    draws = torch.empty(2, 200_000)
    draw(1, 0, 32, draws[0])
    draw(2, 0, 32, draws[1])
    assert draws.min() >= 0
    assert draws.max() < 1
    counts = torch.histc(draws, 100, 0, 1)
    assert ((counts - 4000) ** 2 / 4000).sum() < 160  # chi-squared, 99 degrees: p = 0.0001
    correlations = torch.corrcoef(torch.stack([draws[0, 1:], draws[0, :-1], draws[1, 1:]]))
    assert (correlations - torch.eye(3)).abs().max() < 0.01
