"""Instances that a kernel makes behave as in Python. The oracle is the same text, run by Python."""

import collections
import dataclasses
import textwrap
from dataclasses import InitVar, dataclass, field
from typing import ClassVar

import numpy as np
import pytest

import tilewright as tw
from frontend.python_programs import load


@dataclass(frozen=True)
class Dual:
    value: float
    slope: float = 0.0

    def __mul__(self, other):
        if not isinstance(other, Dual):
            other = type(self)(other)
        return Dual(self.value * other.value, self.value * other.slope + self.slope * other.value)

    __rmul__ = __mul__

    def __add__(self, other):
        return dataclasses.replace(self, value=self.value + other)

    def __neg__(self):
        return self.__class__(slope=-self.slope, value=-self.value)

    def __getitem__(self, index):
        return (self.value, self.slope)[index]

    @property
    def total(self):
        return self.value + self.slope

    @classmethod
    def variable(cls, value):
        return cls(value, 1.0)


@dataclass(slots=True)
class Moments:
    first: InitVar[float]
    scale: InitVar[float] = 2.0
    terms: list = field(default_factory=list)
    square: float = field(init=False)
    unset: float = field(init=False)
    COUNT: ClassVar[int] = 3

    def __post_init__(self, first, scale):
        self.terms.append(first * scale)
        self.square = first * first

    def __iadd__(self, term):
        self.terms.append(term)
        self.square += term * term
        return self

    def __len__(self):
        return len(self.terms)

    def __iter__(self):
        return iter(self.terms)

    def __contains__(self, value):
        return value == self.square


class Scaled(Dual):
    def __init__(self, value, by=10):
        super().__init__(value * by, 1.0)
        object.__setattr__(self, "by", by)

    def __neg__(self):
        return super().__mul__(Dual(-self.by))

    def __call__(self, v):
        return super().total * v


class Interval:
    def __new__(cls, low, high):
        self = super().__new__(cls)
        self.low = low
        return self

    def __init__(self, low, high):
        super().__init__()
        self.width = high - low

    def __bool__(self):
        return bool(self.width > 0)


class Vector(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)

    def __add__(self, other):
        return Vector(*(item + other for item in self))

    def __getitem__(self, index):
        return super().__getitem__(index - 1)


class Point(collections.namedtuple("Point", "x y")):
    def __new__(cls, x, y=7.0):
        return super().__new__(cls, x, y=y)

    def __mul__(self, scale):
        return Point(self.x * scale)


class Dynamic:
    def __getattr__(self, name):
        return 1.0


class Checked:
    value = property(lambda self: 1.0, lambda self, value: None)

    def __init__(self, value):
        self.value = value


UNIT, ORIGIN, CORNER = Dual(2.0, 1.0), Vector(0.0, 1.0), Point(1.0)

# Each ends in an expression. `x` is [1, 2, 3], and `n` is 0, 2 and 3 in turn.
RIGHT = [
    "(UNIT * x[1]).slope + (n * UNIT * UNIT).total",
    "(-(UNIT + x[2]))[0] + Dual.variable(n).variable(x[0]).slope",
    "d = UNIT\nfor i in range(3):\n  d = d * x[i]\nd.slope",
    "(ORIGIN + x[1] + n)[2] + (CORNER * n).x + (CORNER * x[0]).y",
    "m = same = Moments(x[1])\nm += n\nsum(same) + same.square + len(m) + m.COUNT + 100 * (8 in m)",
    "a, b = Moments(n, scale=x[2]), Moments(1.0)\na += 1\nsum(a) + len(b) + (a is b)",
    "m = Moments(n)\nhasattr(m, 'square') + 2 * hasattr(m, 'unset') + getattr(m, 'other', 4)",
    "s = Scaled(n)\n(-s).value + s(x[1]) + isinstance(s, Dual) + 2 * callable(s) + callable(-s)",
    "i = Interval(x[1], n)\ni.width if i else i.low",
]

REFUSED = [
    ("m = Moments(n)\nif n:\n  m.square = 1.0\nm.square", "inside a run-time loop or branch"),
    ("m = Moments(n)\nfor _ in range(n):\n  m += 1\nm.square", "inside a run-time loop or branch"),
    ("(Dual(n) if n else Dual(1)).value", "can choose only between numbers and tiles"),
    ("UNIT.value = n\n0", "except of an instance that it has made"),
    ("Moments(n).unset", "an instance of Moments has no attribute 'unset'"),
    ("Dynamic().value", "cannot make a Dynamic, which has __getattr__"),
    ("Checked(n).value", "cannot assign to the descriptor 'value'"),
    ("{Dual(n): 1}[Dual(n)]", "the key of a dict must be known"),
    ("Dual().value", "missing a required argument: 'value'"),
    ("super().value", "works only directly in a method"),
]


def function_of(case):
    *statements, result = case.splitlines()
    body = textwrap.indent("\n".join([*statements, f"y[0] = {result}"]), "  ")
    return load(f"def case(x, n, y):\n{body}\n", f"<class {hash(case)}>", dict(globals()))["case"]


@pytest.mark.parametrize("case", RIGHT)
def test_instances_give_pythons_answer(case):
    function = function_of(case)
    kernel, x = tw.kernel(function), np.array([1.0, 2, 3])
    for n in (0, 2, 3):
        expected, y = np.zeros(1), np.zeros(1)
        kernel.check(x, n, y)
        function(x, n, expected)
        assert y[0] == expected[0], n
    assert len(kernel._specialisations) == 1


@pytest.mark.parametrize(("case", "message"), REFUSED)
def test_what_an_instance_cannot_do_is_refused(case, message):
    with pytest.raises(tw.KernelError, match=message):
        tw.kernel(function_of(case)).check(np.ones(3), 2, np.zeros(1))


def test_an_operator_builds_a_dataclass_from_tiles(run):
    @tw.kernel
    def slope_of_cube(x, y):
        for i in tw.tiles(x.shape[0]):
            v = Dual.variable(x[i])
            y[i] = (v * v * v).slope

    x, y = np.arange(19.0), np.zeros(19)
    run(slope_of_cube, x, y)
    assert y.tolist() == (3 * x * x).tolist()


def test_a_change_to_the_class_is_noticed(monkeypatch):
    kernel, y = tw.kernel(function_of("Dual(n).total + Moments(n).COUNT")), np.zeros(1)
    for owner, name, value, expected in [
        (Moments, "COUNT", 3, 5),
        (Moments, "COUNT", 4, 6),
        (Dual, "total", property(lambda self: -self.value), 2),
    ]:
        monkeypatch.setattr(owner, name, value)
        kernel.check(y, 2, y)
        assert y[0] == expected
