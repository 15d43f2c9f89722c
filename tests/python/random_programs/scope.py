"""What the generator knows at one point of a program: sizes, scalars, tiles and tensors."""

import math
from dataclasses import dataclass, field, replace

from random_programs import dtypes
from random_programs.program import random_array

_LENGTHS = [0, *[1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 31, 33] * 2, 64, 67, 130, 300]
_TILE_ELEMENTS = 3000
_TENSOR_ELEMENTS = 60_000


class TooLargeError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Dim:
    """An extent, with bounds on its value. Tiles agree along an axis when they share the object."""

    size: str
    least: int
    most: int
    span: str | None = None  # the loop variable whose size it is,
    over: "Dim | None" = None  # and the axis that this lies within
    automatic: bool = False  # the compiler picks it, so no result may depend on it

    @property
    def as_span(self):
        return self.span or f"tw.span(0, {self.size})"

    @property
    def positions(self):
        return f"{self.span}.index" if self.span else f"tw.arange({self.size})"

    @property
    def reach(self):
        """A bound on its positions."""
        return (self.over or self).most


def fixed(n):
    return Dim(str(n), n, n)


ONE = fixed(1)


@dataclass(frozen=True)
class Integer:
    """A Python integer that is known at run time."""

    text: str
    least: int
    most: int


@dataclass(frozen=True)
class Source:
    """Something to subscript: a tensor, or a tile that has a name."""

    names: tuple  # a tensor that is passed twice has two
    dtype: str
    dims: tuple
    is_tile: bool = False
    tame: bool = True
    # For the axes that parallel iterations divide: this iteration's Dim or Integer.
    owned: dict = field(default_factory=dict)


@dataclass
class Scope:
    spans: list = field(default_factory=list)
    extents: list = field(default_factory=list)  # Dims that come from data
    integers: list = field(default_factory=list)
    readable: list = field(default_factory=list)
    writable: list = field(default_factory=list)
    parallel: tuple = ()  # the Dims and Integers of the parallel loop
    jumps: tuple = ()

    def inner(self, **changes):
        lists = {name: list(old) for name, old in vars(self).items() if isinstance(old, list)}
        return replace(self, **lists | changes)


class Declarations:
    """Random choices, names, and the arguments that a program has asked for so far."""

    def __init__(self, random):
        self.random = random
        self.arguments = {}
        self.scope = Scope()
        self.tensors = []
        self._count = 0
        lengths = [random.choice(_LENGTHS) for _ in range(random.randint(2, 3))]
        self.lengths = [Dim(f"n{i}", n, n) for i, n in enumerate(lengths)]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def argument(self, prefix, value):
        name = self.name(prefix)
        self.arguments[name] = value
        return name

    def any_type(self):
        return self.pick(*dtypes.ALL, "float32", "float32", "int32")

    def another_dim(self, shape):
        """An extent by which `shape` can grow."""
        elements = math.prod(max(dim.most, 1) for dim in shape)
        spans = [dim for dim in self.scope.spans if not dim.automatic]
        options = [*self.lengths, *self.lengths, *spans, fixed(self.pick(2, 3, 4, 6, 8, 16))]
        options += self.scope.extents * 4
        options = [dim for dim in options if dim.most * elements <= _TILE_ELEMENTS]
        return self.pick(*options) if options else fixed(2)

    def tensor(self, dims, dtype=None, *, tame=True, written=False, ulps=0):
        """A new argument. A number in `dims` is an axis that only this tensor has."""
        dtype, name = dtype or self.any_type(), self.name("y" if written else "x")
        dims = tuple(
            dim if isinstance(dim, Dim) else Dim(f"{name}.shape[{axis}]", dim, dim)
            for axis, dim in enumerate(dims)
        )
        shape = [dim.most for dim in dims]
        if math.prod(max(n, 1) for n in shape) > _TENSOR_ELEMENTS:
            raise TooLargeError
        self.arguments[name] = random_array(
            self.random, dtype, shape, tame=tame, written=written, ulps=ulps
        )
        self.tensors.append(Source((name,), dtype, dims, tame=tame))
        return self.tensors[-1]

    def define_length(self, dim):
        """An expression for one of `lengths`, which tells the compiler more or less about it."""
        axes = [
            f"{tensor.names[0]}.shape[{axis}]"
            for tensor in self.tensors
            for axis, own in enumerate(tensor.dims)
            if own is dim
        ]
        size = self.pick(*axes) if axes and self.chance(0.85) else self.argument("a", dim.most)
        bounded = f"tw.at_most({size}, {dim.most + self.pick(0, 1, 13)})"
        return self.weighted({size: 5, bounded: 1, f"tw.static({size})": 1})
