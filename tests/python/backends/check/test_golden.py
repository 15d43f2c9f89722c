"""Golden values for outputs and probes."""

import math
import re

import numpy as np
import pytest
import torch

import tilewright as tw
from backends.check.planted_faults import caught, ramp, zeros


@tw.kernel
def copy(x, y):
    for i in tw.tiles(x.shape[0], 4):
        y[i] = x[i]  # fault


def agrees(kernel, *args, **goldens):
    """The goldens pass, and each would not with its last element changed."""
    kernel.check(*args, expect=goldens)
    for name, golden in goldens.items():
        wrong = np.array(golden, np.float64)
        wrong.flat[-1] += 1000
        last = ", ".join(str(n - 1) for n in wrong.shape) or "()"
        with pytest.raises(tw.CheckError, match=f"in 1 of {wrong.size} elements") as raised:
            kernel.check(*args, expect={name: wrong})
        assert f"the worst is {name}[{last}]" in str(raised.value)


def test_a_mismatch_gives_the_count_the_worst_element_and_its_line():
    @tw.kernel
    def halves(x, y):
        y[:, :2] = x[:, :2] + 0.25
        y[:, 2:] = 2 * x[:, 2:]  # fault

    message = caught(halves, ramp(3, 4), zeros(3, 4), expect={"y": ramp(3, 4)})
    assert "y differs from its golden value in 12 of 12 elements" in message
    assert "the worst is y[2, 3] = 22.0, where 11.0 is expected" in message


def test_a_mismatch_that_no_line_wrote():
    with pytest.raises(tw.CheckError, match=r"1 of 4 .* y\[3\] = 0.0, .* it is never written"):
        copy.check(ramp(3), zeros(4), expect={"y": ramp(4)})


def test_a_list_of_outputs():
    @tw.kernel
    def number(ys):
        for k, y in enumerate(ys):
            y[:] = k  # fault

    ys = [zeros(2), zeros(3)]
    number.check(ys, expect={"ys": [np.zeros(2), np.ones(3)]})
    message = caught(number, ys, expect={"ys": [np.zeros(2), np.array([1, 1, 5.0])]})
    assert "ys[1][2] = 1.0, where 5.0 is expected" in message


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"),  # those of torch.testing.assert_close
    [
        (torch.float64, 1e-7, 1e-7),
        (torch.float32, 1.3e-6, 1e-5),
        (torch.float16, 1e-3, 1e-5),
        (torch.bfloat16, 1.6e-2, 1e-5),
    ],
)
def test_default_tolerances(dtype, rtol, atol):
    x = torch.tensor([0, 1024], dtype=dtype)
    slack = atol + rtol * x.double()
    copy.check(x, x.clone(), expect={"y": x.double() + 0.9 * slack})
    assert "2 of 2" in caught(copy, x, x.clone(), expect={"y": x.double() + 1.1 * slack})


def test_given_tolerances():
    x, expect = np.float32([0, 100]), {"y": np.float32([0.5, 102])}
    copy.check(x, zeros(2), expect=expect, rtol=0.02, atol=0.5)
    assert "worst is y[0]" in caught(copy, x, zeros(2), expect=expect, rtol=0.02)
    assert "worst is y[1]" in caught(copy, x, zeros(2), expect=expect, atol=0.5)


def test_integers_are_compared_exactly():
    x = np.array([2**62])
    copy.check(x, x.copy(), expect={"y": x})
    assert "1 of 1" in caught(copy, x, x.copy(), expect={"y": x + 1})


def test_nan_and_infinity_match_only_themselves():
    x = np.float32([math.nan, math.inf, -math.inf, 1])
    copy.check(x, zeros(4), expect={"y": x})
    for shift in (1, 2, 3):
        assert "4 of 4" in caught(copy, x, zeros(4), expect={"y": np.roll(x, shift)}, rtol=1)


@tw.kernel
def normalise(x, y):
    for rows in tw.tiles(x.shape[0], 2):
        v = tw.probe("v", x[rows, :])
        total = tw.probe("total", tw.sum(v, axis=1, keepdims=True))
        y[rows, :] = v / total


