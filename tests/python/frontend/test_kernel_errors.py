"""Each mistake in a kernel gets its own message, at the user's line, with a caret.

A case is a kernel's body, in which «...» marks what the caret must underline.
"""

import functools
import itertools
import math
import random
import re
import runpy
import textwrap

import numpy as np
import pytest
import torch

import tilewright as tw

OUTSIDE = {
    **{"tw": tw, "np": np, "torch": torch, "math": math, "random": random, "functools": functools},
    **{"TABLE": np.ones(3), "TABLES": [np.ones(3)], "LOG": [], "itertools": itertools},
}

SYNTAX = [
    ("«try:»\n  pass\nfinally:\n  pass", "cannot contain a try statement; check conditions"),
    ("«with x:»\n  pass", "cannot contain a with statement"),
    ("«raise ValueError»", "cannot contain raise; use assert"),
    ("«import os»", "cannot contain import; move it outside"),
    ("«global g»", "cannot contain global; write results to a tensor"),
    ("v = 1\n«del v»", "cannot contain del"),
    ("«class C: pass»", "cannot contain a class definition"),
    ("«match n:»\n  case 1: pass", "use if and elif"),
    ("y[0] = («v := 1»)", "cannot contain the := operator"),
    ("«yield 1»", "cannot contain yield"),
    ("v = «{1, 2}»", "cannot contain this syntax (Set)"),
    ("«x.shape» = 1", "cannot assign to an attribute"),
    ("return «x[0]»", "a kernel returns nothing, or tensors that it made with tw.output"),
    ("«y[0] == 1»", "this value is not used"),
    ("@functools.cache\n«def f(): pass»", "cannot have decorators"),
    ("«for i in range(n):»\n  pass\nelse:\n  pass", "cannot have an else; set a flag"),
    ("«a, b, c» = x.shape", "cannot unpack 2 values into 3 names"),
    ("é = 'é' + «missing»", "'missing' is not defined"),
    ("y[0] = «v»\nv = 1", "'v' is used before it is assigned"),
    ("y[0] = «1 // 0»", "ZeroDivisionError"),
]

CALLS = [
    ("y[:] = «torch.exp(y[:])»", "a kernel cannot call exp; use tw.exp"),
    ("y[:] = «np.clip(y[:], 0, 1)»", "a kernel cannot call clip; use tw.clamp"),
    ("y[0] = «random.random()»", "a kernel cannot call random; use tw.random"),
    ("«open('f')»", "a kernel cannot call open; compute it outside"),
    ("y[0] = «y[:].sum»()", "has no attribute 'sum'; use tw.sum"),
    ("y[:] = «y[:].round»()", "has no attribute 'round'; use tw.round"),
    ("y[:] = «y[:].astype»(tw.int32)", "has no attribute 'astype'; convert with .to(dtype)"),
    ("y[:] = «tw.ones»(3)", "tilewright has no attribute 'ones'; use tw.full"),
    ("v = «x.T»", "the tensor x has no attribute 'T'; index it to load a tile first"),
    ("y[0] = «max(y[:])»", "reduce a tile with tw.max, not Python's max"),
    ("y[0] = «float(y[:])»", "a tile is no Python number; convert it with .to(tw.float64)"),
    ("y[0] = «tw.sum(y[:], dim=0)»", "tw.sum takes (x, axis, keepdims)"),
    ("v = «range(n, n, n, n)»", "range takes 1 to 3 arguments, not 4"),
    ("y[:] = «TABLE»[:]", "this tensor comes from outside the kernel; pass it as an argument"),
    ("for t in TABLES:\n  y[0] = np.sum(«t»)", "this tensor comes from outside the kernel"),
    ("«LOG.append(1)»", "cannot change a list that it did not make"),
    ("def f(v):\n  return «f(v)»\nf(1)", "'f' calls itself, but calls are inlined"),
    ("«tw._core.gelu(y, y, 0)»", "written in C++ cannot be inlined"),
    ("print(«f'{n:4}'»)", "always printed in full; leave out the format"),
    ("print(«'%d' % (n,)»)", "only an f-string or print can put a run-time value into text"),
    ("print(«'{}'.format(n)»)", "only an f-string or print can put a run-time value into text"),
    ("v = «itertools.count()»", "this iterator has more than 65536 items"),
    ("«assert x»", "not the tensor x; index it to load a tile"),
    ("«assert n > 0, y[:]»", "can show only the element for which the condition fails"),
]

