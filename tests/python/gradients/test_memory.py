"""Gradients through loads and stores, and how the backward writes them."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks.gradients.kernels import blur, causal_convolution
from gradients.kernels import assert_gradients, product, rms_norm
from support.results import results_of


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def written(kernel, *inputs, **gradients):
    """The lines of the backward's IR that store to a gradient."""
    source = kernel.vjp().source(*inputs, target="ir", **gradients)
    return [line.strip() for line in source.splitlines() if "store grad_" in line]


def test_a_store_that_is_overwritten_gets_no_gradient(run):
    """NVIDIA/warp#1062"""

    @tw.kernel
    def twice(a, c):
        y = tw.output(a.shape, a.dtype)
        for i in tw.tiles(a.shape[0]):
            y[i] = 2 * a[i]
            y[i] = 3 * c[i]
        return y

    ones = torch.ones(3)
    upstream = ones.clone()
    found = results_of(run, twice.vjp(), ones, ones, grad_y=upstream)
    assert [each.tolist() for each in found] == [[0] * 3, [3] * 3]
    assert torch.equal(upstream, ones)


def test_diagonals_gathers_and_broadcasts(run):
    """halide/Halide#7385"""

    @tw.kernel
    def mixed(x, table, indices, weight):
        y = tw.output(indices.shape, x.dtype)
        for i in tw.grid(indices.shape[0]):
            y[i] = x[i, i] + table[indices[i]] + weight[0]
        return y

    ones = torch.ones(3)
    inputs = torch.ones(3, 3), ones, torch.tensor([0, 0, 2]), ones[:1]
    x, table, weight = results_of(run, mixed.vjp(), *inputs, grad_y=ones)
    assert (x.tolist(), table.tolist(), weight.tolist()) == (torch.eye(3).tolist(), [2, 0, 1], [3])


def test_only_the_lane_of_a_scatter_that_arrives_gets_a_gradient(run):
    @tw.kernel
    def scattered(x, indices):
        y = tw.output(x.shape, x.dtype)
        y[indices[:], :] = x[:, :]
        return y

    x, indices = normal(40, 3), torch.randint(9, (40,))
    arrived = torch.isin(x, results_of(run, scattered, x, indices))
    (found,) = results_of(run, scattered.vjp(), x, indices, grad_y=torch.ones_like(x))
    assert torch.equal(found, arrived.double()) and arrived.sum() == 3 * len(indices.unique())


@tw.kernel
def in_passes(x, weight):
    """Each pass reads what the one before it wrote, and overwrites it."""
    y, totals = tw.output(x.shape, x.dtype), tw.output(x.shape[1:], x.dtype)
    for rows in tw.tiles(x.shape[0], 4):
        y[rows, :] = tw.exp(x[rows, :])
        for k in range(weight.shape[0]):
            y[rows, :] = tw.tanh(y[rows, :] * weight[k])
        tw.accumulate(totals, slice(None), tw.sum(y[rows, :] ** 2, axis=0))
    for columns in tw.tiles(x.shape[1], 2):
        y[:, columns] /= totals[columns]
    return y


@tw.kernel
def through_memory(a, b):
    y = tw.output(a.shape, a.dtype)
    for rows in tw.tiles(a.shape[0], 2):
        y[rows, 0] = b[rows, 0]
        for t in range(1, a.shape[1]):
            y[rows, t] = tw.tanh(a[rows, t] * y[rows, t - 1] + b[rows, t])
    return y


def test_a_kernel_that_reads_and_overwrites_its_outputs(run):
    def passes(x, weight):
        y = x.exp()
        for each in weight:
            y = (y * each).tanh()
        return y / y.square().sum(0)

    def steps(a, b):
        states = [b[:, 0]]
        for t in range(1, a.shape[1]):
            states.append((a[:, t] * states[-1] + b[:, t]).tanh())
        return torch.stack(states, 1)

    twice = run is tw.Kernel.check
    assert_gradients(run, in_passes, passes, normal(11, 5), normal(3), twice=twice)
    assert_gradients(run, through_memory, steps, normal(5, 9), normal(5, 9), twice=twice)
    assert "tape" not in through_memory.vjp().source(
        *normal(2, 5, 9), grad_y=normal(5, 9), target="ir"
    )


