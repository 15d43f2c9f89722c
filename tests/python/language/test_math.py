"""Transcendental functions, powers and division, against wider or exact arithmetic."""

import itertools
import math
import operator

import mpmath
import numpy as np
import pytest
import torch

import tilewright as tw
from support.kernel_samples import FLOATS, INTEGERS, SPECIAL, assert_near, assert_same, sample

FUNCTIONS = ["exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "sqrt", "rsqrt"]
FUNCTIONS += ["exp2", "expm1"]


@tw.kernel
def apply(function: tw.Const[object], x, y):
    for i in tw.tiles(x.shape[0]):
        y[i] = function(x[i])


@pytest.fixture(scope="module")
def floats():
    """Every 2039th bit pattern, and more where the functions change their method."""
    patterns = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32).view(np.float32)
    return torch.cat(
        [
            torch.from_numpy(patterns),
            torch.linspace(-4, 4, 200_001),
            torch.linspace(-105, 105, 200_001),
            torch.linspace(-155, 130, 50_001),
            (torch.arange(1, 50_000, dtype=torch.float64) * torch.pi / 2).float(),
            torch.tensor([torch.finfo().max, torch.finfo().min, torch.finfo().tiny, 2**-149]),
        ]
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_is_within_4_ulp_everywhere(floats, name):
    y = torch.empty_like(floats)
    apply(getattr(tw, name), floats, y)
    exact = getattr(torch, name)(floats.double())
    finite = exact.float().isfinite()
    assert_same(y[~finite], exact.float()[~finite])
    exact = exact[finite]
    ulp = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
    errors = (y[finite] - exact).abs() / ulp
    assert errors.max() <= 4, f"at {floats[finite][errors.argmax()]:.9g}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_and_signed_zeros(run, name):
    x = torch.tensor(SPECIAL)
    y = torch.empty_like(x)
    run(apply, getattr(tw, name), x, y)
    expected = getattr(torch, name)(x.double())
    assert_near(y, expected)
    assert_same(y[expected == 0].signbit(), expected[expected == 0].signbit())


@tw.kernel
def apply_all(x, y):
    for i in tw.tiles(x.shape[0]):
        for row, name in enumerate(FUNCTIONS):
            y[row, i] = getattr(tw, name)(x[i])


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int16], ids=str
)
def test_other_types(run, dtype):
    x = (sample(1031) * 5).to(dtype)
    if dtype.is_floating_point:
        x[: len(SPECIAL)] = torch.tensor(SPECIAL)
    y = torch.empty(len(FUNCTIONS), 1031, dtype=dtype if dtype.is_floating_point else torch.float32)
    run(apply_all, x, y)
    for row, name in zip(y, FUNCTIONS, strict=True):
        assert_near(row, getattr(torch, name)(x.double()), name)


def test_float64_keeps_its_precision(run):
    x = torch.cat([torch.logspace(-300, 2.8, 150, dtype=torch.float64), sample(150).double().abs()])
    y = torch.empty(len(FUNCTIONS), len(x), dtype=torch.float64)
    run(apply_all, x, y)
    for row, name in zip(y, FUNCTIONS, strict=True):
        torch.testing.assert_close(row, getattr(torch, name)(x), rtol=2e-15, atol=0, msg=name)


def test_float64_polynomials_are_within_2_ulp_everywhere():
    patterns = torch.randint(-(2**63), 2**63 - 1, (50_000,)).view(torch.float64)
    ranges = [(-760, 715), (-1, 3), (0, 1e-307)]
    spread = [torch.linspace(*ends, 50_001, dtype=torch.float64) for ends in ranges]
    x = torch.cat([patterns, *spread, torch.tensor(SPECIAL, dtype=torch.float64)])
    y = torch.empty(len(FUNCTIONS), len(x), dtype=torch.float64)
    apply_all(x, y)
    for name in ("exp", "log", "log1p"):
        found, expected = y[FUNCTIONS.index(name)], getattr(torch, name)(x)
        finite = expected.isfinite()
        assert_same(found[~finite], expected[~finite])
        apart = found[finite].view(torch.int64) - expected[finite].view(torch.int64)
        assert apart.abs().max() <= 2, name


