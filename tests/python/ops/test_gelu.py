import copy
import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tilewright as tw
from tilewright import _core, nn, ops
from tilewright.ops._gelu import gelu_backward, in_memory_order

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
PYTORCHS_OWN_ERROR = 1e-13  # its float64 derivatives cancel in 1 - tanh^2; mpmath judges the rest
both_forms = pytest.mark.parametrize("approximate", ["none", "tanh"])


def derivatives(gelu, x, dy, ddx, approximate):
    """The result, its gradient, and that gradient's gradients."""
    x, dy = x.detach().requires_grad_(), dy.detach().requires_grad_()
    y = gelu(x, approximate=approximate)
    (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    return y, dx, *torch.autograd.grad(dx, (x, dy), ddx)


def assert_matches_float64(x, dy, ddx, approximate="tanh"):
    ours = derivatives(ops.gelu, x, dy, ddx, approximate)
    exact = derivatives(F.gelu, x.double(), dy.double(), ddx.double(), approximate)
    # One rounding to the tensor's type, after a few in the type of the arithmetic.
    arithmetic = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    rtol = torch.finfo(x.dtype).eps / 2 + 4 * arithmetic
    for found, expected in zip(ours, exact, strict=True):
        assert found.dtype == x.dtype
        assert_close(found.double(), expected, rtol=rtol, atol=8 * arithmetic + PYTORCHS_OWN_ERROR)


def uniform_like(x):
    return (2 * torch.rand(x.shape) - 1).to(x.dtype)


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_two_derivatives(dtype, approximate):
    for n in (1, 15, 16, 17, 1031, 70001):
        x = (3 * torch.randn(n, dtype=torch.float64)).to(dtype)
        assert_matches_float64(x, uniform_like(x), uniform_like(x), approximate)


@both_forms
def test_float64_is_right_to_its_last_digits(approximate):
    def gelu(x):
        if approximate == "none":
            return x * mpmath.ncdf(x)
        cubic = x + mpmath.mpf("0.044715") * x**3
        return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * cubic)) / 2

    x = torch.linspace(-9, 9, 145, dtype=torch.float64)
    with mpmath.workdps(40):
        exact = [[float(mpmath.diff(gelu, v, order)) for v in x.tolist()] for order in range(3)]
    found = derivatives(ops.gelu, x, torch.ones_like(x), torch.ones_like(x), approximate)[:3]
    eps = torch.finfo(x.dtype).eps
    assert_close(torch.stack(found), x.new_tensor(exact), rtol=4 * eps, atol=8 * eps)


@both_forms
def test_reference_is_pytorchs_gelu(approximate):
    x = torch.linspace(-9, 9, 1001, dtype=torch.float64)
    expected = F.gelu(x, approximate=approximate)
    assert_close(ops.gelu_reference(x, approximate), expected, rtol=1e-14, atol=1e-14)


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype, approximate):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 6e4, -6e4, 30, -30], dtype=dtype)
    ones = torch.ones_like(x)
    ours = derivatives(ops.gelu, x, ones, ones, approximate)
    exact = derivatives(F.gelu, x.double(), ones.double(), ones.double(), approximate)
    for found, expected in zip(ours, exact, strict=True):
        assert_close(found, expected.to(dtype), equal_nan=True)
    assert ours[0][3:5].signbit().tolist() == [False, True]


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_numbers_do_not_overflow(dtype, approximate):
    top = torch.finfo(dtype).max
    x = torch.tensor([top, -top], dtype=dtype)
    found = derivatives(ops.gelu, x, torch.ones_like(x), torch.ones_like(x), approximate)
    assert [tensor.tolist() for tensor in found] == [[top, 0], [1, 0], [0, 0], [1, 0]]


@both_forms
def test_gradcheck_and_gradgradcheck(approximate):
    x = (2 * torch.randn(3, 5, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(ops.gelu, (x, approximate), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ops.gelu, (x, approximate))


LAYOUTS = {
    "0-d": lambda: torch.tensor(0.7),
    "empty": lambda: torch.randn(3, 0, 5),
    "channels_last": lambda: torch.randn(2, 5, 3, 7).to(memory_format=torch.channels_last),
    "permuted": lambda: torch.randn(4, 1, 3, 19).permute(3, 1, 0, 2),
    "half of each row": lambda: torch.randn(3, 5, 74).chunk(2, dim=-1)[1],
    "every other": lambda: torch.randn(75)[1::2],
    "expanded": lambda: torch.randn(19).expand(4, 19),
    "windows": lambda: torch.randn(40).unfold(0, 19, 1),
    "ten axes": lambda: torch.randn([2] * 10).permute(*range(9, -1, -1)),
    "lazily negated": lambda: torch.randn(19, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    x = LAYOUTS[layout]()
    assert_matches_float64(x, uniform_like(x), uniform_like(x))
    assert ops.gelu(x, "tanh").stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize(
    ("layout", "rank"),
    [("channels_last", 1), ("permuted", 1), ("ten axes", 1), ("half of each row", 2)],
)
def test_the_kernel_gets_the_callers_memory(layout, rank, monkeypatch):
    x, seen = LAYOUTS[layout](), []
    monkeypatch.setattr(_core, "gelu", lambda x, y, form: seen.extend([x, y]))
    y = ops.gelu(x)
    assert [(t.data_ptr(), t.ndim) for t in seen] == [(x.data_ptr(), rank), (y.data_ptr(), rank)]


@settings(max_examples=60)
@given(st.data())
def test_merged_axes_pair_the_same_elements(data):
    shape = data.draw(st.lists(st.integers(1, 3), max_size=5))
    strides = [data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 9])) for _ in shape]
    x = torch.arange(100.0).as_strided(shape, strides)
    y = torch.empty_like(x)
    source, target = in_memory_order(x, y)
    target.copy_(source)
    assert torch.equal(x, y)
    assert source.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum(),  # a gradient with no strides at all
        lambda y: y.sum(0).square().sum(),
        lambda y: (torch.cat([y, 2 * y], dim=1) * torch.arange(38)).sum(),  # a slice of one
        lambda y: y.sgn().sum(),  # zeros that have no memory
        lambda y: y.mul_(3).sum(),
    ],
)
def test_gradients_of_any_layout(loss):
    x = torch.randn(7, 19, requires_grad=True)
    found = torch.autograd.grad(loss(ops.gelu(x, "tanh")), x)
    assert_close(found, torch.autograd.grad(loss(F.gelu(x.double(), approximate="tanh")), x))


