"""A kernel among ordinary Python: pickling, wrappers, import hooks and missing source."""

import copy
import functools
import importlib
import linecache
import pickle
import py_compile
import subprocess
import sys
import types

import numpy as np
import pytest

import tilewright as tw
from frontend.python_programs import load

LIBRARY = """
import tilewright as tw

def scaled(v: tw.Tile, by: float = 3.0) -> tw.Tile:
    result: tw.Tile = v * by
    return result

@tw.kernel
def triple(x: tw.Tensor, y: tw.Tensor, shift: tw.Const[int] = 0) -> None:
    def shifted(v: tw.Tile) -> tw.Tile:
        return v + (0, 1)[shift]

    for i in tw.tiles(x.shape[0]):
        y[i] = shifted(scaled(x[i]))
"""


def result_of(kernel, *arguments, **keywords):
    y = np.zeros(1)
    kernel.check(np.ones(1), y, *arguments, **keywords)
    return y[0]


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "shipped.py").write_text(LIBRARY)
    yield tmp_path / "shipped.py"
    sys.modules.pop("shipped", None)


def double(x, y):
    y[:] = 2 * x[:]


def test_pickles_and_copies_by_name(library):
    import cloudpickle

    kernel = importlib.import_module("shipped").triple
    for dumps in (pickle.dumps, cloudpickle.dumps, functools.partial(pickle.dumps, protocol=2)):
        assert pickle.loads(dumps(kernel)) is kernel
    assert pickle.loads(b"cshipped\ntriple\n.") is kernel
    assert copy.copy(kernel) is copy.deepcopy(kernel) is kernel
    assert result_of(pickle.loads(pickle.dumps(tw.kernel(double)))) == 2


def test_a_notebooks_kernel_travels_with_its_text(monkeypatch):
    import cloudpickle

    helper, kernel = LIBRARY.split("@tw.kernel")
    namespace = load(helper + "Index = tw.Const[int]\n", "<first cell>", {"__name__": "__main__"})
    text = "@tw.kernel" + kernel.replace("tw.Const[int]", "'Index'")
    sent = cloudpickle.dumps(load(text, "<second cell>", namespace)["triple"])
    for name in ("<first cell>", "<second cell>"):
        del linecache.cache[name]
    assert result_of(pickle.loads(cloudpickle.dumps(pickle.loads(sent))), 1) == 4


TABLE = 'import tilewright as tw\nSTEPS = {"up": lambda v: v + 1}\n'
CYCLIC = """
class Ops:
    scale = 3

    @staticmethod
    @tw.kernel
    def scaled(x, y):
        y[:] = STEPS["up"](x[:]) * Ops.scale

def plain(x, y):
    y[:] = x[:] * 6

kernels = Ops.scaled, tw.kernel(plain)
"""


def test_kernels_that_a_notebook_holds_in_other_ways(monkeypatch):
    import cloudpickle

    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    load(CYCLIC, "<kernels>", load(TABLE, "<table>", vars(main)))
    assert copy.deepcopy(main.kernels) == main.kernels
    sent = cloudpickle.dumps(main.kernels)
    for name in ("<table>", "<kernels>"):
        del linecache.cache[name]
    assert [result_of(kernel) for kernel in pickle.loads(sent)] == [6, 6]


OPERATOR = """
from __future__ import annotations
import torch, tilewright as tw
from torch import Tensor

@tw.kernel
def times_kernel(x, y, factor):
    y[:] = x[:] * factor

@tw.operator(times_kernel, tags=[torch.Tag.pointwise])
def times(x: Tensor, *, factor: float = 3.0) -> Tensor:
    return torch.empty_like(x)

@times.backward
def _(grad_y, *, factor):
    return {"x": times(grad_y, factor=factor)}
"""


def test_a_notebooks_operator_travels_with_its_backward():
    import cloudpickle
    import torch

    original = load(OPERATOR, "<operator>", {"__name__": "__main__"})["times"]
    sent = cloudpickle.dumps(original)
    del linecache.cache["<operator>"]
    times, x = pickle.loads(sent), torch.ones(2, requires_grad=True)
    assert times is not original
    assert torch.Tag.pointwise in times.op.tags
    assert torch.autograd.grad(times(x).sum(), x)[0].tolist() == times.op(x, 3).tolist() == [3, 3]