TYPES = [
    ("y[:] = «x * 2»", "not the tensor x; index it to load a tile"),
    ("for i in tw.tiles(3):\n  y[i] = «i * 2»", "not a span; use its .index, .start"),
    ("y[:] = «y[:] + None»", "expected a tile or a number, not None"),
    ("y[:] = «y[[0, 1]]»", "not a list; build a tile with tw.arange or tw.concat"),
    ("y[0] = «n + 2**63»", "9223372036854775808 does not fit in int64"),
    ("v = «y[:].to(tw.uint8) % 256»", "256 does not fit in uint8; widen the tile"),
    ("v = «tw.where(y[:] > 0, y[:].to(tw.uint8), -1)»", "-1 does not fit in uint8"),
    ("v = -1\nif «n»:\n  v = y[0].to(tw.uint8)\ny[0] = v", "-1 does not fit in uint8"),
    ("v = 1000\nfor i in «range(n)»:\n  v = y[i].to(tw.int8)\ny[0] = v", "does not fit in int8"),
    ("v = «-(y[:] > 0)»", "- is not defined on booleans"),
    ("v = y[:] > «0 & y[:]» < 1", "& needs integers or booleans, not float32; put comparisons in"),
    ("v = «tw.arange(3) ** -1»", "an integer has no negative integer power"),
    ("v = «tw.random(0.5, 1)»", "random needs an integer seed and index, not float64 and int64"),
    ("v = «y[:].to('double')»", "expected an element type such as tw.float32, not 'double'"),
    ("v = «x.dtype == 'float32'»", "compare an element type with one of Tilewright's"),
    ("v = «x.dtype in (float,)»", "compare an element type with one of Tilewright's"),
    ("v = «y[:].view»(tw.int32)", "use .bitcast(dtype) for another type"),
    ("v = «(n > 0) is True»", "never the object True or False"),
    ("v = «y[n / 2]»", "an index must be an integer, not float64; divide with //"),
    ("v = «y[y[:] > 0]»", "not bool; select lanes with the where="),
    ("v = «y[: n / 2]»", "the bound of a slice must be an integer scalar"),
    ("v = «tw.load(y, 0, where=n)»", "where= must be boolean, not int64"),
    ("v = «tw.load(k, 0, where=n > 0, other=0.5)»", "other= is float64, which k cannot hold"),
    ("v = «tw.load(y[:], 0)»", "expected a tensor argument, not a tile of float32"),
    ("«tw.atomic_add(k, 0, 0.5)»", "cannot add float64 values to k, which is int32"),
]

