"""What the transducer's kernels are built from, inside kernels, against float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright import _core

INF = math.inf
PAIRS = [(0, 1), (1, 0), (10, 2), (2, 10), (-INF, 3), (3, -INF), (-INF, -INF), (-0.375, -7.25)]
FORMULAS = {
    "logaddexp": lambda lib, a, b: lib.logaddexp(a, b),
    "add": lambda lib, a, b: a + b,
    "maximum": lambda lib, a, b: lib.maximum(a, b),
    "identity": lambda lib, a, b: a,
    "negate": lambda lib, a, b: -a,
    "exp": lambda lib, a, b: lib.exp(a),
}
BLOCKS = tuple(FORMULAS.values())
TYPES = [torch.float32, torch.float16]


def assert_rounds_to(found, exact):
    """Half a unit in the last place of float16, or two of float32, either way."""
    units = 0.5 if found.dtype is torch.float16 else 2
    assert_close(found.double(), exact, rtol=units * torch.finfo(found.dtype).eps, atol=0)


@tw.kernel
def blocks(a, b, out, unrounded):
    for i in tw.tiles(a.shape[0]):
        for row, formula in enumerate(BLOCKS):
            out[row, i] = formula(tw, a[i], b[i])
        unrounded[i] = tw.logaddexp(a[i], b[i])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_element_wise_blocks(run, dtype):
    a, b = torch.tensor(PAIRS, dtype=dtype).T.contiguous()
    out, unrounded = torch.empty(len(BLOCKS), len(a), dtype=dtype), torch.empty(len(a))
    run(blocks, a, b, out, unrounded)
    for found, formula in zip(out, BLOCKS, strict=True):
        assert_rounds_to(found, formula(torch, a.double(), b.double()))
    # In float16, logaddexp(10, 2) rounds to 10, as a plain maximum would give.
    assert_rounds_to(unrounded, torch.logaddexp(a.double(), b.double()))
    assert unrounded[[0, 2]].tolist() == pytest.approx([math.log(1 + math.e), 10.000335406], 2e-7)


@tw.kernel
def ceiling(a, b, out):
    for i in tw.tiles(a.shape[0]):
        out[i] = tw.cdiv(a[i], b[i])


@pytest.mark.parametrize("dtype", [*TYPES, torch.int32], ids=str)
def test_cdiv_rounds_up(run, dtype):
    a, b = torch.tensor([[10, 11, 1, 0, 1025, -7], [2, 2, 32, 5, 32, 2]], dtype=dtype)
    out = torch.empty_like(a)
    run(ceiling, a, b, out)
    assert out.tolist() == [5, 6, 1, 0, 33, -3]


@pytest.mark.usefixtures("every_back_end")
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("samples", [8, 128, 256])
@pytest.mark.parametrize("fastemit_lambda", [0.0, 0.001])
def test_cost_from_log_likelihood(dtype, samples, fastemit_lambda):
    # With one frame and no labels, the log-likelihood is the weight of the one blank.
    likelihoods = (-100 * torch.rand(samples)).to(dtype)
    weights = likelihoods[:, None, None, None].expand(samples, 2, 2, 3).contiguous()
    sizes = torch.tensor([[1, 0]] * samples, dtype=torch.int32)
    alpha, costs = torch.zeros(samples, 2, 3, dtype=torch.float64), torch.empty_like(likelihoods)
    _core.transducer.sweep_forward(weights, sizes, None, None, fastemit_lambda, alpha, costs)
    assert_rounds_to(costs, -(1 + fastemit_lambda) * likelihoods.double())
