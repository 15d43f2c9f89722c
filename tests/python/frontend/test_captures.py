"""Helpers, closures and globals: a kernel never runs with an old value or old code."""

import __future__

import collections
import functools
import importlib
import linecache
import os
import subprocess
import sys
import types

import numpy as np
import pytest

import tilewright as tw

SCALE = 2


def result_of(kernel):
    y = np.zeros(1)
    kernel(np.ones(1), y)
    return y[0]


def applying(function):
    @tw.kernel
    def apply(x, y):
        y[:] = function(x[:])

    return apply


def test_a_global(monkeypatch):
    kernel = applying(lambda v: v * SCALE)
    assert result_of(kernel) == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result_of(kernel) == 3


def test_closures_of_one_function_keep_their_own_values():
    def scaler(factor):
        return applying(lambda v: v * factor)

    kernels = scaler(128), scaler(256)
    assert [result_of(kernel) for kernel in kernels * 2] == [128, 256, 128, 256]


def test_a_closure_variable():
    kernel = applying(lambda v: v * factor)
    factor = 2
    assert result_of(kernel) == 2
    factor = np.float32(3)
    assert result_of(kernel) == 3


class Settings:
    def __init__(self):
        self.scale = 2

    @property
    def twice(self):
        return 2.0 * self.scale

    def __len__(self):
        return self.scale

    def __call__(self, v):
        return v * self.scale


class Options(dict):
    scale = 2


def rescale(owner):
    owner.scale = 3


def assign_first(owner):
    owner[0] = 3


@pytest.mark.parametrize(
    ("make", "use", "change"),
    [
        (Settings, lambda owner, v: v * owner.scale, rescale),
        (Settings, lambda owner, v: v * owner.twice / 2, rescale),
        (Settings, lambda owner, v: v * len(owner), rescale),
        (Settings, lambda owner, v: v * getattr(owner, "scale", 0), rescale),
        (Settings, lambda owner, v: owner(v), rescale),
        (Options, lambda owner, v: v * owner.scale, rescale),
        (lambda: types.ModuleType("m"), lambda owner, v: v * getattr(owner, "scale", 2), rescale),
        (lambda: [2], lambda owner, v: v * owner[0], assign_first),
        (lambda: {0: 2}, lambda owner, v: v * owner.get(0), assign_first),
        (lambda: collections.deque([2]), lambda owner, v: v * sum(owner), assign_first),
        (lambda: ({"a": [2]},), lambda o, v: v * max(o[0]["a"]), lambda o: o[0]["a"].append(3)),
    ],
)
def test_what_an_object_holds(make, use, change):
    owner = make()
    kernel = applying(functools.partial(use, owner))
    assert result_of(kernel) == 2
    change(owner)
    assert result_of(kernel) == 3


def test_helpers_take_arguments_as_in_python(run):
    def helper(a, /, b=2, *rest, c=3, **named):
        return a * b + c + sum(rest) + named.get("d", 0)

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    inner = logged(helper)
    outer = logged(lambda v: inner(v) + inner(v, 5, 6, 7, c=1, d=100))
    y = np.zeros(1)
    run(applying(outer), np.ones(1), y)
    assert y[0] == outer(1)


def test_a_kernel_may_call_another(run):
    double = applying(lambda v: v * 2)

    @tw.kernel
    def twice(x, y):
        double(x, y)
        double(y, y)

    y = np.zeros(1)
    run(twice, np.ones(1), y)
    assert y[0] == 4


def test_lambdas_on_one_line_are_told_apart():
    first, second = (lambda v: v * 2), (lambda v: v * 3)
    assert (result_of(applying(first)), result_of(applying(second))) == (2, 3)


MAIN = """
import numpy as np
import tilewright as tw
import scaling

@tw.kernel
def apply(x, y):
    y[:] = scaling.scaled(x[:])

y = np.zeros(1)
apply(np.ones(1), y)
print(y[0])
"""


def write_helper(folder, scale, formula):
    (folder / "scaling.py").write_text(f"SCALE = {scale}\ndef scaled(v):\n    return {formula}\n")


def test_an_imported_helper_changes_between_processes(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
    for scale, formula, expected in [(2, "v * SCALE", 2), (3, "v * SCALE", 3), (3, "v + SCALE", 4)]:
        write_helper(tmp_path, scale, formula)
        output = subprocess.check_output(
            [sys.executable, "-B", tmp_path / "main.py"], env=environment
        )
        assert float(output) == expected


@pytest.fixture
def scaling(tmp_path, monkeypatch):
    write_helper(tmp_path, 2, "v * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("scaling")
    del sys.modules["scaling"]


def test_an_imported_helper_changes_in_one_process(tmp_path, scaling):
    kernel = applying(lambda v: scaling.scaled(v))
    assert result_of(kernel) == 2
    scaling.SCALE = 3
    assert result_of(kernel) == 3
    write_helper(tmp_path, 3, "v + SCALE + 1")
    assert result_of(kernel) == 3  # Python has not loaded the edit
    importlib.reload(scaling)
    assert result_of(kernel) == 5


def test_an_edit_that_python_has_not_loaded_is_never_compiled(tmp_path, scaling):
    write_helper(tmp_path, 2, "v + SCALE + 1")
    with pytest.raises(tw.KernelError, match="has changed since 'scaled' was defined"):
        result_of(applying(scaling.scaled))


def test_notebook_cells(monkeypatch):
    namespace = {"tw": tw}

    def run_cell(name, text):
        """As IPython does: the text is in no file, but in linecache."""
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec", __future__.annotations.compiler_flag), namespace)

    run_cell("<cell-1>", "def helper(v):\n    return v * 2\n")
    run_cell("<cell-2>", "@tw.kernel\ndef apply(x, y):\n    y[:] = helper(x[:])\n")
    del linecache.cache["<cell-2>"]  # the kernel has had its text since it was decorated
    assert result_of(namespace["apply"]) == 2
    run_cell("<cell-3>", "def helper(v):\n    def f(a: tw.Tile): return a * 3\n    return f(v)\n")
    assert result_of(namespace["apply"]) == 3


def test_a_function_without_source_is_explained():
    namespace = {}
    exec("def hidden(v):\n    return v", namespace)
    message = "cannot find the source of 'hidden'.*a file or a notebook cell"
    with pytest.raises(tw.KernelError, match=message):
        tw.kernel(namespace["hidden"])
    with pytest.raises(tw.KernelError, match=message):
        result_of(applying(namespace["hidden"]))