SHAPES = [
    ("v = «tw.zeros((2, 3)) + tw.zeros(4)»", "shapes (2, 3) and (4,) do not broadcast"),
    ("«y[:2]» = tw.zeros(3)", "a value of shape (3,) does not fit (2,)"),
    ("«y[:]» = x[:, :]", "it has too many axes"),
    ("v = «y[0, 0]»", "too many indices: y has 1 axis, not 2"),
    ("v = «x[..., ...]»", "a subscript can hold only one ..."),
    ("v = «x.shape[2]»", "x.shape has 2 axes, so there is no axis 2"),
    ("v = «tw.zeros(3)[3]»", "index 3 is out of range for axis 0 of a tile of shape (3,)"),
    ("v = «y[::0]»", "a step must be non-zero"),
    ("v = «y[::n]»", "the step of a slice must be known at compile time"),
    ("v = «tw.sum(y[:], 1)»", "there is no axis 1 among 1 axes"),
    ("v = «tw.sum(y[:], 0.0)»", "an axis must be an integer, not a float"),
    ("v = «tw.sum(x[:], (0, -2))»", "an axis is given twice in (0, -2)"),
    ("v = «tw.zeros(-2)»", "the extent -2 is negative"),
    ("v = «tw.zeros((1,) * 9)»", "a tile has at most 8 axes"),
    ("v = «tw.zeros(6).reshape(4, -1)»", "cannot reshape (6,) to (4, 1)"),
    ("v = «y[:].reshape(-1, -1)»", "-1 is given twice"),
    ("v = «x[:].permute(0, 0)»", "permute needs each of the 2 axes once, not (0, 0)"),
    ("v = «tw.concat([])»", "concat needs at least one tile"),
    ("v = «tw.concat([x[:], y[:]])»", "their numbers of axes differ"),
    ("v = «tw.zeros((2, 3)) @ tw.zeros((4, 2))»", "dot cannot multiply (2, 3) by (4, 2)"),
    ("v = «tw.dot(y[:], 2)»", "multiply by a scalar with *"),
    ("v = «tw.static(k[0])»", "static needs a value that follows from shapes"),
    ("v = «tw.at_most(n, n)»", "the limit of at_most must be known at compile time"),
    ("v = «(1, 2)[n]»", "must be known at compile time; use a literal, a tw.Const parameter"),
    ("row = x[0]\n«row[:]» = 1", "'row' is changed but never read again. A tile is a value"),
    ("def add(v):\n  «v» += 1\nadd(y[:])", "'v' is changed but never read again"),
    ("«x[:2][0]» = 1", "would assign to a loaded copy; use one subscript"),
    ("«(y[:] + 1)[0]» = 1", "only a tile that has a name can be assigned to"),
]

CONTROL = [
    ("if «y[:] > 0»:\n  pass", "a condition must be a scalar, not a tile of bool"),
    ("if n:\n  v = 1\ny[0] = «v»", "'v' is assigned on only one side of the if on line 3"),
    ("v = x\nif «n»:\n  v = y\nv[0] = 1", "'v' is the tensor y or the tensor x, depending on"),
    ("v = k[0]\nif «n»:\n  v = y[0]\ny[0] = v", "'v' is float32 on one path and int32 on another"),
    ("v = y[0]\nif «n»:\n  v = y[:]\ny[:] = v", "on another; give both one shape"),
    ("for i in range(n):\n  v = 1\ny[0] = «v»", "'v' exists only inside the loop on line 3"),
    ("v = None\n«for i in range(n):»\n  v = i\ny[0] = v", "'v' changes from None to a scalar"),
    ("v = tw.zeros(2)\n«for i in range(n):»\n  v = tw.concat([v, v])", "'v' must keep its shape"),
    ("v = 0\nfor i in «tw.steps(n, 4)»:\n  v += y[i]", "known only inside the loop or branch"),
    ("v = []\nfor i in range(n):\n  «v.append(i)»", "a list cannot be changed like this inside"),
    ("v = 0\nfor i in tw.grid(n):\n  «v» += i", "'v' is carried across the iterations of the para"),
    ("v = 0\nfor i in tw.grid(n):\n  v = i\ny[0] = «v»", "add to a tensor with tw.accumulate"),
    ("v = y[:]\nfor i in tw.grid(n):\n  «v»[i] = 0\ny[:] = v", "'v' is carried across"),
    ("for i in tw.grid(n):\n  «break»", "cannot break out of a parallel loop"),
    ("for i in tw.grid(n):\n  «return»", "cannot return from inside a run-time loop"),
    ("for i in (1, 2):\n  if n:\n    «break»", "this loop is unrolled, so it cannot be left"),
    ("«for i in [0] * 2000:»\n  pass", "has more than 1024 iterations; loop over a range"),
    ("for j in range(n):\n  for i in «tw.grid(n)»:\n    pass", "must stand at the top level"),
    ("if n:\n  for i in «tw.grid(n)»:\n    pass", "or branch on a tw.Const"),
    ("for i in tw.grid(n):\n  «y[i]» = 0\n  for j in tw.grid(i): pass", "would repeat it"),
    ("for i in tw.grid(n):\n  for j in tw.grid(n): pass\n  «y[i]» = 0", "nest the loops perfectly"),
    ("for i in «tw.tiles(n, 0)»:\n  pass", "a tile size must be positive"),
    ("for i in «tw.tiles(x.shape, (4,))»:\n  pass", "tiles has 2 lengths but 1 sizes"),
    ("for i in «tw.tiles(())»:\n  pass", "a parallel loop needs at least one axis"),
    ("for i in «tw.steps(n, unroll=0)»:\n  pass", "unroll must be between 1 and 64, not 0"),
    ("for i in «tw.steps(x.shape)»:\n  pass", "steps runs over one length or span"),
    ("for i in «range(0, n, 0)»:\n  pass", "the step of a range must not be zero"),
    ("for i in «range(n / 2)»:\n  pass", "the end of a range must be an integer scalar"),
    ("for i in «reversed(tw.steps(n))»:\n  pass", "can stand only directly in a for statement"),
    ("for v in «y[:]»:\n  pass", "cannot iterate over a tile"),
    ("for v in «y»:\n  pass", "cannot iterate over a tensor; loop over tw.tiles"),
    ("for i in tw.grid(2):\n  «tw.accumulate(xs[i], 0, 1)»", "the same tensor in every iteration"),
]


