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
from cross_entropy import cross_entropy, cross_entropy_backward
from gelu import gelu
from layer_norm import layer_norm, layer_norm_backward
from matmul import matmul
from rms_norm import rms_norm
from rope import rope
from softmax import softmax
from square import square
from support.processes import CountingCompiler

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
COMMON_FLOATS = FLOATS[:2]
MATRICES = [(0, 64), (1, 1), (3, 15), (5, 16), (67, 17), (9, 1000), (2, 32_003)]
EXAMPLES = "attention cross_entropy gelu layer_norm matmul rms_norm rope softmax square".split()  # noqa: SIM905
EXAMPLES += ["experts", "packed_attention", "selective_scan"]


def normal(*shape, dtype):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def unwritten(*shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype)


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


@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu(run, dtype):
    for n in [0, 1, 15, 16, 17, 4097, 100_003]:
        x, y = 3 * normal(n, dtype=dtype), unwritten(n, dtype=dtype)
        run(gelu, x, y)
        assert_rounds(y, F.gelu(x.double(), approximate="tanh"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(run, dtype):
    for shape in MATRICES:
        x, y = 4 * normal(*shape, dtype=dtype), unwritten(*shape, dtype=dtype)
        run(softmax, x, y)
        assert_rounds(y, x.double().softmax(-1))


def test_experts(run, monkeypatch):
    for name in ("route", "group", "apply_experts"):
        monkeypatch.setattr(experts, name, functools.partial(run, getattr(experts, name)))
    for tokens, count, k in [(0, 3, 1), (1, 1, 1), (5, 9, 2), (70, 3, 3)]:
        x, scores, w = (
            torch.randn(tokens, 17),
            torch.randn(tokens, count),
            torch.randn(count, 17, 5),
        )
        exact = experts.reference(x.double(), scores.double(), w.double(), k)
        assert_rounds(experts.mixture(x, scores, w, k), exact)


def test_selective_scan(run):
    for channels, states, steps in [(2, 3, 0), (1, 1, 1), (3, 5, 17), (2, 4, 515)]:
        x, delta = torch.randn(2, channels, steps), 0.1 * torch.rand(2, channels, steps)
        inputs = x, delta, -torch.rand(channels, states), *torch.randn(2, 2, states, steps)
        y = unwritten(*x.shape, dtype=x.dtype)
        run(selective_scan.selective_scan, *inputs, y)
        assert_rounds(y, selective_scan.reference(*(each.double() for each in inputs)))


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_packed_attention(run, dtype):
    for lengths in [[0], [1], [3, 0, 70, 64]]:
        q, k, v = normal(3, sum(lengths), 2, 9, dtype=dtype)
        out, starts = unwritten(*v.shape, dtype=dtype), torch.tensor([0, *lengths]).cumsum(0)
        run(packed_attention.packed_attention, q, k, v, starts, out)
        assert_rounds(out, packed_attention.reference(q.double(), k.double(), v.double(), lengths))


def test_softmax_of_large_and_masked_scores_in_place(run):
    x = 1e4 + torch.randn(5, 37)
    x[:, ::3] = -torch.inf
    exact = x.double().softmax(-1)
    run(softmax, x, x)
    assert_rounds(x, exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm(run, dtype):
    for rows, width in [*MATRICES, (3, 1536)]:
        x, y = normal(rows, width, dtype=dtype) - 2, unwritten(rows, width, dtype=dtype)
        weight, bias = normal(2, width, dtype=dtype)
        run(layer_norm, x, weight, bias, y, 1e-5)
        assert_rounds(y, F.layer_norm(x.double(), (width,), weight.double(), bias.double(), 1e-5))


@pytest.mark.parametrize("dtype", [*COMMON_FLOATS, torch.float64])
def test_layer_norm_backward_adds_to_the_parameters_gradients(run, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    for rows, width in [*MATRICES, (1031, 33)]:
        x, weight = normal(rows, width, dtype=dtype), normal(width, dtype=wide)
        dy = normal(rows, width, dtype=dtype) / (1 + rows**0.5)
        dx, (dweight, dbias) = unwritten(rows, width, dtype=dtype), torch.ones(2, width, dtype=wide)
        run(layer_norm_backward, x, weight, dy, dx, dweight, dbias, 1e-3)

        inputs = [t.double().requires_grad_() for t in (x, weight, torch.zeros(width))]
        y = F.layer_norm(inputs[0], (width,), *inputs[1:], 1e-3)
        exact = torch.autograd.grad(y, inputs, dy.double())
        assert_rounds(dx, exact[0])
        assert_rounds(dweight, 1 + exact[1])
        assert_rounds(dbias, 1 + exact[2])


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(run, dtype):
    for rows, width in MATRICES:
        x, y = normal(rows, width, dtype=dtype), unwritten(rows, width, dtype=dtype)
        weight = normal(width, dtype=dtype)
        run(rms_norm, x, weight, y, 1e-6)
        assert_rounds(y, F.rms_norm(x.double(), (width,), weight.double(), 1e-6))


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
        c = unwritten(m, n, dtype=dtype)
        run(matmul, a, b, c)
        assert_rounds(c, a.double() @ b.double())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 5), (6, 7), (4, 7)], r"cannot multiply \(4, 5\) by \(6, 7\)"),
        ([(4, 5), (5, 7), (3, 7)], r"\(4, 5\) @ \(5, 7\) does not give \(3, 7\)"),
    ],
)
def test_matmul_refuses_shapes_that_do_not_fit(shapes, message):
    a, b, c = map(torch.ones, shapes)
    with pytest.raises(tw.ArgumentError, match=message):
        matmul(a, b, c)
    assert (c == 1).all()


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
        losses, log_totals = unwritten(2, rows, dtype=torch.float32)
        dlosses, dlogits = torch.rand(rows), unwritten(rows, classes, dtype=dtype)
        run(cross_entropy, logits, targets, losses, log_totals, ignored)
        run(cross_entropy_backward, logits, targets, log_totals, dlosses, dlogits, ignored)

        leaf = logits.double().requires_grad_()
        exact = F.cross_entropy(leaf, targets, ignore_index=ignored, reduction="none")
        exact.backward(dlosses.double())
        assert_rounds(losses, exact.detach())
        # Most of this gradient is far below any absolute tolerance.
        rtol = 1e-5 + torch.finfo(dtype).eps
        torch.testing.assert_close(dlogits.double(), leaf.grad, rtol=rtol, atol=1e-12)


