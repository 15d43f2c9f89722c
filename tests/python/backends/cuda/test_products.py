"""Products whose results stay in registers, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import emulation
import tilewright as tw
from backends.cuda.sources import stages_of
from benchmarks.given_outputs import attention, matmul
from packed_attention import packed_attention
from packed_attention import reference as packed_reference
from support.kernel_samples import assert_same, transposed
from support.results import results_of

HALVES = [torch.bfloat16, torch.float16]


def whole_numbers(*shape, dtype=torch.bfloat16):
    """Their products and sums are exact, so a wrong element cannot hide in a tolerance."""
    return torch.randint(-4, 5, shape).to(dtype)


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "layouts",
    list(itertools.product([torch.clone, transposed], repeat=2)),
    ids=["NN", "NT", "TN", "TT"],
)
def test_every_transpose(gpu, dtype, layouts):
    for m, n, k in [(64, 128, 320), (70, 45, 203)]:
        a, b = (
            layouts[0](whole_numbers(m, k, dtype=dtype)),
            layouts[1](whole_numbers(k, n, dtype=dtype)),
        )
        c = torch.empty(m, n)
        gpu(matmul, a, b, c)
        assert_same(c, a.float() @ b.float())
        assert "TiledProduct" in stages_of(matmul, a, b, c)


def test_a_large_result_gets_larger_tiles(gpu):
    a, b, c = whole_numbers(1480, 24), whole_numbers(24, 1470), torch.empty(1480, 1470)
    gpu(matmul, a, b, c)
    assert_same(c, a.float() @ b.float())
    assert "128, 128, 64" in stages_of(matmul, a, b, c)


def test_a_short_last_step_ignores_what_shared_memory_holds(gpu):
    a, b, c = whole_numbers(64, 200), whole_numbers(200, 64), torch.empty(64, 64)
    a[0, 20], b[84, 1] = torch.inf, torch.nan  # in the ring, at places that the last step skips
    gpu(matmul, a, b, c)
    assert_same(c, (a.float()[:, :, None] * b.float()).sum(1))


@tw.kernel
def linear(x, w, scale, y):
    for i, j in tw.tiles(y.shape):
        y[i, j] = tw.maximum(x[i, :] @ (w[j, :] * scale[j, None]).to(x.dtype).T, 0)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("depth", [80, 1100])
def test_a_whole_depth_and_a_computed_operand(gpu, dtype, depth):
    x, w = whole_numbers(70, depth, dtype=dtype), whole_numbers(33, depth, dtype=torch.int8)
    scale, y = whole_numbers(33, dtype=torch.float32), torch.empty(70, 33)
    gpu(linear, x, w, scale, y)
    assert_same(y, (x.float() @ (w * scale[:, None]).T).relu())
    assert "TiledProduct" in stages_of(linear, x, w, scale, y)


def test_a_long_depth_stays_accurate(gpu):
    @tw.kernel
    def product(a, b, c):
        c[:, :] = a[:, :] @ b[:, :]

    a, b, c = torch.full((2, 100_000), 0.1), torch.ones(100_000, 2), torch.empty(2, 2)
    gpu(product, a, b, c)
    assert_close(c, a.double() @ b.double(), 1e-6)


@tw.kernel
def batched(a, b, c):
    for n in tw.tiles(a.shape[0], 3):
        c[n] = a[n] @ b[n]


@pytest.mark.parametrize(
    "sizes", [(16, 16, 16), (1, 40, 100), (48, 1, 300), (3, 300, 20), (270, 70, 260)]
)
def test_batches_of_any_size(gpu, sizes):
    m, n, k = sizes
    a, b, c = whole_numbers(4, m, k), whole_numbers(4, k, n), torch.empty(4, m, n)
    gpu(batched, a, b, c)
    assert_same(c, a.float() @ b.float())


def test_a_carried_sum_that_is_too_wide_for_registers(gpu):
    @tw.kernel
    def by_rows(a, b, c):
        for i in tw.tiles(a.shape[0], 32):
            total = tw.zeros((i, b.shape[1]))
            for k in tw.steps(a.shape[1], 48):
                total += a[i, k] @ b[k, :]
            c[i, :] = total

    for dtype in (torch.bfloat16, torch.float64):
        a, b, c = (
            whole_numbers(40, 100, dtype=dtype),
            whole_numbers(100, 330, dtype=dtype),
            torch.empty(40, 330),
        )
        gpu(by_rows, a, b, c)
        assert_same(c, a.float() @ b.float())


def causal(q, k, v):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)


@pytest.mark.parametrize(
    ("dtype", "tokens", "width"),
    [
        (torch.float16, 192, 64),
        (torch.float16, 150, 80),
        (torch.bfloat16, 131, 37),
        (torch.float32, 100, 32),
    ],
)
def test_attention(gpu, dtype, tokens, width):
    q, k, v, out = torch.randn(4, 2, tokens, width).to(dtype)
    gpu(attention, q, k, v, out, tokens % 2 == 0)
    assert_close(out, causal(q, k, v), max(2 * torch.finfo(dtype).eps, 1e-5))


def test_attention_keeps_its_scores_in_registers():
    stages = stages_of(attention, *torch.empty(4, 2, 256, 64, dtype=torch.bfloat16))
    assert stages.count("in_shared<") == 3  # the queries, the keys and the values
    assert "spilled" not in stages
    assert stages.count("device::barrier()") <= 2


def test_attention_over_packed_sequences(gpu):
    lengths = [5, 150, 0, 64]
    q, k, v = torch.randn(3, sum(lengths), 2, 32).half()
    out = results_of(gpu, packed_attention, q, k, v, torch.tensor([0, *lengths]).cumsum(0))
    assert_close(out, packed_reference(q.double(), k.double(), v.double(), lengths), 2e-3)


@tw.kernel
def chained(a, b, c, by_rows, by_columns, sums):
    """One result as the left operand, as its transpose, and in both reductions."""
    for j in tw.tiles(b.shape[0], 64):
        kept = tw.zeros((j, c.shape[1]))
        for i in tw.steps(a.shape[0], 64):
            s = a[i, :] @ b[j, :].T
            kept += s.to(a.dtype).T @ c[i, :]
            tw.accumulate(by_rows, (i, slice(None)), s.to(a.dtype) @ b[j, :])
            tw.accumulate(sums, j, tw.sum(s - tw.max(s, axis=1, keepdims=True), axis=0))
        by_columns[j, :] = kept


@pytest.mark.parametrize("rows", [128, 150])
def test_a_result_used_in_every_way(gpu, rows):
    a, b, c = (whole_numbers(n, 48, dtype=torch.float16) for n in (rows, 128, rows))
    results = torch.zeros(rows, 48), torch.zeros(128, 48), torch.zeros(128)
    gpu(chained, a, b, c, *results)
    s = a.float() @ b.float().T
    peaks = s.view(rows, 2, 64).amax(2).repeat_interleave(64, 1)
    assert_same(results, (s @ b.float(), s.T @ c.float(), (s - peaks).sum(0)))


def test_an_operand_that_the_loop_writes_is_not_fetched_early(gpu):
    @tw.kernel
    def powers(a, x):
        for n in tw.grid(x.shape[0]):
            for step in range(1, x.shape[1]):
                x[n, step] = a[:, :] @ x[n, step - 1]

    a, x = (
        torch.eye(32)[torch.randperm(32)].half(),
        whole_numbers(2, 5, 32, 32, dtype=torch.float16),
    )
    expected = torch.stack([a.float().matrix_power(i) @ x[:, 0].float() for i in range(5)], 1)
    gpu(powers, a, x)
    assert_same(x, expected.half())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("kLeft ? lane / 8 % 2 : lane / 16", "lane / 8 % 2"),
        ("load_matrices<!kDepthIsRow>", "load_matrices<false>"),
        ("return offset ^ flip(offset / kWidth);", "return offset;"),
        ("wait_for_copies(i64(1));", "wait_for_copies(i64(2));"),
        ("wait_for_copies(i64(1));\n        device::barrier();", "wait_for_copies(i64(1));"),
        ("if (depth < kDepth) clear_beyond(a, b, depth);", ""),
    ],
)
def test_the_emulation_notices_a_planted_mistake(double, right, wrong):
    def plant(source):
        assert right in source
        return source.replace(right, wrong)

    a, b, c = whole_numbers(64, 328), whole_numbers(328, 64), torch.empty(64, 64)
    with emulation.edited(plant):
        emulation.run(matmul, a, b, c)
    assert not torch.equal(c, a.float() @ b.float())