def test_float64_exp2_and_expm1_over_their_whole_range(run):
    ends = torch.linspace(-1080, 1030, 4221, dtype=torch.float64)
    x = torch.cat([ends, ends / 1000, -torch.logspace(-310, 2, 150, dtype=torch.float64)])
    y = torch.empty(len(FUNCTIONS), len(x), dtype=torch.float64)
    run(apply_all, x, y)
    for name in ("exp2", "expm1"):
        with np.errstate(over="ignore"):
            expected = getattr(np, name)(x.numpy())
        np.testing.assert_array_max_ulp(y[FUNCTIONS.index(name)].numpy(), expected, 4)


def test_exp2_of_an_integer_is_exact(run):
    x = torch.arange(-151, 130, dtype=torch.float32)
    y = torch.empty_like(x)
    run(apply, tw.exp2, x, y)
    assert_same(y, torch.tensor([2.0**n for n in range(-151, 130)], dtype=torch.float64).float())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_round_takes_ties_to_even_and_keeps_the_sign_of_zero(run, dtype):
    # The last ties of float32 and float64 lie just below 2**23 and 2**52.
    ties = torch.cat([torch.arange(-8, 8, dtype=torch.float64) + at for at in (0, 2**23, 2**52)])
    x = torch.cat([ties + 0.5, -ties - 0.5, torch.tensor(SPECIAL), sample(200) * 50]).to(dtype)
    x = torch.cat([x, torch.nextafter(x, torch.zeros_like(x)), torch.nextafter(x, 2 * x)])
    y = torch.empty_like(x)
    run(apply, tw.round, x, y)
    expected = torch.from_numpy(np.rint(x.double().numpy())).to(dtype)
    assert_same(y, expected)
    assert_same(y[expected == 0].signbit(), expected[expected == 0].signbit())


def test_round_leaves_integers_and_booleans_unchanged(run):
    for x in (sample(17, torch.int64), sample(17, torch.bool)):
        y = torch.empty_like(x)
        run(apply, tw.round, x, y)
        assert_same(y, x)


def test_a_star_import_keeps_pythons_round():
    names = {}
    exec("from tilewright import *", names)
    assert "expm1" in names
    assert "round" not in names


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_logaddexp_and_powers(run, dtype):
    def formulas(lib, a, b):
        return [lib.logaddexp(a, b), a**b, 2**b, abs(a) ** 0.5, abs(a) ** -0.5, a**1.5, a**4, a**5]

    @tw.kernel
    def binary(a, b, out):
        for i in tw.tiles(a.shape[0]):
            for row, result in enumerate(formulas(tw, a[i], b[i])):
                out[row, i] = result

    values = [*SPECIAL, 2.0, -3.0, 0.5, 1000.0, -1000.0, *sample(8).tolist()]
    a, b = torch.tensor(list(itertools.product(values, values)), dtype=dtype).T
    out = torch.empty(8, len(a), dtype=dtype)
    run(binary, a, b, out)
    for row, expected in enumerate(formulas(torch, a.double(), b.double())):
        assert_near(out[row], expected, f"formula {row}")


def assert_within(ulp, found, function, *operands):
    """Compares with mpmath's `function`, whose results must be finite."""
    limits = torch.finfo(found.dtype)
    with mpmath.workprec(100):
        for y, *xs in zip(found.tolist(), *(x.tolist() for x in operands), strict=True):
            exact = function(*xs)
            place = math.ldexp(limits.eps, math.frexp(max(abs(exact), limits.tiny))[1] - 1)
            assert abs(y - exact) / place <= ulp, f"at {xs}"


