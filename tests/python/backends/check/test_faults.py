"""Stray accesses, zero divisors, assertions and NaNs: caught at their line, and near misses not."""

import math
import signal

import numpy as np
import pytest

import tilewright as tw
from backends.check.planted_faults import caught, ramp, zeros
from support.processes import finish, start


def test_a_load_past_the_end():
    @tw.kernel
    def differences(x, y):
        for i in tw.tiles(x.shape[0], 4):
            here = x[i]
            y[i] = x[i + 1] - here  # fault

    message = caught(differences, ramp(10), zeros(10))
    assert "a load at index [10] is out of range for x, which has shape (10,)" in message
    assert "in iteration 8:10 (line N)" in message


def test_a_store_outside_its_row_but_inside_the_tensor():
    @tw.kernel
    def shear(y):
        for i in tw.grid(y.shape[0]):
            for j in range(2):
                y[i, i + j] = 1  # fault

    memory = zeros(4, 4)
    message = caught(shear, memory[:3, :3])
    assert "a store at index [2, 3] is out of range for y, which has shape (3, 3)" in message
    assert "in iteration 2 (line N), 1 (line N)" in message
    assert not memory[3].any() and not memory[:, 3].any()


@pytest.mark.parametrize("bad", [-1, 5, 2**62, -(2**63)])
def test_a_gather_from_a_member_of_a_list(bad):
    @tw.kernel
    def gather(tables, keys, y):
        y[:] = tables[1][keys[:]]  # fault

    message = caught(gather, [ramp(9), ramp(5)], np.array([0, 4, bad]), zeros(3))
    assert f"index [{bad}] is out of range for tables[1], which has shape (5,)" in message


def test_an_index_into_a_tile_or_a_list():
    @tw.kernel
    def pick(xs, keys, y):
        v = xs[0][:]
        y[0] = v[keys[0]]  # fault

    @tw.kernel
    def choose(xs, keys, y):
        y[0] = xs[keys[0]].shape[0]  # fault

    arguments = [ramp(3), ramp(2)], np.array([3]), zeros(1)
    assert "index [3] is out of range for the tile" in caught(pick, *arguments)
    assert "index 3 is out of range for xs, a list of length 2" in caught(choose, *arguments)


def test_a_while_loop_counts_its_iterations():
    @tw.kernel
    def follow(links, y):
        at = links[0]
        while at != 0:
            at = links[at]  # fault
        y[0] = at

    assert "in iteration 2 (line N)" in caught(follow, np.array([1, 2, 7]), zeros(1))


def test_a_fault_in_a_helper_is_shown_there():
    def neighbour(x, i):
        return x[i + 1]

    @tw.kernel
    def shift(x, y):
        y[0] = neighbour(x, 2)

    line = neighbour.__code__.co_firstlineno + 1
    with pytest.raises(tw.CheckError, match=rf":{line}: a load .*\n    return x\[i \+ 1\]\n +\^"):
        shift.check(ramp(3), zeros(1))


def test_masked_lanes_may_point_anywhere():
    @tw.kernel
    def shift(x, y):
        for i in tw.tiles(x.shape[0], 4):
            inside = i.index + 1 < x.shape[0]
            tw.store(y, i + 1, tw.load(x, i + 1, where=inside), where=inside)

    y = zeros(10)
    report = shift.check(ramp(10), y)
    assert (y == ramp(10)).all()
    assert (report.bytes_read, report.bytes_written) == (36, 36)


def test_shapes_that_a_launch_would_refuse():
    @tw.kernel
    def add(a, b, y):
        y[:] = a[:] + b[:]  # fault

    assert "a.shape[0] = 3 but b.shape[0] = 4" in caught(add, ramp(3), ramp(4), zeros(3))
    with pytest.raises(tw.ArgumentError):
        add.check(ramp(3), ramp(4), zeros(3))


@pytest.mark.parametrize("kind", ["//", "%", "cdiv"])
def test_a_zero_divisor_in_a_tile(kind):
    @tw.kernel
    def divide(a, b, y, kind: tw.Const[str]):
        for i in tw.tiles(a.shape[0], 4):
            p, q = a[i], b[i]
            y[i] = p // q if kind == "//" else p % q if kind == "%" else tw.cdiv(p, q)  # fault

    a, b = np.arange(8), np.array([1, 1, 1, 1, 1, 1, 0, 1])
    message = caught(divide, a, b, np.empty_like(a), kind)
    assert "division by zero: the divisor is 0 at element [2], in iteration 4:8" in message


def test_a_zero_scalar_divisor_is_shown_with_its_use():
    @tw.kernel
    def share(y, n):
        each = y.shape[0] // n  # fault
        y[0] = each  # other

    assert "division by zero" in caught(share, zeros(3), 0)


