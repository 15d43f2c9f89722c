"""What a kernel's parameters take, and what compiles it again."""

from __future__ import annotations

import pickle

import numpy as np
import pytest
import torch

import tilewright as tw


@tw.kernel
def affine(x: tw.Tensor, y: tw.Tensor, bias: tw.Tensor = None, *, scale: float = 2, negate=False):
    for i in tw.tiles(x.shape[0]):
        v = x[i] * scale
        if bias is not None:
            v += bias[i]
        y[i] = -v if negate else v


def test_defaults_keywords_none_and_scalars(run):
    x, y = np.arange(5.0), np.zeros(5)
    run(affine, x, y)
    np.testing.assert_array_equal(y, 2 * x)
    run(affine, x, y=y, bias=x, scale=np.float32(0.5), negate=True)
    np.testing.assert_array_equal(y, -1.5 * x)
    run(affine, torch.from_numpy(x), y, None, scale=0.1)
    np.testing.assert_array_equal(y, 0.1 * x)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([], {}, r"affine\(x, y, bias, scale, negate\): missing a required argument: 'y'"),
        ([1.0], {}, "y is a float, but must be a tensor"),
        ([np.zeros(3)], {"size": 1}, "unexpected keyword argument 'size'"),
        ([np.zeros(3)], {"scale": np.ones(3)}, "scale is a tensor, but must be a float"),
        ([np.zeros(3), 1], {}, "bias is an int, but must be a tensor or None"),
    ],
)
def test_a_wrong_call_names_the_parameter(arguments, keywords, message):
    with pytest.raises(tw.ArgumentError, match=message):
        affine(np.zeros(3), *arguments, **keywords)


def test_a_kernel_pickles_by_name():
    assert pickle.loads(pickle.dumps(affine)) is affine


def test_sizes_and_scalars_are_not_in_the_code_but_types_are():
    def code(n, dtype=np.float64, scale=1.0):
        return affine.source(np.zeros(n, dtype), np.zeros(n, dtype), scale=scale)

    assert code(3) == code(100_000) == code(3, scale=7.0)
    assert code(3) != code(3, np.float32)


def test_constants_that_compare_equal_are_still_told_apart(run):
    @tw.kernel
    def inspect(value: tw.Const, out):
        out[0], out[1] = isinstance(value, bool) + 2 * isinstance(value, float), value

    out = np.zeros(2)
    for value, kind in [(1, 0), (True, 1), (1.0, 2), (0.0, 2), (-0.0, 2)]:
        run(inspect, value, out)
        assert (out[0], out[1], np.signbit(out[1])) == (kind, value, np.signbit(value))


def test_constants_may_be_strings_sequences_types_and_functions(run):
    @tw.kernel
    def convolve(x, y, taps: tw.Const[list], mode: tw.Const[str], dtype: tw.Const, f: tw.Const):
        for i in tw.tiles(y.shape[0]):
            v = sum(tap * x[i + k] for k, tap in enumerate(taps)).to(dtype)
            y[i] = f(v) if mode == "apply" else v

    x, y, taps = np.arange(8.0) ** 2, np.zeros(7), [0.5, -1]
    run(convolve, x, y, taps, "apply", torch.int32, tw.abs)
    np.testing.assert_array_equal(y, np.abs(np.trunc(0.5 * x[:-1] - x[1:])))
    taps[0] = 1
    run(convolve, x, y, taps, "plain", tw.float64, None)
    np.testing.assert_array_equal(y, -np.diff(x))
    with pytest.raises(tw.ArgumentError, match=r"taps is a tw\.Const, so it must be a hashable"):
        convolve(x, y, np.ones(2), "plain", tw.float64, None)


def test_static_specialises_on_each_size(run):
    @tw.kernel
    def weighted(x, out):
        out[0] = sum([x[k] * k for k in range(tw.static(x.shape[0]))])

    out = np.zeros(1)
    for n in [3, 5, 3]:
        run(weighted, np.ones(n), out)
        assert out[0] == sum(range(n))


