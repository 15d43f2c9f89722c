"""The examples, against float64, on sizes and types that their own checks do not cover."""

import functools
import importlib
import runpy

import pytest
import torch
import torch.nn.functional as F

import experts
import packed_attention
import selective_scan
import tilewright as tw
from attention import attention
from cross_entropy import cross_entropy
from gelu import gelu
from layer_norm import layer_norm
from matmul import matmul
from rms_norm import rms_norm
from rope import rope
from softmax import softmax
from square import square
from support.processes import CountingCompiler
from support.results import results_of

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
COMMON_FLOATS = FLOATS[:2]
MATRICES = [(0, 64), (1, 1), (3, 15), (5, 16), (67, 17), (9, 1000), (2, 32_003)]
EXAMPLES = "attention cross_entropy gelu layer_norm matmul rms_norm rope softmax square".split()  # noqa: SIM905
EXAMPLES += ["experts", "packed_attention", "selective_scan"]


def normal(*shape, dtype):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def assert_rounds(actual, exact):
    """`actual` is within PyTorch's tolerance for its type of the float64 result."""
    assert exact.dtype == torch.float64
    tight = {"rtol": 1e-12, "atol": 1e-12} if actual.dtype == torch.float64 else {}
    torch.testing.assert_close(actual, exact.to(actual.dtype), **tight)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_as_a_script_and_does_nothing_on_import(name, capsys):
    path = importlib.import_module(name).__file__
    runpy.run_path(path)
    assert capsys.readouterr().out == ""
    runpy.run_path(path, run_name="__main__")
    assert capsys.readouterr().out.startswith(name)


def assert_is(run, kernel, reference, *inputs, result="y"):
    """The kernel's result and its gradients are those of `reference` in float64."""
    floats = [x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()]
    leaves = {id(x): x.double().detach().requires_grad_() for x in floats}
    exact = reference(*(leaves.get(id(x), x) for x in inputs))
    found = results_of(run, kernel, *inputs)
    assert_rounds(found, exact.detach())
    if not exact.requires_grad:
        return
    # Scaled so that sums over the rows stay near 1, as the tolerances assume.
    upstream = (normal(*exact.shape, dtype=torch.float64) / (1 + len(exact) ** 0.5)).to(found.dtype)
    expected = torch.autograd.grad(exact, list(leaves.values()), upstream.double())
    gradients = results_of(run, kernel.vjp(), *inputs, **{f"grad_{result}": upstream})
    for pair in zip(gradients, expected, strict=True):
        assert_rounds(*pair)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu(run, dtype):
    for n in [0, 1, 15, 16, 17, 4097, 100_003]:
        assert_is(
            run, gelu, functools.partial(F.gelu, approximate="tanh"), 3 * normal(n, dtype=dtype)
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(run, dtype):
    for shape in MATRICES:
        assert_is(run, softmax, lambda x: x.softmax(-1), 4 * normal(*shape, dtype=dtype))


def test_softmax_of_large_and_masked_scores(run):
    x = 1e4 + torch.randn(5, 37)
    x[:, ::3] = -torch.inf
    assert_is(run, softmax, lambda x: x.softmax(-1), x)


def test_experts(run, monkeypatch):
    for name in ("route", "group", "apply_experts"):
        monkeypatch.setattr(
            experts, name, functools.partial(results_of, run, getattr(experts, name))
        )
    for tokens, count, k in [(0, 3, 1), (1, 1, 1), (5, 9, 2), (70, 3, 3)]:
        x, scores, w = (
            torch.randn(tokens, 17),
            torch.randn(tokens, count),
            torch.randn(count, 17, 5),
        )
        exact = experts.reference(x.double(), scores.double(), w.double(), k)
        assert_rounds(experts.mixture(x, scores, w, k), exact)


def test_the_gradients_of_experts():
    inputs = [
        normal(*shape, dtype=torch.float64).requires_grad_()
        for shape in [(170, 17), (170, 4), (4, 17, 5)]
    ]
    results = [function(*inputs, 2) for function in (experts.mixture, experts.reference)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in results))


