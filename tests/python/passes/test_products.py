"""Products in place, on narrow operands, with few rows, and in every layout."""

import itertools

import pytest
import torch

import tilewright as tw
from support.kernel_samples import assert_same, sample, transposed
from support.threads import assert_same_on_any_threads

# As (m, k, n): around the rows of a block and of a group, and the width and depth of a panel.
SIZES = [
    (1, 1, 1),
    (1, 70, 33),
    (4, 17, 5),
    (5, 0, 3),
    (7, 129, 1),
    (16, 16, 16),
    (49, 130, 81),
    (97, 9, 530),
]


def whole(shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(0 if dtype == torch.uint8 else -4, 5, shape).to(dtype)


def spaced(x):
    return x.repeat_interleave(3, dim=-1)[..., ::3]


@tw.kernel
def in_steps(a, b, c):
    for i, j in tw.tiles(c.shape):
        total = tw.zeros((i, j), c.dtype)
        for k in tw.steps(a.shape[1]):
            total += tw.dot(a[i, k], b[k, j])
        c[i, j] = total


@tw.kernel
def added_to_output(a, b, c):
    for i, j in tw.tiles(c.shape):
        c[i, j] = a[i, :] @ b[:, j] + c[i, j]


LAYOUTS = [*itertools.product((torch.clone, transposed), repeat=2), (spaced, spaced)]


@pytest.mark.parametrize("layouts", LAYOUTS, ids=lambda pair: "-".join(f.__name__ for f in pair))
def test_every_layout(run, layouts):
    for m, k, n in SIZES:
        a, b, c = layouts[0](whole((m, k))), layouts[1](whole((k, n))), whole((m, n))
        run(in_steps, a, b, c)
        assert_same(c, a @ b, (m, k, n))


@pytest.mark.parametrize("layout", [torch.clone, transposed], ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_product_is_added_to_its_output(run, layout, dtype):
    for m, k, n in [*SIZES, (2, 8200, 3)]:
        a, b, c = (
            whole((m, k), dtype),
            transposed(whole((k, n), dtype)),
            layout(whole((m, n), dtype)),
        )
        expected = a @ b + c
        run(added_to_output, a, b, c)
        assert_same(c, expected, (m, k, n))


@pytest.mark.parametrize(
    "types",
    [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.int8), (torch.uint8, torch.float16)],
    ids=str,
)
def test_narrow_operands(run, types):
    for m, k, n in SIZES:
        a, b, c = whole((m, k), types[0]), transposed(whole((k, n), types[1])), whole((m, n))
        run(in_steps, a, b, c)
        assert_same(c, a.float() @ b.float(), (m, k, n))


@tw.kernel
def dequantised(x, w, scale, y):
    for i, j in tw.tiles(y.shape):
        total = tw.zeros((i, j))
        for k in tw.steps(x.shape[1]):
            total += tw.dot(x[i, k], (w[j, k].to(tw.float32) * scale[j, None]).T)
        y[i, j] = total


@tw.kernel
def dequantised_on_the_left(x, w, scale, y):
    for j in tw.tiles(w.shape[0]):
        y[:, j] = tw.dot(w[j, :] * scale[j, None], x[:, :].T).T


@pytest.mark.parametrize("kernel", [dequantised, dequantised_on_the_left], ids=lambda k: k.__name__)
def test_few_rows_by_computed_weights(run, kernel):
    for m, k, n in SIZES:
        x, w, scale, y = whole((m, k)), whole((n, k), torch.int8), whole((n,)), whole((m, n))
        run(kernel, x, w, scale, y)
        assert torch.equal(y, x @ (w * scale[:, None]).T), (m, k, n)
    assert "reduce" in kernel.source(x, w, scale, y, target="ir:specialise_thin_dots")


def test_an_operand_may_be_the_total(run):
    @tw.kernel
    def powers(a, count, out):
        total = a[:, :]
        for _ in range(count):
            before = total
            total = total + total @ a[:, :]
            out[0, :, :] = before
        out[1, :, :] = total
        a[:, :] = a[:, :] @ a[:, :]

    for n in (1, 7, 20):
        a, out = whole((n, n)).sign(), torch.zeros(2, n, n)
        once, square = a + a @ a, a @ a
        twice = once + once @ a
        run(powers, a, 2, out)
        assert torch.equal(a, square)
        assert torch.equal(out, torch.stack([once, twice]))


def test_steps_stay_apart_if_the_total_is_read_between_them():
    @tw.kernel
    def steps_of(a, b, c, peaks):
        total = tw.zeros(c.shape)
        for k in tw.steps(a.shape[1]):
            total += a[:, k] @ b[k, :]
            peaks[k] = tw.max(total)
        c[:, :] = total

    a, b, c, peaks = torch.ones(2, 300), torch.ones(300, 2), torch.zeros(2, 2), torch.zeros(300)
    steps_of(a, b, c, peaks)
    assert peaks.unique().tolist() == [128, 256, 300]


def test_batches(run):
    @tw.kernel
    def batched(a, b, c):
        for n in tw.tiles(a.shape[0]):
            c[n] = a[n] @ b[n]

    for m, k, n in [(1, 3, 5), (16, 16, 16), (7, 20, 32)]:
        a, b, c = whole((9, m, k)), whole((9, k, n)), whole((9, m, n))
        run(batched, a, b, c)
        assert torch.equal(c, a @ b)


@pytest.mark.parametrize("m", [1, 68, 260])
def test_no_bit_depends_on_the_threads(m):
    a, b, c = sample((m, 300)), sample((300, 600)), torch.empty(m, 600)
    assert "threads" in in_steps.source(a, b, c, target="ir:widen_tiles")
    assert_same_on_any_threads(lambda: in_steps(a, b, c) or c.clone())