def test_at_most_serves_every_size_up_to_its_limit(run):
    @tw.kernel
    def doubled(x, y):
        n = tw.at_most(x.shape[0], 8)
        y[:n] = x[:] * 2

    for n in range(9):
        y = np.zeros(9)
        run(doubled, np.ones(n), y)
        assert y.tolist() == [2] * n + [0] * (9 - n)
    assert doubled.source(np.ones(2), y) == doubled.source(np.ones(8), y)
    with pytest.raises(
        tw.ArgumentError, match=r"x.shape\[0\] is 9, but this kernel takes at most 8"
    ):
        doubled(np.ones(9), y)


@tw.kernel
def weighted_sum(sources: list[tw.Tensor], weights, y):
    for i in tw.tiles(y.shape[0]):
        total = 0.0
        for k, source in enumerate(sources):
            total += weights[k] * source[i]
        y[i] = total - sources[-1][i]


@pytest.mark.parametrize("count", [1, 2, 40])
def test_a_list_of_any_length(run, count):
    x, weights, y = np.arange(count * 37.0).reshape(count, 37), np.arange(count) + 2.0, np.zeros(37)
    run(weighted_sum, list(x), weights, y)
    np.testing.assert_array_equal(y, weights @ x - x[-1])
    assert weighted_sum.source(tuple(x), weights, y) == weighted_sum.source([x[0]], weights, y)


def test_lists_of_differing_shapes_are_read_and_written(run):
    @tw.kernel
    def step(parameters, gradients, rate):
        for k in tw.grid(len(parameters)):
            for i in tw.steps(parameters[k].shape[0], 16):
                parameters[k][i] -= rate * gradients[k][i]

    sizes = [3, 0, 70, 16]
    parameters, gradients = [np.ones(n) for n in sizes], [np.arange(float(n)) for n in sizes]
    run(step, parameters, gradients, 0.5)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        np.testing.assert_array_equal(parameter, 1 - 0.5 * gradient)
    with pytest.raises(tw.ArgumentError, match="out of range for gradients, a list of length 3"):
        step(parameters, gradients[:3], 0.5)


def test_a_list_is_indexed_by_data(run):
    @tw.kernel
    def route(experts, choice, y):
        for t in tw.grid(y.shape[0]):
            y[t] = experts[choice[t]][t]

    experts, y = [np.arange(4.0), -np.arange(4.0)], np.zeros(4)
    run(route, experts, np.array([0, 1, 1, 0]), y)
    assert y.tolist() == [0, -1, -2, 3]
    with pytest.raises(tw.ArgumentError, match="index 2 is out of range for experts"):
        route(experts, np.array([0, 2, 1, 0]), y)


def test_a_comprehension_or_unpacking_specialises_on_a_lists_length(run):
    @tw.kernel
    def join(parts, y):
        first, *rest = parts
        y[:] = tw.concat([first[:], *[-part[:] for part in rest]]) * isinstance(parts, list)

    for sizes in [(2, 3), (1, 1, 4)]:
        y = np.zeros(sum(sizes))
        run(join, [np.ones(n) for n in sizes], y)
        assert y.tolist() == [1] * sizes[0] + [-1] * sum(sizes[1:])


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "sources is an empty list"),
        ([np.ones(3), np.ones(3, np.float32)], r"sources\[1\] is float32 .* need one type"),
        ([np.ones(3), np.ones((3, 1))], "one number of axes"),
        ([np.ones(3), np.ones(2)], "out of range"),
    ],
)
def test_a_bad_list_is_refused(sources, message):
    with pytest.raises(tw.ArgumentError, match=message):
        weighted_sum(sources, np.ones(2), np.zeros(3))


def test_empty_tensors_before_and_after_a_normal_call(run):
    @tw.kernel
    def centre(x, y):
        for r in tw.tiles(x.shape[0]):
            y[r, :] = x[r, :] - tw.max(x[r, :], axis=1, keepdims=True)

    for shape in [(0, 64), (3, 64), (0, 64), (3, 0)]:
        x, y = np.arange(float(np.prod(shape))).reshape(shape), np.ones(shape)
        run(centre, x, y)
        np.testing.assert_array_equal(y, x - x.max(1, keepdims=True, initial=0))
