"""Loop order, the vector axis and the width of tiles follow the layout, and change no result."""

import itertools

import pytest
import torch

import tilewright as tw
from support.kernel_samples import assert_near, assert_same, sample, transposed
from support.threads import assert_same_on_any_threads

SHAPES = [(1, 1), (2, 3), (16, 16), (17, 33), (70, 5), (130, 67)]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def body_of(kernel, *arguments):
    return kernel.source(*arguments).split("INLINE void kernel(")[1]


def is_widened(kernel, *arguments):
    return "threads" in kernel.source(*arguments, target="ir:widen_tiles")


@tw.kernel
def softmax(x, y):
    for rows in tw.tiles(x.shape[0]):
        e = tw.exp(x[rows, :] - tw.max(x[rows, :], axis=1, keepdims=True))
        y[rows, :] = e / tw.sum(e, axis=1, keepdims=True)


@tw.kernel
def softmax_by_rows(x, y):
    for row in tw.grid(x.shape[0]):
        e = tw.exp(x[row, :] - tw.max(x[row, :]))
        y[row, :] = e / tw.sum(e)


@pytest.mark.parametrize("kernel", [softmax, softmax_by_rows], ids=lambda kernel: kernel.__name__)
@pytest.mark.parametrize(
    "layouts",
    [(transposed, transposed), (transposed, torch.clone), (torch.clone, transposed)],
    ids=["both", "input", "output"],
)
def test_softmax_of_a_transposed_matrix(run, kernel, layouts):
    for shape in SHAPES:
        x, y = (layout(sample(shape)) for layout in layouts)
        run(kernel, x, y)
        assert_near(y, x.double().softmax(1), shape)
    assert "strided" not in body_of(kernel, x, y)


@tw.kernel
def orderings(x, sums, peaks, ordered):
    for rows in tw.tiles(x.shape[0]):
        sums[rows, :] = tw.cumsum(x[rows, :], axis=1)
        peaks[rows, :] = tw.scan(tw.maximum, x[rows, :], axis=1)
        ordered[rows, :] = tw.sort(x[rows, :])[0]


def test_scans_and_sorts_of_a_transposed_matrix(run):
    for shape in [*SHAPES, (70, 1500)]:
        x, *results = (transposed(sample(shape)) for _ in range(4))
        run(orderings, x, *results)
        assert_near(results[0], x.double().cumsum(1), shape)
        assert_same(results[1:], [x.cummax(1).values, x.sort(1).values])
    assert is_widened(orderings, x, *results)


@tw.kernel
def affine(x, scale, y):
    for n, c in tw.grid(x.shape[0], x.shape[1]):
        y[n, c, :, :] = x[n, c, :, :] * scale[c] + c


def test_a_loop_over_channels_takes_a_vector_of_them(run):
    for shape in [(2, 3, 4, 5), (1, 37, 3, 2), (3, 16, 1, 7)]:
        x, scale, y = channels_last(sample(shape)), sample(shape[1]), channels_last(sample(shape))
        run(affine, x, scale, y)
        assert_same(y, x * scale[:, None, None] + torch.arange(shape[1])[:, None, None])
    assert "strided" not in body_of(affine, x, scale, y)
    assert not is_widened(affine, x.contiguous(), scale, y.contiguous())


@tw.kernel
def transpose(x, y):
    for i, j in tw.tiles(x.shape):
        y[j, i] = x[i, j].T


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int64, torch.bool],
    ids=str,
)
def test_a_transpose(run, dtype):
    for shape in SHAPES:
        x, y = sample(shape, dtype), sample(shape[::-1], dtype)
        run(transpose, x, y)
        assert_same(y, x.T, shape)


@tw.kernel
def sum_of_three(a, b, c, y):
    for i in tw.tiles(a.shape[0]):
        y[i] = a[i] + b[i] * c[i]


def test_every_order_of_three_axes(run):
    def permuted(order):
        return (
            sample((5, 18, 35)).permute(order).contiguous().permute(*torch.tensor(order).argsort())
        )

    orders = (0, 1, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)
    for shift in range(3):
        a, b, c, y = map(permuted, orders[shift:] + orders[:shift])
        run(sum_of_three, a, b, c, y)
        assert_same(y, a + b * c)


@tw.kernel
def recurrence(x, y, last):
    for column in tw.grid(x.shape[1]):
        state = 0.0
        for t in range(x.shape[0]):
            state = 0.5 * state + x[t, column]
            y[t, column] = state
        last[column] = state


def test_a_loop_of_scalars_takes_a_vector_of_them(run):
    for shape in SHAPES:
        x, y, last = sample(shape), sample(shape), sample(shape[1])
        run(recurrence, x, y, last)
        expected = torch.stack(list(itertools.accumulate(x, lambda a, b: 0.5 * a + b)))
        assert_same(y, expected)
        assert_same(last, expected[-1])
    assert is_widened(recurrence, x, y, last)


