"""The report's counts against closed forms, and the options of `check`."""

import math

import numpy as np
import pytest

import tilewright as tw
from backends.check.planted_faults import ramp, zeros
from benchmarks.given_outputs import matmul, softmax


@tw.kernel
def axpy(a, x, y):
    for i in tw.tiles(x.shape[0], 16):
        y[i] += a * x[i]


@pytest.mark.parametrize("n", [0, 1, 37])
def test_counts_of_a_vector_kernel(n):
    report = axpy.check(2.0, ramp(n, dtype=np.float16), zeros(n))
    assert (report.bytes_read, report.bytes_written, report.bytes_moved) == (6 * n, 4 * n, 10 * n)
    assert (report.operations, report.scratch_bytes, report.unwritten) == (2 * n, 0, {})


def test_counts_of_softmax():
    report = softmax.check(ramp(5, 37), zeros(5, 37))
    assert report.bytes_read == report.bytes_written == 4 * 5 * 37
    assert report.operations == 5 * 5 * 37  # max, subtract, exp, sum, divide


def test_counts_of_a_tiled_matmul():
    m, k, n = 70, 130, 129
    report = matmul.check(ramp(m, k), ramp(k, n), zeros(m, n))
    assert report.bytes_read == 4 * k * (m * math.ceil(n / 64) + n * math.ceil(m / 64))
    assert report.bytes_written == 4 * m * n
    assert report.operations == m * n * (2 * k + math.ceil(k / 128))


def test_scratch_is_the_most_that_one_core_holds_at_once():
    @tw.kernel
    def phases(y):
        for i in tw.grid(y.shape[0]):
            tw.queue((3, 5), tw.float16, depth=2)
            for _ in tw.steps(4, 1):
                tw.scratch(10, tw.float64)
            tw.scratch(10, tw.int8)
            y[i] = 0

    assert phases.check(zeros(20)).scratch_bytes == 60 + 80


def test_elements_that_are_never_written():
    @tw.kernel
    def forgets_the_tail(y, zs):
        for i in tw.grid(y.shape[1] // 4):
            y[:, tw.span(4 * i, 4 * i + 4)] = 1
        zs[0][:] = 1

    report = forgets_the_tail.check(zeros(3, 10), [zeros(2), zeros(2)])
    assert report.unwritten == {"y": 6, "zs[1]": 2}
    assert "never written:  6 of y, the first at [0, 8]; 2 of zs[1]" in str(report)


def test_a_device_keeps_its_fields():
    fields = {
        "cores": 3,
        "local_bytes": 1000,
        "copy_alignment": 64,
        "preferred_copy_bytes": 128,
        "copy_latency": 0.5,
        "copy_bandwidth": 2.5,
        "vector_rate": 3.5,
    }
    device = tw.Device(**fields)
    assert {name: getattr(device, name) for name in fields} == fields
    assert repr(device) == f"Device({', '.join(f'{k}={v}' for k, v in fields.items())})"


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("cores", [0, -1, 1025]),
        ("local_bytes", [-1]),
        ("copy_alignment", [0, -32]),
        ("preferred_copy_bytes", [0]),
        ("copy_latency", [-1e-9, math.nan, math.inf]),
        ("copy_bandwidth", [0, -1, math.nan]),
        ("vector_rate", [0, -1, math.nan]),
    ],
)
def test_a_device_that_makes_no_sense(field, values):
    for value in values:
        with pytest.raises(tw.ArgumentError, match=f"Device: {field} is .*, but must be"):
            tw.Device(**{field: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "device is 'cuda', but must be a tw.Device"),
        ({"expect": [1]}, "must be a dict"),
        ({"rtol": "tight"}, "rtol is 'tight'"),
        ({"atol": -1}, "at least 0"),
        ({"rtol": math.nan}, "at least 0"),
        ({"finit": True}, "finit"),
    ],
)
def test_bad_options(options, message):
    y = zeros(3)
    with pytest.raises(tw.ArgumentError, match=message):
        axpy.check(1.0, ramp(3), y, **options)
    assert not y.any()


def test_checking_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/nonexistent/c++")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "/dev/null/nothing is kept")
    y = zeros(3)
    tw.kernel(axpy.__wrapped__).check(2.0, y=y, x=ramp(3))
    assert y.tolist() == [0, 2, 4]


def test_a_device_takes_sizes_as_text():
    sizes = {"local_bytes": "1MiB", "copy_alignment": "64 B", "preferred_copy_bytes": "2k"}
    device = tw.Device(**sizes, copy_bandwidth="2GB/s")
    assert [getattr(device, name) for name in sizes] == [1 << 20, 64, 2048]
    assert device.copy_bandwidth == 2e9
    with pytest.raises(tw.ArgumentError, match='local_bytes is "plenty"; give'):
        tw.Device(local_bytes="plenty")
