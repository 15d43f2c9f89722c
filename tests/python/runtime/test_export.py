"""Exported kernels build with a compiler alone, and keep their checks."""

import ctypes
import os
import re
import shlex
import subprocess

import numpy as np
import pytest
import torch

import tilewright as tw
from benchmarks.given_outputs import matmul, softmax

CXX = shlex.split(os.environ.get("CXX", "c++"))
TYPES = {np.int64: 5, np.float32: 8, np.float64: 9}


class View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
    )

    @staticmethod
    def of(x):
        strides = tuple(stride // x.itemsize for stride in x.strides)
        return View(x.ctypes.data, TYPES[x.dtype.type], x.ndim, x.shape, strides)


def flags_for(path):
    """The compiler flags that the exported header asks for."""
    return re.search(r"c\+\+ (.*) -c", path.with_suffix(".h").read_text())[1].split()


def load(path, flags=None):
    """The exported function, taking arrays and numbers, and giving its message or None."""
    library = path.with_suffix(".so")
    flags = flags_for(path) if flags is None else flags
    subprocess.run([*CXX, *flags, "-shared", "-fPIC", f"{path}.cpp", "-o", library], check=True)
    function = getattr(ctypes.CDLL(library), path.name)
    function.restype = ctypes.c_char_p

    def passed(value):
        if isinstance(value, list):
            return [(View * len(value))(*map(View.of, value)), ctypes.c_int64(len(value))]
        if isinstance(value, View):
            return [ctypes.byref(value)]
        if isinstance(value, np.ndarray):
            return [ctypes.byref(View.of(value))]
        return [ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)]

    def call(*arguments):
        message = function(*(part for value in arguments for part in passed(value)))
        return message and message.decode()

    return call


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_scans_sorts_bitcasts_and_ragged_loops(tmp_path):
    @tw.kernel
    def ragged(x, starts, y):
        for b in tw.grid(starts.shape[0] - 1):
            for i in tw.tiles(tw.span(starts[b], starts[b + 1]), 4):
                y[i] = x[i] + b

    @tw.kernel
    def ordered(x, y):
        best = tw.stack([tw.sort(x[:])[0][:3], tw.topk(x[:], 3)[0]])
        y[...] = tw.scan(tw.minimum, best, 1).to(tw.float16).bitcast(tw.int16)

    x, starts, y = normal(11), np.array([0, 2, 2, 11]), np.zeros(11, np.float32)
    ragged.export(tmp_path / "ragged", x, starts, y)
    assert load(tmp_path / "ragged")(x, starts, y) is None
    assert (y == x + np.repeat(np.float32([0, 1, 2]), [2, 0, 9])).all()

    bits = np.zeros((2, 3), np.int64)
    ordered.export(tmp_path / "ordered", x, bits)
    assert load(tmp_path / "ordered")(x, bits) is None
    assert (bits == np.sort(x)[[[0, 0, 0], [-1, -2, -3]]].astype(np.float16).view(np.int16)).all()


PROGRAM = r"""
#include <stdio.h>
#include "softmax.h"
#include "matmul.h"

static float x[300][70], y[300][70], ones[70], sums[300];

int main(void) {
  for (int i = 0; i < 300 * 70; ++i) x[i / 70][i % 70] = (float)(i % 13);
  for (int i = 0; i < 70; ++i) ones[i] = 1;
  tw_tensor in = tw_dense(x, TW_FLOAT32, 2, (int64_t[]){300, 70});
  tw_tensor out = tw_dense(y, TW_FLOAT32, 2, (int64_t[]){300, 70});
  tw_tensor column = tw_dense(ones, TW_FLOAT32, 2, (int64_t[]){70, 1});
  tw_tensor total = tw_dense(sums, TW_FLOAT32, 2, (int64_t[]){300, 1});
  if (softmax(&in, &out) || matmul(&out, &column, &total)) return 1;
  printf("%.9g %.9g\n", y[299][69], sums[299]);
  out.shape[0] = 299;
  puts(softmax(&in, &out));
  puts(softmax(&in, NULL));
  return 0;
}
"""