def test_an_unguarded_repeat_of_a_guarded_division_is_shown():
    @tw.kernel
    def twice(y, n):
        if n != 0:
            y[0] = 6 // n  # fault
        y[1] = 6 // n  # other

    assert "its result is needed here" in caught(twice, zeros(2), 0)


def test_guarded_divisions(run):
    @tw.kernel
    def divide(a, b, y):
        for i in tw.grid(a.shape[0]):
            p, q = a[i], b[i]
            y[0, i] = p // q if q != 0 else 0
            y[1, i] = 0
            if q != 0 and p // q != 0:
                y[1, i] = p // q
        for i in tw.tiles(a.shape[0], 2):  # the last tile has no padding to divide by
            q = b[i]
            y[2, i] = tw.where(q == 0, 0, a[i] // tw.where(q == 0, 1, q))

    y = zeros(3, 3, dtype=np.int64)
    run(divide, np.array([7, 8, -9]), np.array([2, 0, 4]), y)
    assert y.tolist() == [[3, 0, -3]] * 3


def test_a_failed_assertion():
    @tw.kernel
    def bounded(x):
        for i in tw.tiles(x.shape[0], 4):
            v = x[i]
            assert v < 6, f"{v} is too large"  # fault

    bounded.check(ramp(6))
    assert "6.0 is too large, at element [2], in iteration 4:7" in caught(bounded, ramp(7))


def test_the_first_operation_that_makes_a_nan():
    @tw.kernel
    def entropy(p, y):
        for i in tw.tiles(p.shape[0], 2):
            v = p[i]
            logs = tw.log(v)  # fault
            y[i] = -v * logs

    p, y = np.float32([1, 2, 3, -1]), zeros(4)
    message = caught(entropy, p, y, finite=True)
    assert "log(-1.0) is nan, at element [1] of the tile, in iteration 2:4" in message
    p[3] = 0
    assert "log(0.0) is -inf" in caught(entropy, p, y, finite=True)
    entropy.check(p, y)
    assert np.isnan(y[3])


def test_an_infinite_input_is_no_fault_until_it_becomes_nan():
    @tw.kernel
    def centre(x, y):
        v = 2 * x[:]
        y[:] = v - tw.max(v)  # fault

    centre.check(np.float32([1, -math.inf]), zeros(2), finite=True)
    assert "is nan" in caught(centre, np.float32([-math.inf] * 2), zeros(2), finite=True)


def test_a_nan_that_was_in_the_input():
    @tw.kernel
    def double(x, y):
        v = x[:]  # fault
        y[:] = 2 * v

    assert "x[1] is already nan" in caught(double, np.float32([0, math.nan]), zeros(2), finite=True)


def test_overflow_in_a_store_or_a_sum():
    @tw.kernel
    def narrow(x, y):
        v = x[:] * 2
        y[:] = v  # fault

    @tw.kernel
    def total(x, y):
        y[0] = tw.sum(x[:])  # fault

    half = zeros(1, dtype=np.float16)
    assert "float16(80000.0) is inf" in caught(narrow, np.float32([4e4]), half, finite=True)
    assert "a sum is inf" in caught(total, np.float32([3e38, 3e38]), zeros(1), finite=True)


@pytest.mark.parametrize("add", [tw.atomic_add, tw.accumulate])
def test_overflow_across_iterations(add):
    @tw.kernel
    def total(x, y):
        for i in tw.grid(x.shape[0]):
            add(y, 1, x[i])  # fault

    x, y = np.float16([4e4, 4e4]), zeros(2, dtype=np.float16)
    assert "the sum in y[1] is inf" in caught(total, x, y, finite=True)


def test_infinities_that_a_kernel_means():
    @tw.kernel
    def masked(x, y):
        v = tw.where(x[:] > 0, x[:], -math.inf)
        y[0] = tw.logsumexp(v)
        y[1] = tw.max(tw.logaddexp(v, v))

    y = zeros(2)
    masked.check(ramp(2), y, finite=True)
    np.testing.assert_allclose(y, [1, 1 + math.log(2)], rtol=1e-6)


def test_a_tile_that_no_memory_could_hold():
    @tw.kernel
    def outer(y, n):
        y[0] = tw.sum(tw.zeros((n, n)))  # fault

    assert "not enough memory" in caught(outer, zeros(1), 2**30)


def test_ctrl_c_stops_a_check(tmp_path):
    source = """
    @tw.kernel
    def spin(flag):
        print("spinning")
        while flag[0] == 0:
            pass

    try:
        spin.check(np.zeros(1))
    except KeyboardInterrupt:
        spin.check(np.ones(1))
        print("stopped")
    """
    # A shell starts its background jobs with SIGINT ignored.
    before = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(tmp_path, source, before=before)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process) == "spinning\nstopped\n"