def test_selective_scan(run):
    for channels, states, steps in [(2, 3, 0), (1, 1, 1), (3, 5, 17), (2, 4, 515)]:
        x, delta = torch.randn(2, channels, steps), 0.1 * torch.rand(2, channels, steps)
        inputs = x, delta, -torch.rand(channels, states), *torch.randn(2, 2, states, steps)
        exact = selective_scan.reference(*(each.double() for each in inputs))
        assert_rounds(results_of(run, selective_scan.selective_scan, *inputs), exact)
        wide = [each.double() for each in inputs]
        assert_is(run, selective_scan.selective_scan, selective_scan.reference, *wide)


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_packed_attention(run, dtype):
    for lengths in [[0], [1], [3, 0, 70, 64]]:
        assert_is(
            run,
            packed_attention.packed_attention,
            lambda q, k, v, starts: packed_attention.reference(q, k, v, starts.diff().tolist()),
            *normal(3, sum(lengths), 2, 9, dtype=dtype),
            torch.tensor([0, *lengths]).cumsum(0),
            result="out",
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm(run, dtype):
    for rows, width in [*MATRICES, (3, 1536), (1031, 33)]:
        assert_is(
            run,
            layer_norm,
            lambda x, *rest: F.layer_norm(x, x.shape[1:], *rest),
            normal(rows, width, dtype=dtype) - 2,
            *normal(2, width, dtype=dtype),
            1e-3,
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(run, dtype):
    for rows, width in MATRICES:
        inputs = normal(rows, width, dtype=dtype), normal(width, dtype=dtype), 1e-6
        assert_is(run, rms_norm, lambda x, *rest: F.rms_norm(x, x.shape[1:], *rest), *inputs)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_matmul(run, dtype):
    for m, k, n in [
        (1, 1, 1),
        (0, 5, 3),
        (128, 0, 128),
        (64, 128, 64),
        (65, 129, 63),
        (7, 515, 131),
    ]:
        a, b = normal(m, k, dtype=dtype) / (1 + k**0.5), normal(k, n, dtype=dtype)
        assert_is(run, matmul, torch.mm, a, b, result="c")


def test_matmul_refuses_shapes_that_do_not_fit():
    with pytest.raises(tw.ArgumentError, match=r"cannot multiply \(4, 5\) by \(6, 7\)"):
        matmul(torch.ones(4, 5), torch.ones(6, 7))


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_rope_rotates_queries_and_keys_inside_a_fused_buffer(run, dtype):
    def rotated(x):
        first, second = x.double().chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        return x * cos.double().repeat(1, 2)[:, None] + turned * sin.double().repeat(1, 2)[:, None]

    for tokens, heads, groups, width in [(1, 1, 1, 2), (37, 3, 3, 34), (130, 8, 2, 128)]:
        qkv = normal(tokens, heads + 2 * groups, width, dtype=dtype)
        angles = 7 * torch.rand(tokens + 3, width // 2)
        cos, sin = angles[:tokens].cos(), angles[:tokens].sin()
        q, k, v = qkv.split([heads, groups, groups], dim=1)
        exact, values = torch.cat([rotated(q), rotated(k)], dim=1), v.clone()
        run(rope, q, k, cos, sin)
        assert_rounds(qkv[:, : heads + groups], exact)
        assert torch.equal(v, values)


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_cross_entropy_and_its_gradient(run, dtype):
    for rows, classes, ignored in [(1, 1, -100), (37, 17, 3), (70, 1001, -1), (3, 256_000, -100)]:
        logits, targets = 3 * normal(rows, classes, dtype=dtype), torch.randint(classes, (rows,))
        targets[0], targets[1::3] = classes - 1, ignored
        inputs, dlosses = (logits, targets, ignored), torch.rand(rows)
        (dlogits,) = results_of(run, cross_entropy.vjp(), *inputs, grad_losses=dlosses)

        leaf = logits.double().requires_grad_()
        exact = F.cross_entropy(leaf, targets, ignore_index=ignored, reduction="none")
        exact.backward(dlosses.double())
        assert_rounds(results_of(run, cross_entropy, *inputs), exact.detach())
        # Most of this gradient is far below any absolute tolerance.
        rtol = 1e-5 + torch.finfo(dtype).eps
        torch.testing.assert_close(dlogits.double(), leaf.grad, rtol=rtol, atol=1e-12)


@pytest.mark.parametrize("target", [-1, 10, 2**40])
def test_cross_entropy_reports_a_target_that_is_no_class(target):
    with pytest.raises(tw.ArgumentError, match=f"index {target} is out of range .* of logits"):
        cross_entropy(torch.randn(3, 10), torch.tensor([0, target, -100]))


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_attention(run, dtype):
    def reference(q, k, v):
        future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
        scores = q @ k.mT / q.shape[2] ** 0.5
        return scores.masked_fill(future, -torch.inf).softmax(-1) @ v

    for heads, tokens, width, value_width in [(1, 1, 1, 1), (2, 64, 16, 16), (3, 131, 40, 17)]:
        q, k = normal(2, heads, tokens, width, dtype=dtype)
        v = normal(heads, tokens, value_width, dtype=dtype)
        assert_is(run, attention, reference, q, k, v, result="out")


def test_square_is_exact(run):
    for shape in [(4, 8, 512), (1, 1, 512), (7, 32, 512), (6, 5, 3)]:
        keys = normal(*shape, dtype=torch.bfloat16)
        assert torch.equal(results_of(run, square, keys).double(), keys.double() ** 2)


def test_square_is_compiled_once_for_all_token_counts_and_depths(tmp_path, monkeypatch):
    compiler = CountingCompiler(tmp_path / "c++")
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "/dev/null/nothing is kept")
    fresh = tw.kernel(square.__wrapped__)
    for tokens in [4, 1, 2, 3, 5, 11]:
        for depth in range(1, 33):
            keys = normal(tokens, depth, 512, dtype=torch.bfloat16)
            assert torch.equal(fresh(keys).double(), keys.double() ** 2)
    assert len(compiler.runs) == 1

    with pytest.raises(tw.ArgumentError, match="is 33, but this kernel takes at most 32"):
        fresh(torch.ones(4, 33, 512, dtype=torch.bfloat16))