def test_a_c_program_calls_two_kernels(tmp_path):
    softmax.export(tmp_path / "softmax", normal(2, 3), normal(2, 3))
    matmul.export(tmp_path / "matmul", normal(2, 2), normal(2, 2), normal(2, 2), target="baseline")
    (tmp_path / "main.c").write_text(PROGRAM)
    for command in (
        [*CXX, *flags_for(tmp_path / "softmax"), "-c", "softmax.cpp"],
        [*CXX, *flags_for(tmp_path / "matmul"), "-c", "matmul.cpp"],
        "cc -std=c99 -pedantic -Wall -Wextra -Werror main.c softmax.o matmul.o -lm".split(),  # noqa: SIM905
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()
    row = np.exp(np.arange(299 * 70, 300 * 70) % 13.0)
    np.testing.assert_allclose(np.float64(lines[0].split()), [row[-1] / row.sum(), 1], rtol=1e-6)
    assert re.fullmatch(r"given_outputs\.py:\d+: .*299.*", lines[1])
    assert lines[2] == "y is null or an empty list"


def test_the_codes_of_element_types_are_the_released_ones(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    codes = {name: code for code, name in enumerate(names.split())}
    assert set(codes) == set(tw.DType.__members__)

    @tw.kernel
    def fill(a, b, c, d, e, f, g, h, i, j):
        for x in (a, b, c, d, e, f, g, h, i, j):
            x[1] = 1

    tensors = [torch.zeros(2, dtype=getattr(torch, name)) for name in codes]
    fill.export(tmp_path / "fill", *tensors)
    pins = "".join(f"static_assert(TW_{name.upper()} == {code});" for name, code in codes.items())
    with open(tmp_path / "fill.cpp", "a") as source:
        source.write(pins)
    views = [View(x.data_ptr(), code, 1, (2,), (1,)) for code, x in enumerate(tensors)]
    assert load(tmp_path / "fill", [*flags_for(tmp_path / "fill"), "-O0"])(*views) is None
    assert [x.tolist() for x in tensors] == [[0, 1]] * len(codes)


@tw.kernel
def gather(xs, índex, out, scale: float, first: int, shift: tw.Const[int]):
    assert scale >= 0, f'*/ "%s%n" \\ é??/ {scale}'
    width = tw.static(out.shape[1])
    for i in tw.tiles(out.shape[0]):
        total = tw.zeros((i, width))
        for k in range(first, len(xs)):
            total += xs[k][índex[i], :]
        out[i, :] = total * scale + shift


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "gather"
    gather.export(path, [normal(4, 5)], np.zeros(2, np.int64), normal(2, 5), 1.0, 0, shift=3)
    return load(path)


def test_lists_scalars_constants_and_any_strides(exported):
    index = np.arange(1031) % 7
    for order in "CF":
        xs = [np.asarray(normal(7, 5) * k, order=order) for k in range(4)]
        out = np.zeros((1031, 5), np.float32, order=order)
        assert exported(xs, index, out, 0.5, 2) is None
        np.testing.assert_array_equal(out, (xs[2] + xs[3])[index] * 0.5 + 3)


def test_bad_arguments_are_refused_before_anything_is_written(exported):
    x, index, memory = normal(7, 5), np.arange(6), np.full((7, 5), 9, np.float32)
    out = memory[:6]
    misaligned = np.frombuffer(bytearray(141), np.float32, 35, 1).reshape(7, 5)
    expanded = np.lib.stride_tricks.as_strided(out, (6, 5), (0, 4))
    for arguments, message in [
        (([x.astype(np.float64)], index, out), r"xs\[0\] is float64 with 2 axes, but .* float32"),
        (([x], index[None], out), "índex is int64 with 2 axes"),
        (([], index, out), "xs is null or an empty list"),
        (([x, x[:3]], index, out), r"xs\[1\] differs in shape"),
        (([misaligned], index, out), "not aligned"),
        (([x], index, expanded), "out is written, but overlaps itself"),
        (([memory[1:]], index, out), r"out is written, and overlaps xs\[0\] without being"),
        (([out], index, out), "to work in place, export"),
        (([x[:, :4]], index, out[:, :4]), r"out.shape\[1\] is 4, but .* exported for 5"),
        (([x], index[:5], out), "index 5 is out of range for axis 0 of índex, which has size 5"),
    ]:
        assert re.search(message, exported(*arguments, 1.0, 0))
    assert exported([x], index, out, -2.5, 0).endswith('*/ "%s%n" \\ é??/ -2.5')
    assert (memory == 9).all()


def test_a_refusal_has_the_words_of_an_ordinary_call(exported):
    x, index, out = normal(7, 5), np.arange(6), normal(6, 5)
    strided = np.lib.stride_tricks.as_strided
    for arguments in [
        ([x, np.frombuffer(bytearray(141), np.float32, 35, 1).reshape(7, 5)], index, out),
        ([strided(x, (2**48 + 1, 5), (0, 4))], index, out),
        ([strided(x, (7, 5), (2**58, 4))], index, out),
        ([x], index, strided(out, (6, 5), (4, 4))),
        ([x, x], index, x[1:]),
    ]:
        with pytest.raises(tw.ArgumentError) as refusal:
            gather(*arguments, 1.0, 0, shift=3)
        assert exported(*arguments, 1.0, 0) == str(refusal.value)


def test_a_bad_index_in_the_data_is_reported_and_the_next_call_is_clean(exported):
    out = np.zeros((2, 5), np.float32)
    assert "index 7 is out of range" in exported([normal(7, 5)], np.array([0, 7]), out, 1.0, 0)
    assert exported([normal(7, 5)], np.array([0, 6]), out, 1.0, 0) is None


@tw.kernel
def twice(x, y):
    for i in tw.tiles(x.shape[0]):
        y[i] = 2 * x[i]


def test_in_place_and_on_threads(tmp_path):
    x = normal(1_000_003)
    twice.export(tmp_path / "twice", x, x)
    has_openmp = subprocess.run(
        [*CXX, "-fopenmp", "-xc++", "-", "-o", tmp_path / "probe"], input=b"int main() {}"
    )
    threads = ["-fopenmp"] if has_openmp.returncode == 0 else []
    call = load(tmp_path / "twice", flags_for(tmp_path / "twice") + threads)
    assert call(x, x) is None
    np.testing.assert_array_equal(x, 2 * normal(1_000_003))


def test_flags_that_would_change_the_results_are_noticed(tmp_path):
    path, x = tmp_path / "twice", normal(3)
    twice.export(path, x, normal(3), target="baseline")
    assert "-fwrapv" in load(path, ["-std=c++20", "-O2", "-w"])(x, normal(3))
    twice.export(path, x, normal(3), target="avx2")
    command = [*CXX, "-std=c++20", "-E", "-ffast-math", f"{path}.cpp"]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "must not be compiled with -ffast-math" in errors
    assert "needs -mavx2" in errors


@tw.kernel
def chatty(x):
    print(x[0])


def test_a_refused_export_writes_nothing(tmp_path):
    x, y = normal(3), normal(3)
    for name in ("twice.h", "2x", "int", "a b", 'x"'):
        with pytest.raises(tw.ArgumentError, match="cannot name one in C"):
            twice.export(tmp_path / name, x, y)
    with pytest.raises(tw.ArgumentError, match="takes a path first"):
        twice.export(x, y)
    with pytest.raises(tw.ArgumentError, match="must be one of avx512, avx2, baseline"):
        twice.export(tmp_path / "twice", x, y, target="cuda")
    with pytest.raises(tw.KernelError, match="prints cannot be exported"):
        chatty.export(tmp_path / "chatty", x)
    with pytest.raises(FileNotFoundError):
        twice.export(tmp_path / "missing" / "twice", x, y)
    (tmp_path / "twice.cpp").mkdir()
    with pytest.raises(IsADirectoryError):
        twice.export(tmp_path / "twice", x, y)
    assert os.listdir(tmp_path) == ["twice.cpp"]