def error_of(path, body):
    text = "@tw.kernel\ndef mistaken(x, y, k, xs, n):\n" + textwrap.indent(body, "    ")
    path.write_text(re.sub("[«»]", "", text), encoding="utf-8")
    kernel = runpy.run_path(str(path), OUTSIDE)["mistaken"]
    x, y, k = torch.zeros(3, 3), torch.zeros(3), torch.zeros(3, dtype=torch.int32)
    with pytest.raises(tw.KernelError) as raised:
        kernel(x, y, k, [torch.zeros(3)], 2)
    return raised.value


@pytest.mark.parametrize(("body", "message"), SYNTAX + CALLS + TYPES + SHAPES + CONTROL)
def test_message_line_and_caret(tmp_path, body, message):
    path = tmp_path / "user.py"
    heading, source, caret = str(error_of(path, body)).splitlines()[:3]
    number, line = next((i, s.strip()) for i, s in enumerate(body.splitlines(), 3) if "«" in s)
    before, marked, after = re.split("[«»]", line)
    assert message in heading
    assert heading.startswith(f"{path}:{number}: ")
    assert source == f"    {before}{marked}{after}"
    if "f'" not in marked:  # where the parts of an f-string lie depends on Python's version
        assert caret == " " * (4 + len(before)) + "^" * len(marked)


def test_a_mistake_in_a_helper_shows_each_call_that_led_to_it(tmp_path):
    path = tmp_path / "user.py"
    body = "def inner(v):\n  return v.nope\ndef outer(v):\n  return inner(v)\ny[:] = outer(y[:])"
    headings = str(error_of(path, body)).splitlines()[::3]
    assert [heading.removeprefix(str(path)) for heading in headings] == [
        ":4: a tile of float32 with shape (y.shape[0],) has no attribute 'nope'",
        ":6: which is in 'inner', called here",
        ":7: which is in 'outer', called here",
    ]


def test_a_wrong_rank_may_be_the_callers_mistake_too(tmp_path):
    assert isinstance(error_of(tmp_path / "user.py", "v = y[0, 0]"), tw.ArgumentError)


def test_sizes_that_differ_only_in_this_call_are_an_argument_error():
    @tw.kernel
    def add(a, b, out):
        out[:] = a[:] + b[:]

    with pytest.raises(tw.ArgumentError, match=r"a.shape\[0\] = 3 but b.shape\[0\] = 1"):
        add(np.ones(3), np.ones(1), np.ones(3))


def test_what_cannot_be_a_kernel():
    with pytest.raises(tw.KernelError, match="takes a Python function, not type"):
        tw.kernel(int)
    with pytest.raises(tw.KernelError, match=r"without \*args or \*\*kwargs"):
        tw.kernel(lambda *tensors: None)
    with pytest.raises(tw.KernelError, match="exists only inside a kernel"):
        tw.exp(1.0)