def assert_identical(found, expected):
    assert_same(found, expected)
    assert_same(found[expected == 0].signbit(), expected[expected == 0].signbit())


def uniform(low, high, count=500):
    return torch.empty(count, dtype=torch.float64).uniform_(low, high)


def edge_pairs(dtype):
    """Each pair of the values at which powers and division change their behaviour."""
    limits = torch.finfo(dtype)
    whole = 1 / limits.eps
    values = [0, 0.5, 1 - limits.eps / 2, 1, 1 + limits.eps, 1.5, 2, 3, math.inf, math.nan]
    values += [limits.tiny * limits.eps, limits.tiny, limits.max]
    values += [whole - 0.5, whole + 1, 2 * whole - 1, 2 * whole]
    values = torch.tensor(values, dtype=dtype)
    return torch.cartesian_prod(*[torch.cat([values, -values])] * 2).T.contiguous()


@tw.kernel
def apply_to_pairs(function: tw.Const[object], a, b, y):
    for i in tw.tiles(a.shape[0]):
        y[i] = function(a[i], b[i])


def of_pairs(function, a, b):
    y = torch.empty_like(a)
    apply_to_pairs(function, a, b, y)
    return y


def power(a, b):
    return a**b


def quotient(a, b):
    return a // b


def remainder(a, b):
    return a % b


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_float64_is_within_3_ulp(name):
    quarter_turns = (2 ** uniform(0, 25)).round() * torch.pi / 2
    x = torch.cat([uniform(0, 1.5), uniform(0, 7), 2 ** uniform(-30, 30), quarter_turns])
    x = torch.cat([x, -x, 2 ** uniform(-1074, 1023)])
    edges = torch.tensor(SPECIAL, dtype=torch.float64)
    y = torch.empty(len(FUNCTIONS), len(x) + len(edges), dtype=torch.float64)
    apply_all(torch.cat([x, edges]), y)
    found, at_edges = y[FUNCTIONS.index(name)].split([len(x), len(edges)])
    assert_within(3, found, getattr(mpmath, name), x)
    others = edges.abs() != 1
    assert_identical(at_edges[others], getattr(torch, name)(edges)[others])


@pytest.mark.parametrize(("dtype", "ulp"), [(torch.float32, 1), (torch.float64, 2)], ids=str)
def test_powers_are_accurate_from_the_subnormals_to_the_largest(dtype, ulp):
    limits = torch.finfo(dtype)
    lowest, highest = math.log2(limits.tiny * limits.eps), math.log2(limits.max) - 0.01
    near_one = 1 + uniform(-1, 1).sign() * 2 ** uniform(math.log2(limits.eps), -1)
    bases = [2 ** uniform(lowest, highest), uniform(0.6, 0.8), uniform(1.3, 1.5), near_one]
    a = torch.cat(bases).to(dtype)
    b = (uniform(lowest, highest, len(a)) / a.double().log2()).to(dtype)
    a = torch.cat([a, uniform(-3, -0.3).to(dtype)])
    b = torch.cat([b, uniform(-50, 50).round().to(dtype)])
    assert_within(ulp, of_pairs(power, a, b), mpmath.power, a, b)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_power_that_the_type_can_hold_is_exact(dtype):
    limits = torch.finfo(dtype)
    cases = [
        (root**down, up / down, root**up)
        for root, up, down in itertools.product(range(1, 300), range(54), (1, 2, 4))
        if root ** max(up, down) < 2 / limits.eps
    ]
    cases += [(2, n, 2.0**n) for n in range(-1074, 1024)]
    a, b, expected = torch.tensor(cases, dtype=torch.float64).to(dtype).T.contiguous()
    held = (a != 2) | (b != math.log2(limits.tiny * limits.eps) - 1)  # that one is a tie
    assert_same(of_pairs(power, a, b)[held], expected[held])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_special_cases_of_powers_are_those_of_c(dtype):
    a, b = edge_pairs(dtype)
    with np.errstate(all="ignore"):
        wide = a.numpy().astype(np.longdouble) ** b.numpy().astype(np.longdouble)
        expected = torch.from_numpy(wide.astype(a.numpy().dtype))
    found = of_pairs(power, a, b)
    special = ~expected.isfinite() | (expected == 0) | (a.abs() == 1) | (b == 0)
    assert_identical(found[special], expected[special])
    assert_within(2, found[~special], mpmath.power, a[~special], b[~special])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_division_of_floats_is_exactly_numpys(dtype):
    # The quotients are sorted, so that a huge one does not send the others' vector the slow way.
    times = (2 ** uniform(-3, 56, 4000)).sort().values
    divisors = sample(4000, dtype)
    multiples = (times.round() * divisors).to(dtype)
    below = torch.nextafter(multiples, torch.zeros_like(multiples))
    edges = edge_pairs(dtype).repeat_interleave(16, dim=1)
    a = torch.cat([(times * sample(4000)).to(dtype), multiples, below, -below, edges[0]])
    b = torch.cat([divisors.repeat(4), edges[1]])
    for function in (quotient, remainder):
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(function(a.numpy(), b.numpy()))
        assert_identical(of_pairs(function, a, b), expected)