JOBLIB = """
import joblib, numpy as np

def work(n):
    y = np.zeros(n)
    triple(np.ones(n), y)
    return y.sum()

assert joblib.Parallel(2)(joblib.delayed(work)(n) for n in (1, 2)) == [3, 6]
"""


def test_a_scripts_kernel_runs_in_joblibs_workers(library):
    library.write_text(LIBRARY + JOBLIB)
    subprocess.run([sys.executable, library], check=True)


def test_a_library_without_source_can_be_imported(library):
    py_compile.compile(library, library.with_suffix(".pyc"))
    library.unlink()
    kernel = importlib.import_module("shipped").triple
    with pytest.raises(tw.KernelError, match="cannot find the source of 'triple'"):
        result_of(kernel)


HOOKS = {
    "typeguard": "import typeguard; typeguard.install_import_hook('shipped')",
    "beartype": "import beartype.claw; beartype.claw.beartype_package('shipped')",
    "jaxtyping": "import jaxtyping; jaxtyping.install_import_hook('shipped', 'beartype.beartype')",
}
USE = """
import numpy as np, pathlib, shipped, tilewright as tw
y = np.zeros(1)
shipped.triple.check(np.ones(1), y, 1)
assert y[0] == 4
"""


@pytest.mark.parametrize("checker", HOOKS)
def test_under_a_type_checkers_import_hook(library, checker):
    subprocess.run(
        [sys.executable, "-B", "-c", HOOKS[checker] + USE], cwd=library.parent, check=True
    )


def test_a_deleted_line_is_not_taken_for_a_type_check(library):
    import typeguard

    library.write_text("def scaled(v: object):\n    v = v * 3\n    return v\n")
    with typeguard.install_import_hook("shipped"):
        scaled = importlib.import_module("shipped").scaled
    library.write_text("def scaled(v: object):\n    return v\n")

    @tw.kernel
    def use(x, y):
        y[:] = scaled(x[:])

    with pytest.raises(tw.KernelError, match="has changed since 'scaled' was defined"):
        result_of(use)


@pytest.mark.parametrize("checker", ["typeguard.typechecked", "beartype.beartype"])
def test_under_a_type_checkers_decorator(library, checker):
    decorated = LIBRARY.replace("\ndef ", f"\n@{checker}\ndef ")
    library.write_text(f"import {checker.partition('.')[0]}{decorated}")
    assert result_of(importlib.import_module("shipped").triple) == 3


def test_any_other_wrapper_is_part_of_the_kernel():
    def plus_one(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            kwargs.setdefault("scale", 5.0)
            function(*args, **kwargs)
            args[1][0] += len(args)

        return wrapper

    @tw.kernel
    @plus_one
    def scaled(x, y, mode: tw.Const[str] = "plain", *, scale=2.0):
        y[:] = x[:] * scale * (mode == "plain")

    assert result_of(scaled) == 7
    assert result_of(scaled, scale=3.0) == 5
    assert result_of(scaled, "plain") == 8
    assert result_of(scaled, mode="other") == 2


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return v if v > 0 and v < 0 else 5.0", "return v if v > 0 or v < 0 else 5.0"),
        ("return 1 + (v is None)", "return 1 + (v is not None)"),
        (
            "if v < 0:\n  v = v + 1\n  v = v * 2\n return v",
            "if v < 0:\n  v = v + 1\n v = v * 2\n return v",
        ),
        ("return tw.clamp(v, min=3)", "return tw.clamp(v, max=3)"),
    ],
)
def test_no_edit_that_python_has_not_loaded_is_compiled(library, before, after):
    library.write_text(f"import tilewright as tw\ndef helper(v):\n {before}\n")
    helper = importlib.import_module("shipped").helper
    library.write_text(f"import tilewright as tw\ndef helper(v):\n {after}\n")

    @tw.kernel
    def use(x, y):
        y[0] = helper(x[0])

    with pytest.raises(tw.KernelError, match="has changed since 'helper' was defined"):
        result_of(use)


def test_lambdas_on_one_line_that_differ_only_in_a_jump():
    first, second = (lambda v: v and 2.0), (lambda v: v or 2.0)

    @tw.kernel
    def use(x, y):
        y[0] = first(x[0]) * 10 + second(x[0])

    assert result_of(use) == 21