@pytest.mark.parametrize("layout", ["0-d", "empty", "channels_last", "half of each row"])
def test_opcheck(layout):
    torch.library.opcheck(ops.gelu.op, (LAYOUTS[layout]().requires_grad_(), "tanh"))


def test_opcheck_of_the_backward():
    x, dy = (torch.randn(3, 5, requires_grad=True) for _ in range(2))
    torch.library.opcheck(gelu_backward.op, (x, dy, "tanh"))


def test_a_third_derivative_raises():
    x = torch.randn(5, requires_grad=True)
    (first,) = torch.autograd.grad(ops.gelu(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="gelu_double_backward has no backward"):
        (second + x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_type_as_pytorch_does(dtype):
    x = torch.randn(33, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        found = ops.gelu(x)
        assert found.dtype == F.gelu(x).dtype
    assert torch.equal(found, ops.gelu(x))


def test_a_model_compiles_with_inductor(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # a hit would skip the tracing
    model = torch.nn.Sequential(torch.nn.Linear(7, 19, bias=False), nn.GELU("tanh"))
    stock = torch.nn.Sequential(copy.deepcopy(model[0]), torch.nn.GELU("tanh"))
    x, dy = torch.randn(5, 7), torch.randn(5, 19)
    found, expected = torch.compile(model, fullgraph=True)(x), stock(x)
    assert_close(found, expected)
    torch.autograd.backward([found, expected], [dy, dy])
    assert_close(model[0].weight.grad, stock[0].weight.grad)


def test_module_copies_prints_and_exports():
    module, x = copy.deepcopy(nn.GELU(approximate="tanh")), torch.randn(3, 5)
    assert repr(module) == repr(torch.nn.GELU("tanh"))
    for strict in (False, True):
        program = torch.export.export(module, (x,), strict=strict)
        calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
        assert calls == [torch.ops.tilewright.gelu.default]
        assert_close(program.module()(x), F.gelu(x, approximate="tanh"))
    assert_close(nn.GELU()(x), F.gelu(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.gelu(torch.ones(3), "fast"), "approximate is 'fast', but must be 'none' or"),
        (lambda: ops.gelu(torch.ones(3), True), "approximate is True"),
        (lambda: nn.GELU("Tanh"), "approximate is 'Tanh'"),
        (lambda: ops.gelu(torch.arange(3)), "x is torch.int64, but gelu needs float64"),
        (lambda: ops.gelu(torch.ones(3, dtype=torch.complex64)), "x is torch.complex64"),
        (lambda: ops.gelu(torch.ones(3).numpy()), "x is a ndarray, but gelu needs a torch.Tensor"),
        (lambda: ops.gelu(torch.eye(3).to_sparse()), "x has the layout torch.sparse_coo"),
        (
            lambda: ops.gelu(torch.nested.as_nested_tensor(torch.eye(3), layout=torch.jagged)),
            "x is nested",
        ),
        (lambda: _core.gelu(torch.ones(3), torch.ones(4), 0), "the lengths 3 and 4"),
        (lambda: _core.gelu(torch.ones(3), torch.ones(3, 1), 0), "ranks differ"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("shape", [(), (1031,), (5, 37)])
def test_the_kernels_themselves(run, shape):
    x, dy, ddx = (2 * torch.rand(3, *shape) - 1).unbind()
    found = torch.empty(4, *shape).unbind()
    run(_core.gelu, x, found[0], 1)
    run(_core.gelu_backward, x, dy, found[1], 1)
    run(_core.gelu_double_backward, x, dy, ddx, found[2], found[3], 1)
    exact = derivatives(F.gelu, x.double(), dy.double(), ddx.double(), "tanh")
    assert_close(found, [tensor.float() for tensor in exact])
