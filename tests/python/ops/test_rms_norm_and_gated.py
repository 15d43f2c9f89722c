"""The two operators whose backward the compiler writes, against PyTorch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from support.results import results_of
from tilewright import ops
from tilewright.ops import _layer_kernels

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SHAPES = [(7,), (0, 4), (3, 0), (1, 1), (2, 3, 65), (300, 33), (2, 5000)]
GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def exact_norm(x, weight=None, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight)


def assert_right(function, exact, *tensors):
    def results(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        y = function(*leaves)
        upstream = (torch.arange(y.numel()) % 7 - 2).view(y.shape) / 4
        return y, *torch.autograd.grad(y, leaves, upstream.to(y))

    expected = results(exact, [x.double() for x in tensors])
    for a, b in zip(results(function, tensors), expected, strict=True):
        tolerance = torch.finfo(a.dtype).eps * (1 if a.itemsize == 2 else 16)
        scale = float(b.detach().abs().max()) if b.numel() else 0
        assert_close(a.double(), b, rtol=tolerance, atol=tolerance * max(scale, 1) / 2)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type(dtype):
    x, up = (3 * torch.randn(2, 37, 70)).to(dtype)
    assert_right(ops.rms_norm, exact_norm, x, up[0])
    assert_right(ops.gated, lambda gate, up: F.silu(gate) * up, x, up)
    assert ops.rms_norm(x, up[0].float()).dtype is ops.gated(x, up).dtype is dtype


@pytest.mark.parametrize("name", ["rms_norm", *GATES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_back_end(run, name, dtype):
    x, other, upstream = (3 * torch.randn(3, 67, 70)).to(dtype)
    if name == "rms_norm":
        kernel, arguments, exact = _layer_kernels.rms_norm, (x, other[0], 1e-6), exact_norm
    else:
        kernel, arguments = _layer_kernels.gated, (x, other, list(GATES).index(name))
        exact = lambda gate, up: GATES[name](gate) * up  # noqa: E731
    found = (
        results_of(run, kernel, *arguments),
        *results_of(run, kernel.vjp(), *arguments, grad_y=upstream),
    )
    leaves = [each.double().requires_grad_() for each in arguments[:2]]
    expected = (y := exact(*leaves)), *torch.autograd.grad(y, leaves, upstream.double())
    for a, b in zip(found, expected, strict=True):
        assert a.dtype is dtype and a.double().dist(b) < 2 * torch.finfo(dtype).eps * b.norm()


def test_second_derivatives():
    x, other = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(
        lambda x, y: ops.gated(ops.rms_norm(x, y[0]), y), (x, other)
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_shape(shape):
    x, up = torch.randn(2, *shape)
    assert_right(ops.rms_norm, exact_norm, x, torch.randn(shape[-1]))
    assert_right(lambda x: ops.rms_norm(x, eps=0.5), lambda x: exact_norm(x, eps=0.5), x)
    assert_right(ops.gated, lambda gate, up: F.silu(gate) * up, x, up)


@pytest.mark.parametrize("activation", GATES)
def test_every_activation_on_two_halves_of_a_tensor(activation):
    assert_right(
        lambda x: ops.gated(*x.chunk(2, -1), activation),
        lambda x: GATES[activation](x[..., :21]) * x[..., 21:],
        4 * torch.randn(3, 5, 42),
    )


@pytest.mark.parametrize("activation", GATES)
def test_no_finite_gate_overflows(activation):
    gate = torch.tensor([-1e30, -200, 0, 200, 1e30], requires_grad=True)
    y = ops.gated(gate, torch.ones(5), activation)
    assert_close(y, gate.relu())
    assert torch.autograd.grad(y.sum(), gate)[0].tolist() == [0, 0, 0.5, 1, 1]


def test_the_definitions_and_mixed_types():
    x, up = torch.randn(2, 4, 9)
    assert_right(ops.rms_norm_reference, exact_norm, x, up[0])
    assert_close(ops.gated(x.bfloat16(), up), ops.gated_reference(x.bfloat16().float(), up))
    assert_close(ops.gated(x[0, 0], up[0, 0]), ops.gated_reference(x[0, 0], up[0, 0]))
    assert not ops.rms_norm(torch.zeros(2, 3)).any()


@pytest.mark.parametrize("trains_both", [False, True])
def test_only_the_inputs_are_saved(trains_both):
    x, up = (
        torch.randn(2, 3, 8, requires_grad=True),
        torch.randn(2, 3, 8, requires_grad=trains_both),
    )
    weight, saved = torch.randn(8, requires_grad=trains_both), set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.add(x.data_ptr()), lambda _: None
    ):
        ops.rms_norm(x, weight), ops.gated(x, up)
    assert saved == {each.data_ptr() for each in (x, up, weight)}


def test_they_compile_as_one_graph():
    def block(x, weight):
        return ops.gated(ops.rms_norm(x, weight), x, "gelu")

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 5):
        exact = lambda x, weight: F.gelu(exact_norm(x, weight)) * x  # noqa: E731
        assert_right(compiled, exact, torch.randn(2, rows, 8), torch.randn(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: ops.rms_norm(x, x[0, :2]),
            r"weight has shape \(2,\) on cpu, but must be \(4,\)",
        ),
        (lambda x: ops.rms_norm(x, 1e-6), "weight is a float"),
        (lambda x: ops.rms_norm(x.long()), "x is torch.int64"),
        (lambda x: ops.rms_norm(x[0, 0]), "x has no axes"),
        (lambda x: ops.rms_norm(x, eps=-1), "eps is -1"),
        (lambda x: ops.rms_norm(x, eps=math.nan), "eps is nan"),
        (lambda x: ops.gated(x, x.T), r"gate has shape \(3, 4\) on cpu, but up has \(4, 3\)"),
        (lambda x: ops.gated(x, x, "relu"), "activation is 'relu'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call(torch.ones(3, 4))
