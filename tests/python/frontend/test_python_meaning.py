"""A kernel means what Python means, or is refused. The oracle is the same text, run by Python."""

import collections
import enum
import fractions
import functools
import itertools
import math
import operator
import textwrap
import typing

import numpy as np
import pytest

import tilewright as tw
from frontend import python_programs


class Complex(typing.NamedTuple):
    re: float
    im: float = 0.0

    def __mul__(self, other):
        return Complex(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def __rmul__(self, scale):
        return Complex(scale * self.re, scale * self.im)

    def __bool__(self):
        return bool(self.re != 0 or self.im != 0)

    @property
    def norm(self):
        return self.re * self.re + self.im * self.im


class Vector(tuple):
    def __add__(self, other):
        return Vector(a + b for a, b in zip(self, other, strict=True))


class Doubled(tuple):
    def __new__(cls, value):
        return tuple.__new__(cls, (value, 2 * value))


class Private:
    __scale = 3

    def __init__(self):
        vars(self)["__scale"] = 100

    def __shift(self, __v):
        return __v + 1

    def scaled(self, v):
        return self.__shift(v) * self.__scale + (lambda: self.__scale)()


class Evens:
    def __contains__(self, value):
        return value % 2 == 0

    def __iter__(self):
        return iter([0])

    def __getitem__(self, index):
        return index * 2


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


OUTSIDE = {
    **{module.__name__: module for module in (functools, itertools, math, operator)},
    **{
        "np": np,
        "tw": tw,
        "Complex": Complex,
        "Vector": Vector,
        "Doubled": Doubled,
        "Mode": Mode,
        "private": Private(),
    },
    **{"Pair": python_programs.Pair, "evens": Evens(), "TABLE": {0: 5.0, 2: 7.0, 3: 9.0}},
    **{"ORDERED": collections.OrderedDict({2: 1.5}), "RING": collections.deque([4, 5, 6])},
    **{"ODD": {1, 3}, "HALF": fractions.Fraction(1, 2), "TENTH": np.float32(0.1)},
    **{"NO": np.False_, "SECOND": operator.itemgetter(1), "ONCE": itertools.count()},
}

# Each ends in an expression. `x` is [1, 2, 3], and `n` is 0, 2 and 3 in turn.
RIGHT = [
    # Containers and run-time values.
    "TABLE.get(tw.static(n), 1.0)",
    "t = 0.0\nfor i in range(4):\n  t += TABLE.get(i, 1.0) * x[0]\nt",
    "t = 0\nfor i in range(3):\n  t += RING[i] * n + ORDERED.get(i, 0)\nt",
    "[n, 2, 3].count(2) + 10 * (0, 2, 2).count(n)",
    "(n in TABLE) + 2 * (n in ODD) + 4 * (n + 5.0 in TABLE.values())",
    "(2, n + 5.0) in TABLE.items()",
    "t = 0\nfor i in range(3):\n  t += {'w1': n}.get(f'w{i}', 1) + (f'{i}' == '2')\nt",
    "(n in range(1, 10**12, 2)) + 2 * (2 in range(n)) + 4 * (n in range(3, 0, -1))",
    "(n in evens) + evens[n]",
    "((n, 1) < (2, 2)) + 2 * ([n] >= [2, 0]) + 4 * ((n,) == [n]) + 8 * ({1: n} == {1: 2})",
    "v = x[0] * math.nan\n(v in [v]) + 2 * ([v] == [v]) + 4 * (v == v)",
    "sorted([(2, x[0]), (1, x[1])])[0][1] + max([(1, x[0]), (2, x[2])], key=SECOND)[1]",
    "max(x[0], x[2], x[1], key=lambda v: abs(v - n)) + min([], default=n)",
    "max(x[0], x[1] * math.nan) + min(n, math.nan)",
    "a = [x[0]]\nb = a\nb *= 2\nlen(a)",
    "a = {1: x[0]}\nb = a\nb |= {1: n}\na[1]",
    "first, *rest = x[0], x[1], x[2]\nrest.append(n)\nsum(rest)",
    "Pair(x[0], n)._replace(left=n).left + Pair._make([n, x[1]]).right + Doubled(n)[1]",
    "max([(1, x[0]), (2, x[2])], key=operator.itemgetter(0))[1] + x[np.s_[n // 2]]",
    "sum(map((x[0], n).__getitem__, (1, 1, 0))) + functools.partial(operator.sub, x[1])(n)",
    "p = [1, 2, n]\noperator.delitem(p, 0)\noperator.countOf(p, 2) + operator.indexOf(p, 2)",
    # Iterators.
    "sum(a - b for a, b in itertools.combinations(iterable=(x[0], n), r=2))",
    "p = [x[0], x[1], x[2]]\nfor j, v in enumerate(p):\n  if j < 2:\n    p[j + 1] += v\np[2]",
    "p = [x[0], x[1], x[2]]\nfor u, v in zip(reversed(p), (0, 0, 0)):\n  p[0] += u\np[0]",
    "k = 1.0\nterms = (k * x[j] for j in (0, 1))\nk = 10.0\nsum(terms)",
    "k = 1.0\nterms = (k * x[j] for j in (0, 1))\nif n:\n  k = 10.0\nsum(terms)",
    "terms = map(lambda v: v * n, (x[0], x[1]))\nsum(terms) + 10 * sum(terms)",
    "it = iter([x[0], x[1], x[2], n])\nsum(u * v for u, v in zip(it, it))",
    "it, t = iter(range(4)), 0\nfor u in it:\n  t += u * next(it) * n\nt",
    "z = zip((x[0], x[1]), (2, 3))\nsum(u * v for u, v in z) if n else sum(u for u, _ in z)",
    "it = itertools.chain([0, 1, 2])\nany(it) + sum(it) * n",
    "1.0 if (v for v in ()) else 2.0",
    "sum(f() for f in [lambda: v for v in (x[0], x[1])])",
    "sum(f() for f in ((lambda: v) for v in (x[0], x[1])))",
    "list(itertools.accumulate((x[0], x[1], n), operator.mul, initial=2))[-1]",
    "sum(k * len(list(g)) for k, g in itertools.groupby((1, 1, 2))) + sum(filter(None, (0, 4)))",
    "sum(x[i] * j for i, j in np.ndindex(2, 3)) + sum(itertools.starmap(pow, [(x[1], 2)]))",
    # Lists that a loop or a branch chooses.
    "a, b = [x[0]], [x[1]]\nc = a if n else b\nc[0] = 9.0\nc[0]",
    "a = [x[0]]\nif n:\n  c = (a, 1)\nelse:\n  c = (a, 2)\na[0] = 9.0\nc[0][0] + c[1]",
    "if n:\n  a = b = [x[0]]\nelse:\n  a = b = [x[1]]\na[0] = 9.0\nb[0]",
    "s = (0, 1)\nfor _ in range(n):\n  s = [s[1], s[0] + s[1]]\ns[0]",
    "s = [0]\ndef step():\n  s[0] += 1\n  return s[0] < n\nwhile step():\n  s[0] += 0\ns[0]",
    # Truth and identity.
    "1.0 if range(n - 2) else 2.0",
    "(x is x) + 2 * (x is y) + 4 * (n is None) + 8 * isinstance(range(n), range)",
    "isinstance(x, np.ndarray) + 2 * hasattr(n, 'shape') + 4 * callable(lambda: 0)",
    "(n > 0 and None is not None and 1 // 0) + (n or 5)",
    "(n > 0) + (n > 2) - (n < 1) * 3",
    "-(n > 0) + abs(n > 0) + (n > 0) * (n > 2) + ((n > 0) << 2) + (n > 0) / 2 + (n > 0) // 1",
    "int(-x[0] / 2) + divmod(-n, 2)[1] + (-x[1]) % 3 + (n / 4) // 0.5",
    "~int(n > 0) + ~~(n > 0) + (~(n > 0) & (n < 3)) + (~(n > 2) & 1) + (~(n > 0) == ~(n > 2))",
    "v, u = x[0] * math.nan, x[1] * math.nan\nw = v if n else 1.0\n(w in [u, 1.0]) + (w == v)",
    "w = x[0]\nfor _ in range(n):\n  w = w + 1\nw in [x[0], x[2]]",
    # Objects.
    "def total(p):\n  return p[0] if len(p) == 1 else total(p[:1]) + total(p[1:])\ntotal([n] * 3)",
    "v = Vector([x[0], n])\nfor _ in range(n):\n  v = v + v\nsum(v + v)",
    "('auto' in (tw.float32, 'auto')) + {tw.float64: 2, np.float64: 4}[tw.float64]",
    "private.scaled(x[1])",
    "z = 2 * (Complex(x[0], n) * Complex(x[1]))\nz.norm + (1 if Complex(n) else 0)",
    "{Mode.ADD: x[0], Mode.SUBTRACT: x[1]}[Mode(2)] + len(Mode) + float(HALF + 1)",
    "x[0] * (TENTH * 3) + ~NO",
    "math.sqrt(n) + math.ceil(n) + math.pow(n, 0.5) + math.factorial(3)",
    "def f(v):\n  return v\nfor _ in (0, 1):\n  def f(v, f=f):\n    return f(v) * 2\nf(n)",
]

REFUSED = [
    ("TABLE.get(n, 1.0)", "the key of a dict must be known at compile time.*tw.static"),
    ("TABLE[x.shape[0]]", "the key of a dict must be known"),
    ("{n: 1.0}.get(2, 0.0)", "the key of a dict must be known"),
    ("dict(TABLE).pop((n, 1), 0)", "the key of a dict must be known"),
    ("dict(zip([n], [1.0])).setdefault(2, 0.0)", "the key of a dict must be known"),
    ("ORDERED.get(n, 0)", "cannot call get; it takes only values that are known at compile"),
    ("{np.float64: 1}.get(x.dtype, 0)", "compare an element type with one of Tilewright's"),
    ("[0, 2, 3].index(n)", "must be known at compile time"),
    ("sorted([x[1], x[0]])[0]", "must be known at compile time"),
    ("~(n > 0)", "uses ~ of a condition as a number.*write `not condition`"),
    ("x[0] - ~(n > 0)", "uses ~ of a condition as a number"),
    ("n * ~(n > 0)", "uses ~ of a condition as a number"),
    ("float(~(n > 0) | (n > 2))", "uses ~ of a condition as a number"),
    ("max(0, ~(n in TABLE) if n else True)", "uses ~ of a condition as a number"),
    ("round(x[0])", "cannot call round; use tw.round"),
    ("f'{n}' == '2'", "cannot apply this operator to text"),
    ("range(n) == range(2)", "cannot apply this operator to a range"),
    ("m = x.shape[0]\nn is m", "whether these are one object is known only at run time"),
    ("a, b = [n], [n]\n(a if n else b) is a", "whether these are one object"),
    ("a, b = [x[0]], [x[1]]\nc = a if n else b\na[0] = 9.0\nc[0]", "same list as one that has"),
    ("a, b = [x[0]], [x[1]]\nc = a if n else b\nc[0] = 9.0\na[0]", "same list as one that has"),
    ("a = b = [n]\nfor _ in range(n):\n  b = [b[0]]\nb[0] = 9\na[0]", "same list as one that has"),
    ("a = b = [0]\nfor _ in range(n):\n  a[0] += 1\n  b = [b[0]]\nb[0]", "may also refer to"),
    (
        "a, b, c = [0], [1], [2]\nfor _ in range(n):\n  a, b = b, c\nc[0] = 9\na[0]",
        "same list as one that has",
    ),
    (
        "a, b = [7], [8]\nrows = [a, [5]]\nc = a if n else b\nc[0] = 0\nsorted(rows)[0][0]",
        "same list as one that has",
    ),
    ("(Pair(1, 2) if n else Complex(1, 2)).left", "no attribute 'left'"),
    ("([1] if n else (1,)) == [1]", "one kind of sequence or another"),
    ("it, t = iter([1, 2]), 0\nfor _ in range(n):\n  t += sum(it)\nt", "an iterator serves once"),
    ("it = iter([1, 2])\nif n:\n  y[0] = next(it)\nsum(it)", "an iterator serves once"),
    ("it = iter([n, 1, 2])\nany(it) + sum(it)", "an iterator serves once"),
    ("e = enumerate(range(n))\nfor _ in e: pass\nfor _ in e: pass\n0", "an iterator serves once"),
    ("sum(v for v, _ in zip(ONCE, (1, 2)))", "would use up this iterator"),
    ("def f(i):\n  y[0] = i\n  return i > n\nany(f(i) for i in (1, 3))", "Python may skip this"),
    ("v = x[:] * 1\ndef f():\n  v[0] = 9\n  return v[0]\nf() + v[0]", "cannot change 'v' from"),
    ("def f():\n  return 1\n  yield\nf()", "cannot contain yield"),
    ("1 if tw.steps(n) else 2", "can stand only directly in a for statement"),
    (
        "def g():\n  k = 1\n  f = lambda: k\n  if n:\n    return f\n  k = 2\n  return f\ng()()",
        "depend on which of its returns it took",
    ),
]


def function_of(case):
    *statements, result = case.splitlines()
    body = textwrap.indent("\n".join([*statements, f"y[0] = {result}"]), "  ")
    text = f"def case(x, n, y):\n{body}\n"
    return python_programs.load(text, f"<case {hash(case)}>", dict(OUTSIDE))["case"]


@pytest.mark.parametrize("case", RIGHT)
def test_odd_python_gives_pythons_answer(case, monkeypatch):
    function = function_of(case)
    kernel, x = tw.kernel(function), np.array([1.0, 2, 3])
    for n in (0, 2, 3):
        expected, y = np.zeros(1), np.zeros(1)
        kernel.check(x, n, y)
        with monkeypatch.context() as in_python:
            in_python.setattr(tw, "static", int)
            function(x, n, expected)
        assert y[0] == expected[0], n


@pytest.mark.parametrize(("case", "message"), REFUSED)
def test_what_cannot_be_honoured_is_refused(case, message):
    with pytest.raises(tw.KernelError, match=message):
        tw.kernel(function_of(case)).check(np.ones(3), 2, np.zeros(1))


@pytest.mark.parametrize(
    "case",
    [
        "w = v if n else 1.0\nw in [v]",
        "a, b = [v], [1.0]\n(a if n else b) == a",
        "w = 0.0\nfor _ in range(n):\n  w = v\n(v, v).count(w)",
        "max(v, 1.0) in (v,)",
        "w = math.nan if x[0] != 1 else 1.0\nw in [math.nan]",
    ],
)
def test_nans_that_may_be_one_object_are_refused_and_other_numbers_are_not(case):
    function = function_of(f"v = x[0]\n{case}")
    kernel, (expected, y) = tw.kernel(function), np.zeros((2, 1))
    function(np.ones(1), 2, expected)
    kernel.check(np.ones(1), 2, y)
    assert y[0] == expected[0]
    with pytest.raises(tw.Error, match="whether these NaNs are one object"):
        kernel.check(np.full(1, math.nan), 2, y)


def test_inverting_a_condition_negates_it_wherever_it_is_a_mask(run):
    @tw.kernel
    def masks(x, flag, y, negated):
        y[0, :] = tw.where(~flag, x[:], -1)
        y[1, :] = x[:] * ~flag
        y[2, :] = (x[:] > 1) | ~flag
        y[3, :] = ~(x[0] > 1)
        y[4, :] = 1 if ~flag else 0
        negated[0] = ~flag

    x, y, negated = np.array([1.0, 2]), np.zeros((5, 2)), np.ones(1, bool)
    run(masks, x, True, y, negated)
    assert y.tolist() == [[-1, -1], [0, 0], [0, 1], [1, 1], [0, 0]]
    assert not negated[0]


@pytest.mark.parametrize("ends", [(0, 0), (5, 200), (200, 5)])
def test_ranges_of_narrow_integers_do_not_wrap(run, ends):
    def count(u, y):
        for i in reversed(range(u[0])):
            y[0] += i - 1
        for k, i in enumerate(range(u[0], u[1]), u[1]):
            y[1] += k * 300 + i * 100
        y[2], y[3] = len(range(u[0], u[1])), 100 in range(u[0], u[1], -1)

    u, (expected, y) = np.array(ends, np.uint8), np.zeros((2, 4))
    count(u, expected)
    run(tw.kernel(count), u, y)
    assert y.tolist() == expected.tolist()


def test_math_computes_in_float64(run):
    def apply(x, y):
        y[0], y[1] = math.exp(x[0]), math.pow(x[0], 0.25)

    x, (expected, y) = np.float32([100]), np.zeros((2, 2))
    apply(x, expected)
    run(tw.kernel(apply), x, y)
    np.testing.assert_allclose(y, expected, rtol=1e-14)


def test_identity_and_type_follow_the_arguments():
    import torch

    @tw.kernel
    def look(a, b, parts, out):
        out[0], out[1] = a is b, isinstance(a, torch.Tensor)
        out[2], out[3] = type(parts) is list, isinstance(parts[0], np.ndarray)

    array, tensor, out = np.ones(1), torch.ones(1, dtype=torch.float64), np.zeros(4)
    for arguments, expected in [
        ((array, array, [array]), [1, 0, 1, 1]),
        ((array, array[:], (tensor,)), [0, 0, 0, 0]),
        ((tensor, array, [array]), [0, 1, 1, 1]),
    ]:
        look.check(*arguments, out)
        assert out.tolist() == expected


def test_containers_print_as_in_python(capsys):
    def report(n):
        print(["a", n], {"k": (n,)}, Complex(n), f"{n!r}|{'b'!r:>4}", sep=None)

    report(2)
    tw.kernel(report).check(2)
    python, kernel = capsys.readouterr().out.splitlines()
    assert kernel == python


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_generated_programs(first):
    seeds = range(first, first + (600 if first else 150))
    outcomes = collections.Counter(map(python_programs.compare, seeds))
    assert set(outcomes) <= {"same", "refused", "invalid"}, max(outcomes, key=len)
    assert outcomes["same"] > 0.6 * len(seeds)  # refusing everything would be no pass


def test_generated_programs_on_every_back_end(run):
    outcomes = [python_programs.compare(seed, run) for seed in range(200, 204)]
    assert "same" in outcomes
    assert set(outcomes) <= {"same", "refused"}, max(outcomes, key=len)