def test_lists_whose_shapes_differ(run):
    @tw.kernel
    def norms(xs):
        y = tw.output(len(xs), xs[0].dtype)
        for i in tw.grid(len(xs)):
            y[i] = tw.sqrt(tw.sum(xs[i][:] ** 2))
        return y

    for dtype in (torch.float64, torch.bfloat16):
        xs = [normal(n).to(dtype) for n in (3, 70, 1)]
        (found,) = results_of(run, norms.vjp(), xs, grad_y=torch.ones(3, dtype=dtype))
        torch.testing.assert_close(found, [F.normalize(x.double(), dim=0).to(dtype) for x in xs])


def test_stencils(run):
    def convolved(x, weight):
        return F.silu(F.conv1d(F.pad(x, (3, 0)), weight.flip(1)[:, None], groups=len(weight)))

    for shape in [(3, 3), (150, 7), (40, 700)]:
        assert_gradients(
            run,
            blur,
            lambda x, w: F.conv2d(x[None], w[None, None])[0],
            normal(*shape),
            normal(3, 3),
        )
    assert_gradients(run, causal_convolution, convolved, normal(1, 2, 9000), normal(2, 4))


def test_each_gradient_is_written_by_ownership():
    x, weight = normal(9, 9), normal(9)
    fill, *stores = written(rms_norm, x, weight, grad_y=x)
    assert "grad_weight" in fill and ", 0.0 over" in fill
    assert sorted("accumulate" in line for line in stores) == [False, True]
    for line in written(product, x, x, grad_c=x) + written(blur, x, x[:3, :3], grad_y=x[2:, 2:]):
        assert "atomic" not in line and ("accumulate" not in line or "grad_weight" in line)


def test_only_the_wanted_gradients_are_computed():
    x = normal(9, 9)
    assert product.vjp("b").source(x, x, grad_c=x, target="ir").count(" = dot ") == 1


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    x, weight, image = torch.randn(3000, 64), torch.randn(64), torch.randn(600, 600)

    def all_gradients(threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return (
                *rms_norm.vjp()(x, weight, grad_y=x),
                *blur.vjp()(image, x[:3, :3], grad_y=image[2:, 2:]),
                *product.vjp()(image, image, grad_c=image),
            )
        finally:
            torch.set_num_threads(before)

    assert all(map(torch.equal, all_gradients(1), all_gradients(5)))


def test_sums_of_16_bit_gradients_are_rounded_once(run):
    @tw.kernel
    def repeated(x, n: int):
        y = tw.output((n, x.shape[0] - 1), x.dtype)
        for k in range(n):
            y[k, :] = x[1:] + x[:-1]
        return y

    x, upstream = torch.ones(3, dtype=torch.bfloat16), torch.ones(1024, 2, dtype=torch.bfloat16)
    assert results_of(run, repeated.vjp(), x, 1024, grad_y=upstream)[0].tolist() == [
        1024,
        2048,
        1024,
    ]


def changes_its_input(x, b):
    y = tw.output(x.shape, x.dtype)
    y[:] = x[:] * b[:]  # refused here
    b[:] += 100
    return y


def hides_in_bits(x, b):
    y = tw.output(x.shape, x.dtype)
    y[:] = (x[:].bitcast(tw.int32) & -65536).bitcast(tw.float32)  # refused here
    return y


def overwrites_for_a_while(x, b):
    y = tw.output(x.shape, x.dtype)
    y[:] = x[:]
    while tw.sum(y[:]) < 10:  # refused here
        y[:] = y[:] * y[:] + 1
    return y


def reads_its_sums(x, b):
    y = tw.output(x.shape, x.dtype)
    for i in tw.tiles(x.shape[0]):
        tw.accumulate(y, i, x[i])
        y[i] = y[i] * 2  # refused here
    return y


def stages(x, b):
    y = tw.output(x.shape, x.dtype)
    held = tw.scratch((8,), x.dtype)  # refused here
    held[:] = x[:]
    y[:] = held[:]
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (changes_its_input, "elements of b, which the kernel also writes"),  # NVIDIA/warp#947
        (hides_in_bits, "from the bits of a float"),
        (overwrites_for_a_while, "overwritten later"),
        (reads_its_sums, "both accumulates to y and uses it"),
        (stages, "scratch or queues"),
    ],
)
def test_what_cannot_be_reversed_is_refused_at_its_line(function, reason):
    inputs = torch.ones(3, requires_grad=True), torch.full((3,), 10.0)
    with pytest.raises(
        tw.KernelError, match=f"(?s)cannot be differentiated.*{reason}.*refused here"
    ):
        tw.kernel(function)(*inputs).sum().backward()