@pytest.mark.parametrize("target", [-1, 10, 2**40])
def test_cross_entropy_reports_a_target_that_is_no_class(target):
    with pytest.raises(tw.ArgumentError, match=f"index {target} is out of range .* of logits"):
        cross_entropy(torch.randn(3, 10), torch.tensor([0, target, -100]), *torch.empty(2, 3))


@pytest.mark.parametrize("dtype", COMMON_FLOATS)
def test_attention(run, dtype):
    for heads, tokens, width, value_width in [(1, 1, 1, 1), (2, 64, 16, 16), (3, 131, 40, 17)]:
        q, k = normal(2, heads, tokens, width, dtype=dtype)
        v = normal(heads, tokens, value_width, dtype=dtype)
        out = unwritten(*v.shape, dtype=dtype)
        run(attention, q, k, v, out)
        scores = q.double() @ k.double().mT / width**0.5
        future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
        assert_rounds(out, scores.masked_fill(future, -torch.inf).softmax(-1) @ v.double())


def test_square_is_exact(run):
    for shape in [(4, 8, 512), (1, 1, 512), (7, 32, 512), (6, 5, 3)]:
        keys, out = normal(*shape, dtype=torch.bfloat16), unwritten(*shape, dtype=torch.float32)
        run(square, keys, out)
        assert torch.equal(out.double(), keys.double() ** 2)


def test_square_is_compiled_once_for_all_token_counts_and_depths(tmp_path, monkeypatch):
    compiler = CountingCompiler(tmp_path / "c++")
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "/dev/null/nothing is kept")
    fresh = tw.kernel(square.__wrapped__)
    for tokens in [4, 1, 2, 3, 5, 11]:
        for depth in range(1, 33):
            keys = normal(tokens, depth, 512, dtype=torch.bfloat16)
            out = unwritten(*keys.shape, dtype=torch.float32)
            fresh(keys, out)
            assert torch.equal(out.double(), keys.double() ** 2)
    assert len(compiler.runs) == 1

    out = torch.zeros(4, 33, 512)
    with pytest.raises(tw.ArgumentError, match="is 33, but this kernel takes at most 32"):
        fresh(torch.ones(4, 33, 512, dtype=torch.bfloat16), out)
    assert not out.any()
