"""`tw.output` and `return`, and the tools that a backward shares with kernels."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilewright as tw
from gradients.kernels import largest, product, rms_norm
from support.results import results_of


def fills(kernel, *inputs):
    return ", 0.0 over" in kernel.source(*inputs, target="ir")


@tw.kernel
def halves(x, gap: int):
    y = tw.output(x.shape, x.dtype)
    half = x.shape[1] // 2
    for rows in tw.tiles(x.shape[0]):
        y[rows, : half - gap], y[rows, half:] = x[rows, : half - gap], x[rows, half:]
    return y


@tw.kernel
def sparse(x, n: int):
    """Each store misses some elements, in a way that might be taken for all of them."""
    diagonal, shifted, masked, added, skipped, unrun, strided = [
        tw.output(x.shape, x.dtype) for _ in (0,) * 7
    ]
    for rows in tw.tiles(x.shape[0], 2):
        diagonal[rows.index, rows.index] = 1
        shifted[rows, 1:] = 1
        tw.store(masked, (rows, slice(None)), 1, where=x[rows, :] > 0)
        added[rows, :] += 1
        strided[rows, ::2], strided[rows, : x.shape[1] // 2] = 1, 1
        for _ in range(n):
            unrun[rows, :] = 1
    for row in tw.grid(x.shape[0]):
        if x[row, 0] > 0:
            continue
        skipped[row, :] = 1
    return diagonal, shifted, masked, added, skipped, unrun, strided


def test_an_output_starts_as_zeros(run):
    x = torch.eye(4)
    sums = [each.sum().item() for each in results_of(run, sparse, x, 0)]
    assert sums == [4, 12, 4, 16, 12, 0, 12]
    assert [results_of(run, halves, x + 1, gap).count_nonzero() for gap in (0, 1)] == [16, 12]


def test_an_output_with_no_elements(run):
    assert results_of(run, tw.kernel(lambda x: tw.output(x.shape)), torch.ones(3, 0)).shape == (
        3,
        0,
    )


def test_no_fill_runs_where_every_element_is_stored():
    x = np.ones((6, 8), np.float32)
    assert not fills(rms_norm, x, x[0]) and not fills(product, x, x.T) and fills(sparse, x, 0)
    assert [halves.check(x, gap).bytes_written // 4 for gap in (0, 1)] == [48, 48 + 42]


def test_results_belong_to_the_library_of_the_inputs():
    x = np.ones((6, 8), np.float32)
    assert type(rms_norm(x, x[0])) is np.ndarray
    assert rms_norm(x.T, x[:, 0]).flags.f_contiguous
    assert type(rms_norm(x, torch.ones(8))) is torch.Tensor
    assert tw.kernel(lambda n: tw.output((n, 2), tw.bool))(3).tolist() == [[False] * 2] * 3
    with pytest.raises(tw.ArgumentError, match="bfloat16, but numpy has no such type"):
        tw.kernel(lambda x: tw.output(x.shape, tw.bfloat16))(x)


def test_a_backward_needs_no_pytorch(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, numpy as np, tilewright as tw\n"
        "@tw.kernel\n"
        "def cube(x):\n"
        "    y = tw.output(x.shape, x.dtype)\n"
        "    y[:] = x[:] ** 3\n"
        "    return y\n"
        "x = np.arange(3.0)\n"
        "print(cube(x), cube.vjp()(x, grad_y=np.ones(3))[0], 'torch' in sys.modules)\n"
    )
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    assert output == "[0. 1. 8.] [ 0.  3. 12.] False\n"


def test_kernels_that_return_compose():
    @tw.kernel
    def layer(x, weight, matrix):
        hidden = product(rms_norm(x, weight), matrix)
        y = rms_norm(hidden, weight)
        return y

    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 3), 3, (3, 3)]
    ]
    torch.testing.assert_close(
        layer(*inputs), rms_norm(product(rms_norm(*inputs[:2]), inputs[2]), inputs[1])
    )
    assert torch.autograd.gradcheck(layer, inputs)
    layer.vjp().check(*inputs, grad_y=torch.ones(5, 3))


def in_a_loop(x):
    for _ in tw.tiles(x.shape[0]):
        tw.output(x.shape)


def returned_twice(x):
    y = tw.output(x.shape)
    return y, y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (in_a_loop, "must stand outside every loop"),
        (returned_twice, "y is returned twice"),
        (lambda x: x, "only tensors that it made with tw.output, not x"),
        (lambda x: x[:], "returns nothing, or tensors that it made"),
        (lambda x: tw.output(x[0].to(tw.int64)), "known only while the kernel runs"),
        (lambda x: tw.output(x.shape[0] - 5), "the extent -2 is negative"),
    ],
)
def test_mistakes_with_outputs(function, message):
    with pytest.raises(tw.Error, match=message):
        tw.kernel(function)(np.ones(3))


def test_mistakes_with_a_backward():
    x, weight = np.ones((2, 3)), np.ones(3)
    for call, message in [
        (lambda: rms_norm.vjp("z")(x, weight, grad_y=x), "no parameter 'z', only x, weight, eps"),
        (lambda: rms_norm.vjp("eps")(x, weight, grad_y=x), "eps is not a tensor of floats"),
        (lambda: rms_norm.vjp()(x, weight), "needs grad_y="),
        (lambda: rms_norm.vjp()(x, weight, grad_y=x, grad_z=x), "no parameter grad_z"),
        (lambda: rms_norm.vjp()(x, weight, grad_y=weight), "floats with 2 axes"),
        (
            lambda: rms_norm.vjp()(x, weight, grad_y=x.T),
            "axis 0 of grad_y has size 3, but must have 2",
        ),
        (lambda: rms_norm.vjp()(x, weight[1:], grad_y=x), "do not broadcast"),
        (lambda: largest.vjp()(x, [weight], grad_where=x[:, 0]), "grad_where must be None"),
        (lambda: tw.kernel(lambda x: None).vjp()(x), "returns nothing, so it has no backward"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            call()


def test_checking_and_tuning():
    x, weight = np.ones((300, 4)), np.ones(4)
    rms_norm.check(x, weight, 0.0, expect={"y": x})
    with pytest.raises(tw.CheckError, match="grad_weight"):
        rms_norm.vjp().check(x, weight, 0.0, grad_y=x, expect={"grad_weight": weight})
    fresh = tw.kernel(rms_norm.__wrapped__)
    for tuning in (
        fresh.tune(x, weight, seconds=0.01, progress=False),
        fresh.vjp().tune(x, weight, grad_y=x, seconds=0.01, progress=False),
    ):
        assert len(tuning.tile_sizes) == 1
    assert fresh.vjp("weight")(x, weight, 0.0, grad_y=x)[0].tolist() == [300] * 4


def test_exporting_a_backward(tmp_path):
    a, b = np.ones((2, 3)), np.ones((3, 2))
    product.vjp("a").export(tmp_path / "slope", a, b, grad_c=a @ b, target="baseline")
    assert (
        "grad_a: float64, rank 2, written; a result, whose shape is that of a"
        in (tmp_path / "slope.h").read_text()
    )
    (tmp_path / "main.c").write_text("""
        #include "slope.h"
        int run(double* gradient) {
          double a[] = {0, 0}, b[] = {1, 2, 3, 4}, upstream[] = {10, 1};
          int64_t row[] = {1, 2}, square[] = {2, 2};
          tw_tensor x = tw_dense(a, TW_FLOAT64, 2, row), y = tw_dense(b, TW_FLOAT64, 2, square);
          tw_tensor dc = tw_dense(upstream, TW_FLOAT64, 2, row);
          tw_tensor da = tw_dense(gradient, TW_FLOAT64, 2, row);
          return slope(&x, &y, &dc, &da) != 0;
        }""")
    for command in (
        "cc -fPIC -c main.c",
        "c++ -std=c++20 -w -fwrapv -fPIC -shared slope.cpp main.o -o slope.so",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    gradient = (ctypes.c_double * 2)(77, 77)
    assert ctypes.CDLL(tmp_path / "slope.so").run(gradient) == 0
    assert list(gradient) == [12, 34]