@pytest.mark.parametrize("shape", [(5, 3), (1, 3), (5, 1)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_probes_of_rows(shape, keepdims):
    x = ramp(*shape) + 1
    normalise.check(x, zeros(*shape), expect={"v": x, "total": x.sum(1, keepdims=keepdims)})
    agrees(normalise, x, zeros(*shape), v=x, total=x.sum(1), y=x / x.sum(1, keepdims=True))


def test_the_earliest_mismatch_comes_first():
    @tw.kernel
    def chain(x, y):
        v = tw.probe("right", x[:] + 1)
        v = tw.probe("wrong", v * 3)  # fault
        y[:] = v  # other

    x = ramp(3)
    message = caught(chain, x, zeros(3), expect={"y": x, "wrong": 2 * x + 2, "right": x + 1})
    assert "wrong[2] = 9.0, where 6.0 is expected" in message


def test_probes_of_two_dimensional_tiles():
    @tw.kernel
    def blocks(x):
        for i, j in tw.tiles(x.shape, (2, 3)):
            tw.probe("transposed", tw.probe("tile", x[i, j]).T)
            tw.probe("corner", x[i.start, j.start])

    x = ramp(5, 7)
    agrees(blocks, x, tile=x, transposed=x.T, corner=x[::2, ::3])


def test_a_loop_that_a_tile_does_not_run_along_adds_an_axis():
    @tw.kernel
    def partial_sums(x):
        for rows in tw.tiles(x.shape[0], 2):
            total = tw.zeros(rows)
            for columns in tw.steps(x.shape[1], 3):
                total = tw.probe("total", total + tw.sum(x[rows, columns], axis=1))

    x = ramp(5, 7)
    agrees(partial_sums, x, total=x.cumsum(1)[:, [2, 5, 6]].T)


def test_probes_in_a_loop_through_anothers_span():
    @tw.kernel
    def staged(x):
        for share in tw.split(x.shape[0], 8, 3):
            buffer = tw.scratch(8, x.dtype)
            for part in tw.steps(share, 8):
                tw.copy_async(buffer, x.view(part))
                tw.barrier()
                tw.probe("first", tw.probe("arrived", buffer[:])[0])

    @tw.kernel
    def row_by_row(x):
        for rows in tw.tiles(x.shape[0], 2):
            for row in rows:
                tw.probe("row", x[row, :])

    agrees(staged, ramp(43), arrived=ramp(43), first=ramp(43)[::8])
    agrees(row_by_row, ramp(5, 3), row=ramp(5, 3))


def test_probes_in_a_grid():
    @tw.kernel
    def windows(x):
        for i in tw.grid(x.shape[0] - 1):
            tw.probe("row", x[i, :])
            for j in range(i, i + 2):
                tw.probe("window", x[j, 0])

    x = ramp(4, 3)
    agrees(windows, x, row=x[:3], window=np.stack([x[:3, 0], x[1:, 0]], axis=1))


def test_a_probe_that_says_where_it_belongs():
    @tw.kernel
    def powers(x):
        k = 0
        while k < 3:
            for i in tw.steps(x.shape[0], 2):
                tw.probe("scaled", x[i] * k, at=(i, k))
            k += 1

    agrees(powers, ramp(5), scaled=np.outer(ramp(5), ramp(3)))


def test_an_axis_of_length_one_is_not_mistaken_for_a_kept_one():
    @tw.kernel
    def column_sums(x):
        tw.probe("sums", tw.sum(x[:, :, :], axis=0, keepdims=True))

    x = ramp(2, 3, 1)
    agrees(column_sums, x, sums=x.sum(0, keepdims=True))


def test_a_probe_that_is_never_reached():
    x = zeros(0, 3)
    normalise.check(x, x.copy(), expect={"v": x})
    with pytest.raises(tw.CheckError, match="the probe 'v' is never reached"):
        normalise.check(x, x.copy(), expect={"v": ramp(1, 3)})


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"x": ramp(5, 3)}, "'x', but the outputs and probes of normalise are: total, v, y"),
        ({"y": ramp(3, 5)}, "expect['y'] has shape (3, 5), but y has shape (5, 3)"),
        ({"y": 1.0}, "expect['y'] must be a tensor"),
        ({"y": "golden"}, "expect['y']"),
        ({"v": ramp(4, 3)}, "(4, 3), but this probe gives a part of shape (1, 3) at [4, 0]"),
        ({"v": ramp(15)}, "expect['v'] has shape (15,)"),
        ({"v": [ramp(5, 3)]}, "expect['v'] must be one tensor"),
    ],
)
def test_goldens_that_match_nothing(expect, message):
    with pytest.raises(tw.ArgumentError, match=re.escape(message)):
        normalise.check(ramp(5, 3), zeros(5, 3), expect=expect)


def test_an_output_cannot_be_its_own_golden():
    y = zeros(3)
    with pytest.raises(tw.ArgumentError, match="overlaps an output"):
        copy.check(ramp(3), y, expect={"y": y})


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (lambda v: tw.probe(3, v), "the name of a probe is a string"),
        (lambda v: tw.probe("x", v), "'x' is a parameter"),
        (lambda v: tw.probe("v", v), "inside a while loop needs at="),
        (lambda v: tw.probe("v", v, at=(slice(0, 1), slice(0, 1))), "at= has 2 spans and slices"),
        (lambda v: tw.probe("v", v, at=slice(0, 4, 2)), "without a step"),
    ],
)
def test_mistakes_in_a_probe(probe, message):
    @tw.kernel
    def probed(x):
        while x[0] > 0:
            probe(x[:])

    with pytest.raises(tw.KernelError, match=message):
        probed.check(zeros(3))


def test_probes_leave_the_generated_code_unchanged():
    @tw.kernel
    def centre(x, y, probe: tw.Const):
        for rows in tw.tiles(x.shape[0]):
            v = probe("v", x[rows, :])
            probe("unused", tw.exp(v) @ v.T)
            scale = probe("scale", rows.start + 2) if rows.start > 0 else 1
            y[rows, :] = scale * probe("centred", v - probe("top", tw.max(v, 1, keepdims=True)))

    x, y = ramp(5, 3), zeros(5, 3)
    plain = lambda name, tile: tile  # noqa: E731
    assert "probe" in centre.source(x, y, tw.probe, target="ir")
    assert centre.source(x, y, tw.probe) == centre.source(x, y, plain)
