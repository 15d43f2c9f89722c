"""Gradients through loops and branches. Docstrings name other compilers' reports."""

import math
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from gradients.kernels import assert_gradients
from random_programs import gradients
from support.paths import ROOT
from support.results import results_of


def numbers(*values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@tw.kernel
def folded(x, n: int, function: tw.Const[object]):
    y = tw.output((), x.dtype)
    y[...] = function(x, n)
    return y


def squared_sum(x, n):
    total, term = 0.0, x[0]
    for _ in range(n):
        total += term
    return total * total


def power(x, n):
    product = 1.0
    for _ in range(n):
        product *= x[0]
    return product


def running_product(x, n):
    product = 1.0
    for i in range(n):
        product *= x[i]
    return product


def slope(run, function, x, n):
    return results_of(run, folded.vjp(), x, n, function, grad_y=x.new_ones(()))[0].tolist()


def test_carried_values_with_a_run_time_bound(run):
    """NVIDIA/warp#1694. Warp's gradient of the last product is (288, 48, 4)."""
    assert [slope(run, squared_sum, numbers(2), n) for n in (3, 0)] == [[36], [0]]
    assert [slope(run, power, numbers(2), n) for n in (3, 0)] == [[12], [0]]
    assert slope(run, running_product, numbers(2, 3, 4), 3) == [12, 8, 6]


def test_a_long_loop_loses_no_step(run):
    """taichi-dev/taichi#8027"""
    assert slope(run, power, numbers(1), 20_000) == [20_000]


def skipping(x, n):
    best = x[0] * 0 - 9
    for i in range(n):
        if x[i] <= best:
            continue
        best = x[i]
    return best * best


def nested(x, n):
    total = x[0] * 0
    for i in range(n):
        inner = x[i]
        for j in range(i):
            inner = inner * x[j] + total
        total = total + inner / (1 + inner * inner)
    return total


def breaking(x, n):
    a, b = x[0], x[1]
    for i in range(n - 1, -1, -1):
        if x[i] > 0:
            if x[i] < 0.3:
                continue
            if a * a > 4:
                a = a * b
                break
            b = b + x[i]
        a, b = b * x[i], a + b
    return a * b


def newton(x, n):
    square = 2 + x[n - 1] * x[n - 1]
    root = square
    while root * root - square > 1e-3:
        root = (root + square / root) / 2
    return root


@pytest.mark.parametrize("function", [skipping, nested, breaking, newton])
def test_control_flow_is_pythons(run, function):
    """NVIDIA/warp#1552 and #1293"""
    for n in (2, 9, 30):
        assert_gradients(
            run,
            folded,
            lambda x, n, f: f(x, n),
            normal(30),
            n,
            function,
            twice=run is tw.Kernel.check,
        )


@tw.kernel
def online_logsumexp(x, size: int):
    y = tw.output(x.shape[:1], x.dtype)
    for rows in tw.tiles(x.shape[0], 2):
        largest, total = -math.inf, 0.0
        for columns in tw.steps(x.shape[1], size):
            v = x[rows, columns]
            new = tw.maximum(largest, tw.max(v, axis=1))
            total = total * tw.exp(largest - new) + tw.sum(tw.exp(v - new[:, None]), axis=1)
            largest = new
        y[rows] = largest + tw.log(total)
    return y


def test_an_online_softmax_with_any_tile_size(run):
    for size in (1, 4, 13, 64):
        assert_gradients(run, online_logsumexp, lambda x, _: x.logsumexp(1), normal(5, 13), size)


def test_a_loop_that_only_sums_saves_nothing():
    @tw.kernel
    def total(x):
        y = tw.output(x.shape[:1], x.dtype)
        for rows in tw.tiles(x.shape[0]):
            found = 0.0
            for columns in tw.steps(x.shape[1], 16):
                found += tw.sum(tw.exp(x[rows, columns]), axis=1)
            y[rows] = tw.log(found)
        return y

    x = normal(2, 50)
    for kernel, options, saves in ((total, [], False), (online_logsumexp, [16], True)):
        source = kernel.vjp().source(x, *options, grad_y=x[:, 0], target="ir")
        assert ("descending" in source) == ("floordiv" in source.partition("parallel")[2]) == saves
    assert_gradients(tw.Kernel.check, total, lambda x: x.logsumexp(1), normal(5, 50))


def test_the_backward_of_attention_never_holds_all_its_scores():
    """They would grow by 3 GiB. The lists of `accumulate` are at their limit in both runs."""
    program = """
import re, torch
from attention import attention
peaks = []
for tokens in (16384, 32768):
    x = torch.randn(1, tokens, 4)
    attention.vjp()(x, x, x, grad_out=x)
    peaks.append(int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]))
print(peaks[1] - peaks[0])"""
    kibibytes = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "examples")
    assert int(kibibytes) < 32 << 10


def test_values_from_outside_a_parallel_loop(run):
    @tw.kernel
    def scaled(x, weight, count: int):
        y = tw.output(x.shape, x.dtype)
        row, gain = tw.exp(weight[:]), weight[0]
        for _ in range(count):
            gain = tw.sin(gain)
        for i in tw.grid(x.shape[0]):
            if i % 3 == 0:
                continue
            y[i, :] = x[i, :] * row * gain + row[i % row.shape[0]]
        return y

    def reference(x, weight, _):
        i = torch.arange(len(x))
        full = x * weight.exp() * weight[0].sin().sin() + weight.exp()[i % len(weight), None]
        return full * (i % 3 != 0)[:, None]

    assert_gradients(
        run, scaled, reference, normal(70, 5), normal(5), 2, twice=run is tw.Kernel.check
    )


def test_a_result_that_depends_on_the_tiles_gets_the_gradient_of_those_tiles():
    @tw.kernel
    def centred(x):
        y = tw.output(x.shape, x.dtype)
        for i in tw.tiles(x.shape[0]):
            y[i] = x[i] - tw.mean(x[i])
        return y

    x, upstream = normal(20_000), normal(20_000)
    for _ in range(2):
        # The map is symmetric, so it is its own transpose.
        torch.testing.assert_close(centred.vjp()(x, grad_y=upstream)[0], centred(upstream))
        centred.tune(x, seconds=0.01, progress=False)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_under_the_checker(seed):
    case = gradients.generate(seed)
    gradients.verify(case, gradients.BACK_ENDS["checked"], twice=seed % 4 == 0)
    gradients.verify_halves(case, gradients.BACK_ENDS["checked"])


@pytest.mark.parametrize("seed", range(60, 68))
def test_a_random_program(run, seed):
    gradients.verify(
        gradients.generate(seed), lambda *args, **kwargs: results_of(run, *args, **kwargs)
    )