def of_integers(function, a, b):
    """By Python's integers, wrapped to the operands' type."""
    exact = [function(x, y) % 2**64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    return torch.from_numpy(np.array(exact, np.uint64).view(np.int64)).to(a.dtype)


def integers_of_every_length(dtype, count=2000):
    return sample(count, dtype) >> (torch.arange(count) * 8 * dtype.itemsize // count).to(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_division_of_integers_is_exact_beside_each_multiple(dtype):
    constants = (7, 64, 100) if dtype == torch.uint8 else (7, 64, -100)

    @tw.kernel
    def divide(a, b, out):
        for i in tw.tiles(a.shape[0]):
            for row, divisor in enumerate((b[i], b[0], *constants)):
                out[0, row, i] = a[i] // divisor
                out[1, row, i] = a[i] % divisor

    a = integers_of_every_length(dtype)
    b = a[torch.randint(len(a) // 4, len(a), a.shape)]
    b = torch.where((b == 0) | (b == -1), 49, b)
    a, b = torch.cat([a, *(a // b * b + step for step in (-1, 0, 1))]), b.repeat(4)
    out = torch.empty(2, 5, len(a), dtype=dtype)
    divide(a, b, out)
    for row, divisor in enumerate((b, *(torch.full_like(b, n) for n in (b[0], *constants)))):
        assert_same(out[0, row], of_integers(operator.floordiv, a, divisor))
        assert_same(out[1, row], of_integers(operator.mod, a, divisor))


@pytest.mark.parametrize("dtype", INTEGERS[:2], ids=str)
def test_powers_of_integers_wrap_and_negative_ones_vanish(dtype):
    def exact(a, b):
        return pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0

    b = integers_of_every_length(dtype)
    a = b[torch.randperm(len(b))]
    assert_same(of_pairs(power, a, b), of_integers(exact, a, b))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_scalar_gets_the_same_bits_as_a_lane(dtype):
    def formulas(a, b):
        return [tw.tanh(a), tw.erf(a), tw.sin(a), tw.cos(a), abs(a) ** b, a // b, a % b]

    @tw.kernel
    def both_ways(a, b, lanes, scalars):
        for i in tw.tiles(a.shape[0]):
            for row, result in enumerate(formulas(a[i], b[i])):
                lanes[row, i] = result
        for k in range(a.shape[0]):
            for row, result in enumerate(formulas(a[k], b[k])):
                scalars[row, k] = result

    a, b = torch.cat([3 * sample((2, 1000), dtype), edge_pairs(dtype)], dim=1)
    lanes, scalars = torch.empty(2, 7, len(a), dtype=dtype)
    both_ways(a, b, lanes, scalars)
    assert_identical(scalars, lanes)