def test_a_batched_loop_reports_an_index_that_is_out_of_range():
    @tw.kernel
    def pick(x, index, y):
        for i in tw.grid(y.shape[0]):
            y[i] = x[index[i]]

    x, index, y = sample(5), torch.arange(40) % 5, torch.ones(40)
    index[21] = 9
    with pytest.raises(tw.ArgumentError, match="index 9 is out of range"):
        pick(x, index, y)
    assert_same(y, torch.cat([x, torch.zeros(5)])[index])


def less_the_largest(x, y, count, j):
    y[:, j] = x[:, j] - tw.max(x[:, j], axis=1, keepdims=True)


def plus_the_start(x, y, count, j):
    y[:, j] = x[:, j] + j.start


def plus_the_size(x, y, count, j):
    y[:, j] = x[:, j] + j.size


def plus_the_place(x, y, count, j):
    y[:, j] = x[:, j] + tw.arange(j.size)


def reversed_tile(x, y, count, j):
    y[:, j] = x[:, j][:, ::-1]


def first_column(x, y, count, j):
    y[:, j] = x[:, j][:, :1]


def running_sum(x, y, count, j):
    y[:, j] = tw.cumsum(x[:, j], axis=1)


def regrouped(x, y, count, j):
    y[:, j] = x[:, j].reshape(j.size, x.shape[0]).T


def counted(x, y, count, j):
    y[:, j] = x[:, j]
    tw.atomic_add(count, 0, 1)


def mixed(x, y, count, j):
    y[:, j] = x[:, j] @ (x[:, j].T @ x[:, j])


@pytest.mark.parametrize(
    "body",
    [
        less_the_largest,
        plus_the_start,
        plus_the_size,
        plus_the_place,
        reversed_tile,
        first_column,
        running_sum,
        regrouped,
        counted,
        mixed,
    ],
    ids=lambda body: body.__name__,
)
def test_tiles_keep_their_size_where_the_kernel_can_tell(body):
    @tw.kernel
    def by_tiles(x, y, count):
        for j in tw.tiles(x.shape[1], 4):
            body(x, y, count, j)

    x = torch.randint(4, (3, 70)).float()
    found, expected = ([torch.zeros_like(x), torch.zeros(1)] for _ in range(2))
    by_tiles(x, *found)
    by_tiles.check(x, *expected)
    assert_same(found, expected)
    assert not is_widened(by_tiles, x, *found)


def test_narrow_columns_are_merged_without_changing_a_bit():
    @tw.kernel
    def column_sums(x, out):
        for j in tw.tiles(x.shape[1], 3):
            out[j] = tw.sum(x[:, j] * j.index, axis=0)

    x, out = sample((700, 1031)), torch.empty(1031)
    assert is_widened(column_sums, x, out)
    assert_same_on_any_threads(lambda: column_sums(x, out) or out.clone())
    terms = x.double() * torch.arange(1031)
    assert ((out - terms.sum(0)).abs() <= 1e-5 * terms.abs().sum(0)).all()


@tw.kernel
def rotate(x, y):
    for i in tw.tiles(x.shape[0]):
        even, odd = x[i, 0::2], x[i, 1::2]
        y[i, 0::2] = even - odd
        y[i, 1::2] = odd + even


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int16], ids=str
)
def test_even_and_odd_elements(run, dtype):
    for width in (2, 30, 32, 64, 134):
        x, y = sample((2, 3, width), dtype)
        even, odd = x[:, 0::2], x[:, 1::2]
        expected = torch.stack([even - odd, odd + even], dim=2).flatten(1)
        run(rotate, x, y)
        run(rotate, x, x)
        assert_same([x, y], [expected] * 2, width)
    assert "store_pairs" in body_of(rotate, x, y)


def test_overlapping_strided_stores_keep_their_order(run):
    @tw.kernel
    def stripes(y):
        n = y.shape[0] // 2 - 1
        for start in (0, 1, 2, 1):
            y[tw.arange(n) * 2 + start] = start
        y[1 : 2 * n + 1 : 2] = 5
        y[0 : 2 * n : 2] = 6
        y[2 : 2 * n + 2 : 2] = 7

    y = torch.zeros(100)
    run(stripes, y)
    assert y.tolist() == [6, *[5, 7] * 49, 0]


@pytest.mark.parametrize("step", [2, 3, 4, 5])
def test_short_strides(run, step):
    @tw.kernel
    def every(x, y):
        y[:] = x[::step]

    for dtype, n in itertools.product((torch.float32, torch.int8, torch.float64), (16, 49)):
        x, y = sample((n - 1) * step + 1, dtype), sample(n, dtype)
        run(every, x, y)
        assert_same(y, x[::step])
