"""Transcendental functions, against float64."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw
from support.kernel_samples import FLOATS, SPECIAL, assert_near, assert_same, sample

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
